"""The torch.compile back end: options, fallbacks, weights, dynamic shapes, training, threads and GPUs."""

import copy
import gc
import math
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import bitlathe as bl
import bitlathe.torch
from bitlathe.backends import preparation, shared_constants
from bitlathe.backends.registry import backend_for
from bitlathe.graph.fusion.grouping import form_groups
from bitlathe.ir.expr import static
from bitlathe.runtime import pool
from bitlathe.targets.host import host
from bitlathe.torch import native
from bitlathe.torch.inspect import lowered
from bitlathe.torch.operators import RULES
from bitlathe.torch.options import Options
from bitlathe.torch.partition import Fallback
from tests.support.commands import python
from tests.support.lowering import plan_for
from tests.support.torch_backend import assert_same, compiled, events, follows_eager  # noqa: F401

aten = torch.ops.aten
noted = []


@torch.library.custom_op("bitlathe_tests::note", mutates_args=())
def note(x: torch.Tensor, label: int) -> torch.Tensor:
    noted.append(label)
    return x.t().contiguous().t()  # Not the strides that it is traced with.


note.register_fake(lambda x, label: x.new_empty(x.shape))


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).eval()


def test_the_back_end_is_found_by_name_with_no_import():
    code = "import torch; print(torch.compile(lambda x: x * 2, backend='bitlathe')(torch.ones(1)).item())"
    assert python(code).stdout == "2.0\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "int8"}, "no option 'weight'. It has weights, activations, fallback, target"),
        ({"weights": "int99"}, "FormatError"),
        ({"fallback": "no"}, "Use True or False"),
        ({"freeze": 1}, "freeze is 1. Use True or False"),
        ({"target": "z80"}, "TargetError"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        compiled(torch.sin, **options)(torch.ones(1))


def test_fallbacks_are_listed_with_their_reasons_or_forbidden():
    def function(x):
        return (x + 1).logcumsumexp(-1).double().exp() * 2

    follows_eager(function, x := torch.randn(9), fallback=True)
    assert lowered(function, [x], {}, Options()).fallbacks == [
        Fallback("aten.logcumsumexp.default", "it has no rule"),
        Fallback("aten.exp.default", "this function is implemented up to float32"),
    ]
    with pytest.raises(BackendCompilerFailed, match=r"fallback=False forbids:\n  aten.logcumsumexp.default \(1\): it"):
        compiled(function)(x)


def test_independent_fallbacks_share_their_turn(events):  # noqa: F811
    def function(x):
        return sum((x * scale).logcumsumexp(-1).sin() for scale in (1, -2, 3))

    follows_eager(function, torch.randn(9), tolerance=1e-6, fallback=True)
    assert events.count("call") == 2


def test_random_numbers_and_effects_keep_their_order():
    def function(x):
        late = note(torch.rand_like((x + 1).logcumsumexp(-1) * 2), 1)
        return late * 2, note(torch.rand(3, 4), 2) + x, F.dropout(x * 3)

    run, x = compiled(function, fallback=True), torch.randn(3, 4)
    results = []
    for each in (run, function):
        torch.manual_seed(1), noted.clear()
        results.append([y.contiguous() for y in each(x)])
        assert noted == [1, 2]
    assert_same(*results)


def test_sizes_that_depend_on_data_and_other_kinds_of_tensor_fall_back():
    def function(x, z):
        return (x * 2)[x > 0].sin().sum() + 1, (z * z).real + x, torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]) + 1

    follows_eager(function, torch.randn(9), torch.randn(9, dtype=torch.complex64), tolerance=1e-6, fallback=True)


def test_a_failure_of_ours_does_not_fail_the_compile(monkeypatch, events):  # noqa: F811
    def broken(*_):
        raise AssertionError("broken")

    def function(x):
        return x.sin().t() + 1

    monkeypatch.setitem(RULES, aten.sin.default, broken)
    follows_eager(function, x := torch.randn(2, 3), fallback=True)
    monkeypatch.setattr(native, "compile_graph", broken)
    with pytest.warns(RuntimeWarning, match="AssertionError: broken.*They run in PyTorch"):
        follows_eager(lambda y: y.t() * 2, x, fallback=True)
    events.remove("replay")
    with pytest.raises(BackendCompilerFailed, match="Leave out fallback=False"):
        compiled(lambda y: y * 3)(x)
    monkeypatch.setattr("bitlathe.torch.backend.partition", broken)
    with pytest.warns(RuntimeWarning, match="They run in PyTorch"):
        follows_eager(lambda y: y * 4, x, fallback=True)


def test_a_long_chain_of_views():
    def function(x):
        for _ in range(300):
            x = x.t()
        return x + 1, x

    follows_eager(function, torch.randn(2, 3), fallback=True)


def test_indexing_an_axis_that_only_a_call_finds_empty(events):  # noqa: F811
    run, indices = compiled(lambda x, i: x[i], dynamic=None), torch.tensor([0, 0])
    full, empty = torch.randn(4, 3), torch.empty(0, 3)
    for x in (full, empty):
        torch._dynamo.decorators.mark_unbacked(x, 0)
    assert_same(run(full, indices), full[indices])
    with pytest.raises(IndexError):
        run(empty, indices)
    events.remove("replay")


def step_fused(model):
    model[0].weight.grad = torch.zeros_like(model[0].weight).index_fill(0, torch.tensor(9), 1)
    torch.optim.Adam([model[0].weight], lr=0.5, fused=True).step()


def write_through_data_and_refresh(model):
    model[0].weight.data[9] += 1
    bitlathe.torch.refresh()


def lora(model):
    model[0].weight.data[40:] += torch.randn(24, 2) @ torch.randn(2, 32)


COUNTED_CHANGES = {
    "version": lambda model: model[0].weight[9].add_(1),
    "address": lambda model: setattr(model[0].weight, "data", model[0].weight.index_fill(0, torch.tensor(9), 1)),
    "fused optimiser": step_fused,
    "refresh": write_through_data_and_refresh,
}


@pytest.mark.parametrize("options", [{"freeze": True}, {"weights": "f32"}])
@torch.no_grad()
def test_frozen_weights_are_prepared_once_and_again_when_pytorch_counts_a_change(options, events):  # noqa: F811
    run, x = compiled(model := mlp(), **options), torch.randn(3, 32)
    run(x), run(x)
    assert events == ["compile", "prepare", "call", "call"]
    for name, change in COUNTED_CHANGES.items():
        before = model(x)
        events.clear(), change(model)
        assert_same([run(x), run(x)], [model(x)] * 2, 1e-5)
        assert events == ["prepare", "call", "call"] and not torch.allclose(before, model(x), atol=1e-3), name


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, torch.no_grad),
        ({}, torch.inference_mode),
        ({}, torch.enable_grad),
        ({"activations": "tf32"}, torch.no_grad),
        ({"weights": "f32", "freeze": False}, torch.no_grad),
        ({"weights": "f32"}, torch.enable_grad),
        ({"target": "emulate:sm_80"}, torch.no_grad),
    ],
)
def test_unfrozen_weights_are_never_stale(options, mode):
    with mode():
        run, x = compiled(model := mlp().requires_grad_(False), **options), torch.randn(3, 32)
        run(x)
        for write in (lora, lambda m: m[2].weight.numpy()[5].fill(0), lambda m: m[2].bias.data[7:].add_(1)):
            write(model)
            assert_same(run(x), model(x), 1e-4)


@torch.no_grad()
def test_unfrozen_layers_keep_the_layouts_of_frozen_ones_and_prepare_nothing():
    def late(model, x, freeze):
        (call,) = lowered(model, [x], {}, Options(freeze=freeze)).calls
        stages = plan_for(call.graph, constants=call.constants, unfrozen=call.unfrozen).stages
        assert bool(stages.weights) == freeze and not stages.early.operations
        return stages.late

    model, x = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 16, 3)), torch.randn(1, 16, 9, 8)
    frozen, unfrozen = ({buffer.extents for buffer in late(model, x, freeze).temporaries} for freeze in (True, False))
    assert unfrozen == frozen and (1, 7, 6, 32) in unfrozen
    groups = form_groups(late(layer := nn.Linear(70, 19), row := torch.randn(1, 70), False), backend_for(host())).groups
    assert {type(group).__name__ for group in groups} == {"Compute"}
    follows_eager(layer, row, tolerance=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_unfrozen_convolutions_see_new_weights_and_statistics(dtype):
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, groups=32)
    model = nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(32, 8, 1, groups=2)).eval()
    run, x = compiled(model), torch.randn(2, 3, 6, 5)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16, cache_enabled=False):
        run(x)
        model.train()(x + 5)
        for layer in (model[0], model[3], model[5]):
            layer.weight.data[-1] *= -3
        result, expected = run.eval()(x), model(x)
    assert_same(result, expected, 1e-5 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize(
    "options", [{"freeze": True}, {"weights": "int4_g32"}, {"weights": "int8", "target": "emulate:sm_80"}]
)
@torch.no_grad()
def test_recompiled_graphs_share_their_packed_weights(options, monkeypatch):
    def held():
        return {id(each.array) for each in shared_constants._in_use.values()} - earlier

    encoded, encode, earlier = [], preparation.encode, {id(each.array) for each in shared_constants._in_use.values()}
    keep = [*shared_constants._in_use.values()]  # noqa: F841  So that no identity is used again.
    monkeypatch.setattr(preparation, "encode", lambda *args, **kwargs: (encoded.append(1), encode(*args, **kwargs))[1])
    model, x = nn.Linear(32, 16), torch.randn(6, 32)
    run, shapes = compiled(lambda layer, y: layer(y), **options), [x, x[:1], x.view(2, 3, 32)]
    for change in range(2):
        expected, first = run(model, x), held()
        for each in shapes:
            assert_same(run(model, each).view(-1, 16), expected[: each.numel() // 32], 1e-5)
        assert first and held() == first and len(encoded) == (change + 1) * ("weights" in options)
        assert_same(expected, model(x), 0.2)
        model.weight.neg_()
    del model
    gc.collect()
    assert not held()


class BreaksInALoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])

    def forward(self, x):
        for layer in self.layers:
            torch._dynamo.graph_break()
            x = layer(x)
        return x


@pytest.mark.parametrize("is_inner", [False, True])
@torch.no_grad()
def test_what_dynamo_leaves_out_is_no_success(is_inner):
    model, x = BreaksInALoop().eval(), torch.randn(5, 2, 8)
    function = (lambda y: model(y + 1) * 2) if is_inner else model
    left_out = Fallback("aten.addmm.default", "Dynamo left it out of every graph")
    assert left_out in lowered(function, [x], {}, Options()).fallbacks
    for options, message in [({"fallback": False}, "fallback=False forbids"), ({"weights": "int8"}, "not quantised")]:
        with pytest.raises(bl.BitlatheError, match=f"{message}: Dynamo left it out"):
            torch.compile(function, backend="bitlathe", options=options)(x)
    assert_same(torch.compile(function, backend="bitlathe")(x), function(x), 1e-5)


def test_a_graph_break_that_leaves_nothing_out_is_no_fallback():
    def step(x):
        y = (x * 2).sum()
        (y * 3 if y.item() > 0 else y).backward()

    x = torch.ones(4, requires_grad=True)
    torch.compile(step, backend="bitlathe", options={"fallback": False})(x)
    assert x.grad.tolist() == [6] * 4


@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_recomputed_random_numbers_are_those_of_the_forward_pass(budget):
    def function(x):
        return (F.dropout(F.dropout(x.sin(), 0.3).square() + x, 0.5) * torch.randn_like(x)).tanh()

    def step(run):
        torch.manual_seed(1)
        x = torch.linspace(0.5, 2, 64).requires_grad_()
        return (y := run(x)).detach(), *torch.autograd.grad(y.sum(), x), torch.rand(3)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_same(step(compiled(function, fallback=True)), step(function), 1e-5)


def test_instances_share_code_but_keep_their_own_weights_only_while_they_live(events):  # noqa: F811
    with torch.inference_mode():
        run, models, x = compiled(lambda model, y: model(y), freeze=True), [mlp(), mlp()], torch.randn(3, 32)
        for model in models * 2:
            assert_same(run(model, x), model(x), 1e-5)
        assert (events.count("compile"), events.count("prepare")) == (1, 2)
        bias = weakref.ref(model[0].bias.untyped_storage())
        del model, models[1]
        gc.collect()
        assert bias() is None
        for _ in range(3):  # Perhaps at the very addresses of the last.
            assert_same(run(model := mlp(), x), model(x), 1e-5)
            del model


@torch.no_grad()
def test_weights_and_activations_are_quantised_as_bitlathe_itself_does():
    layer, x = nn.Linear(64, 24), torch.randn(2, 5, 64)
    expected = bl.linear(x, bl.quantize(layer.weight, "int4_g32"), bias=layer.bias, activations="int8_g32")
    assert_same(compiled(layer, weights="int4_g32", activations="int8_g32")(x), expected, 1e-5)
    assert not torch.allclose(expected, layer(x), atol=1e-3)


@pytest.mark.parametrize("freeze", [False, True])
def test_calls_from_several_threads(freeze):
    run, models = compiled(lambda model, y: model(y), dynamic=True, freeze=freeze), [mlp(), mlp()]

    @torch.no_grad()
    def work(number):
        model, x = models[number % 2], torch.randn(2 + number % 5, 32)
        assert_same(run(model, x), model(x), 1e-5)

    work(1)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(200)))


def test_work_runs_on_as_many_of_pytorchs_threads_as_it_uses(monkeypatch):
    teams, real = [], pool.Team.run
    monkeypatch.setattr(pool.Team, "run", lambda team, *rest: (teams.append(team._threads), real(team, *rest)))
    run, x, before = compiled(torch.sin), torch.randn(1 << 20), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            expected, threads = x.sin(), len(os.listdir("/proc/self/task"))
            assert_same(run(x), expected, 1e-6)
            assert (teams[-1], len(os.listdir("/proc/self/task"))) == (count, threads)
    finally:
        torch.set_num_threads(before)


def test_a_new_shape_compiles_nothing(events):  # noqa: F811
    def function(x, past, start):
        batch, length, _ = x.shape
        joined = torch.cat([past, x], 1)
        scores = (x @ joined.mT).softmax(-1) / length * batch**-0.5 / math.sqrt(length)
        positions = torch.arange(start, start + length) * 2
        return (
            joined,
            scores,
            positions,
            x.reshape(batch * length, 2, -1)[1:, 1] * 2,
            x[:, -1].mean(0),
            x.flatten()[::2] + 1,
        )

    run = compiled(function, dynamic=True)
    for batch, length, earlier, start in [(3, 5, 7, 4), (2, 33, 4, 100), (6, 3, 19, 2)]:
        inputs = torch.randn(batch, length, 8), torch.randn(batch, earlier, 8), start
        assert_same(run(*inputs), function(*inputs), 1e-5)
    assert events.count("compile") == 1


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_an_image_of_any_size(freeze, events):  # noqa: F811
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(2))
    run = compiled(model, dynamic=True, freeze=freeze)
    for shape in [(2, 3, 17, 22), (4, 3, 31, 19)]:
        assert_same(run(x := torch.randn(shape)), model(x), 1e-5)
    assert events.count("compile") == 1


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 16), nn.Linear(16, 4)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu", batch_first=True)

    def forward(self, tokens):
        return self.head(self.layer(self.embedding(tokens)).mean(1))


def cnn():
    features = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 4))


@pytest.mark.parametrize(
    ("make", "data", "fallback"),
    [
        (mlp, lambda: torch.randn(8, 32), False),
        (cnn, lambda: torch.randn(8, 3, 6, 6), True),
        (Transformer, lambda: torch.randint(11, (8, 5)), True),
    ],
    ids=["mlp", "cnn", "transformer"],
)
def test_training_gives_the_losses_of_eager(make, data, fallback):
    def loss(model):
        return F.cross_entropy(model(x), labels)

    def train(model, function):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, fused=True), []
        for _ in range(8):
            optimizer.zero_grad()
            losses.append(function(model))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach(), model.state_dict()

    model, x, labels = make().train(), data(), torch.randint(4, (8,))
    ours, eager = train(copy.deepcopy(model), compiled(loss, fallback=fallback)), train(model, loss)
    assert_same(ours, eager, 1e-4)
    assert eager[0][-1] < 0.8 * eager[0][0]


def test_gradients_at_any_batch_size(events):  # noqa: F811
    model = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.SiLU(), nn.Linear(16, 3), nn.Softmax(-1))
    run = compiled(model, dynamic=True)
    for rows in (4, 21):
        x = torch.randn(rows, 6, requires_grad=True)
        gradients = [torch.autograd.grad(f(x)[:, 0].sum(), [x, *model.parameters()]) for f in (run, model)]
        assert_same(*gradients, 1e-5)
    assert events.count("compile") == 2


@torch.no_grad()
def test_a_model_on_an_emulated_gpu(events):  # noqa: F811
    model = nn.Sequential(nn.Embedding(11, 32), nn.LayerNorm(32), nn.Linear(32, 16), nn.Softmax(-1))
    run = compiled(model, target="emulate:sm_80", freeze=True)
    assert_same(run(tokens := torch.tensor([[3, 10, 0]])), model(tokens), 1e-4)
    model[2].weight.neg_()
    assert_same(run(tokens), model(tokens), 1e-4)
    with pytest.raises(IndexError):
        run(tokens + 1)
    events.remove("replay")


def test_attention_at_any_length_has_constant_head_sizes(monkeypatch):
    graphs, real = [], native.compile_graph
    monkeypatch.setattr(native, "compile_graph", lambda graph, *rest: (graphs.append(graph), real(graph, *rest))[1])
    run = compiled(F.scaled_dot_product_attention, dynamic=True)
    for length, size in [(5, 16), (40, 16), (7, 8)]:
        q, k, v = (torch.randn(2, 3, length, size) for _ in range(3))
        assert_same(run(q, k, v, is_causal=True), F.scaled_dot_product_attention(q, k, v, is_causal=True), 1e-5)
    assert [static(graph.operations[-1].output.shape[-1]) for graph in graphs] == [16, 8]


@torch.no_grad()
def test_an_infinite_scale_is_not_folded_into_a_sum():
    first, layer, x, spread = nn.Linear(32, 8), nn.Linear(8, 4, bias=False), torch.randn(3, 32), torch.ones(4)
    bitlathe.torch.quantize(first, "int8").register_buffer("spread", spread)
    run = compiled(function := lambda y: layer(first(y)) / first.spread, freeze=True)
    for divisor in (2, 0, 3):
        spread[1] = divisor
        assert_same(run(x), function(x), 1e-5)


@torch.inference_mode()
def test_a_buffer_without_a_version_is_not_a_constant():
    model = nn.Module()
    model.register_buffer("cache", torch.zeros(4, 32))
    run, x = compiled(lambda y: y @ model.cache.T, freeze=True), torch.randn(3, 32)
    for row in range(4):
        model.cache[row] = 1
        assert_same(run(x), x @ model.cache.T, 1e-5)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_pytorchs_fused_transformer_layers_run_natively(norm_first):
    activation, x = "gelu" if norm_first else "relu", torch.randn(2, 5, 16)
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True, norm_first=norm_first).eval()
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    padding, future = torch.arange(5) >= torch.tensor([[3], [0]]), torch.ones(5, 5).triu(1).bool()

    def function(y):
        if norm_first:
            return layer(y, future), layer.self_attn(y, y, y, need_weights=False)[0]
        return layer(y, src_key_padding_mask=padding), layer.self_attn(y, y, y, attn_mask=future)

    follows_eager(function, x, tolerance=1e-5)


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    run, x, before = compiled(torch.sin), torch.randn(1 << 20), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = run(x).numpy()
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                os._exit(int((run(x).numpy() != expected).any()))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        torch.set_num_threads(before)
