"""`bitlathe.torch.quantize`, against the same model with its weights rounded and left as floats."""

import copy
import gc
import io
import json
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import bitlathe as bl
from bitlathe.torch import quantize, quantized_ops
from tests.support.paths import DATA
from tests.support.sampling import sweep_over
from tests.support.strategies import OWN_3_BITS

FIXTURE = DATA / "torch_state_v1.safetensors"


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def rounded(model, format):
    """A copy in floats. A convolution's matrix has its channels last."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            last = layer.weight.data.movedim(1, -1)
            last.copy_(bl.quantize(last.flatten(1), format).dequantize().view(last.shape))
    return model


def compiled(model, **options):
    return torch.compile(model, backend="bitlathe", fullgraph=True, options={"fallback": False}, **options)


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 10, bias=False))


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, (3, 2), padding="same", dilation=(2, 1), padding_mode="reflect", bias=False),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.Flatten(2),
        nn.Conv1d(32, 32, 3, groups=2),
    )


@sweep_over(("make", "shape", "format"), [(mlp, (2, 5, 64), OWN_3_BITS), (convolutions, (2, 3, 11, 9), "uint4_g32")])
def test_results_and_gradients_are_those_of_the_rounded_weights(make, shape, format):
    model, x = make(), torch.randn(shape, requires_grad=True)
    reference = rounded(model, format)
    assert quantize(model, format) is model
    assert [name for name, _ in model.named_parameters() if "bias" not in name] == []

    def outcome(run, bias):
        y = run(x)
        return y, *torch.autograd.grad(y.square().sum(), (x, bias))

    wanted = outcome(reference, reference[0].bias)
    assert_close(outcome(model, model[0].bias), wanted, atol=1e-4, rtol=1e-4)
    assert_close(model[0].weight, reference[0].weight.data, atol=0, rtol=0, check_stride=True)
    if make is mlp:
        assert_close(outcome(compiled(model), model[0].bias), wanted, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(compiled(model)(x), wanted[0])
        assert model(x[:0]).shape == reference(x[:0]).shape


@torch.no_grad()
def test_activations_are_rounded_alike_in_eager_mode_and_compiled():
    layer, x = nn.Conv2d(32, 16, 3, padding=1), torch.randn(1, 32, 6, 5)
    pixels = x.movedim(1, -1).reshape(-1, 32)
    exact = (
        bl.linear(pixels, bl.quantize(torch.eye(32), "f32"), activations="int8_g32").view(1, 6, 5, 32).movedim(-1, 1)
    )
    wanted, unrounded = map(rounded(layer, "int8"), (exact, x))
    assert (wanted - unrounded).abs().max() > 1e-3
    quantize(layer, "int8", activations="int8_g32")
    assert_close((layer(x), compiled(layer)(x), layer(x[0])), (wanted, wanted, wanted[0]))
    assert_close(torch.compile(layer, backend="bitlathe", options={"target": "emulate:sm_80"})(x), unrounded)

    linear, rows = nn.Linear(64, 48), torch.randn(7, 64)
    wanted = bl.linear(rows, bl.quantize(linear.weight, "int4_g32"), linear.bias, activations="int8_g32")
    quantize(linear, "int4_g32", activations="int8_g32")
    assert torch.equal(linear(rows), wanted) and torch.equal(compiled(linear, dynamic=True)(rows), wanted)


@torch.no_grad()
def test_an_eager_convolution_takes_inputs_of_any_size(monkeypatch):
    monkeypatch.setattr(quantized_ops, "_FIXED_SHAPES", 0)
    layer = nn.Conv1d(8, 20, 3, stride=2, padding=2)
    reference = rounded(layer, "int4_g32")
    quantize(layer, "int4_g32")
    for x in (torch.randn(1, 8, 1), torch.randn(3, 50, 8).mT):
        assert_close(layer(x), reference(x))


def test_float_weights_are_freed_and_ties_hold():
    embedding, head, a, b = nn.Embedding(50, 64), nn.Linear(64, 50), nn.Linear(64, 64), nn.Linear(64, 64)
    head.weight, b.weight = embedding.weight, a.weight
    table, watched = embedding.weight.detach().clone(), weakref.ref(a.weight.untyped_storage())
    model = quantize(nn.Sequential(embedding, a, b, head), "int4_g32")
    gc.collect()
    assert watched() is None and torch.equal(embedding.weight, table)
    assert torch.equal(head.weight, bl.quantize(table, "int4_g32").dequantize())
    for each in (model, copy.deepcopy(model)):
        each[1].weight = nn.Parameter(torch.eye(64))
        assert torch.equal(each[2].weight, torch.eye(64))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_modules_that_read_a_weight_go_on_working():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    wanted = rounded(model, "nf4")(x, src_key_padding_mask=padding)
    quantize(model, "nf4")
    for run in (model, torch.compile(model, backend="bitlathe", fullgraph=True)):
        assert_close(run(x, src_key_padding_mask=padding)[~padding], wanted[~padding])
    weight = model.layers[0].linear1.weight
    assert (weight.dtype, weight.shape, weight.device.type) == (torch.float32, (64, 32), "cpu")


WRITES = {
    "data": lambda w: w.data.zero_(),
    "new data": lambda w: setattr(w, "data", torch.zeros(8, 32)),
    "init": nn.init.normal_,
    "item": lambda w: w.__setitem__(0, 1),
    "row": lambda w: w[3].__setitem__(slice(None), 0),
    "slice": lambda w: w.data[:4].__imul__(2),
    "detached": lambda w: w.detach().copy_(torch.zeros(8, 32)),
    "views": lambda w: w.T.float().unsqueeze(0).chunk(2, 1)[1].zero_(),
    "bits": lambda w: w.view(torch.int32).__iand__(0),
    "iterated": lambda w: next(iter(w)).fill_(1),
    "foreach": lambda w: torch._foreach_mul_([w], 0),
    "out": lambda w: torch.max(torch.ones(2, 32), 0, out=(w[0], torch.empty(32, dtype=torch.int64))),
    "inplace": lambda w: nn.functional.relu(w, inplace=True),
    "operator": lambda w: torch.ops.aten.zero_.default(w[0]),
    "numpy": lambda w: w[1:].numpy().fill(0),
    "asarray": lambda w: np.asarray(w).fill(0),
    "dlpack": lambda w: torch.from_dlpack(w).zero_(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_through_any_view_of_a_weight_is_refused(mode):
    with mode():
        layer = quantize(nn.Linear(32, 8), "int8")
        values = layer.weight.clone()
        for name, write in WRITES.items():
            with pytest.raises((bl.BitlatheError, ValueError), match=r"a quantised weight cannot|read-only"):
                write(layer.weight)
                pytest.fail(name)
        assert torch.equal(layer.weight.T[3:].contiguous().neg_(), -values.T[3:])  # A copy is the caller's own.
        assert layer.weight[2].tolist() == values[2].tolist() and "0." in repr(layer.weight[0])
        assert torch.equal(through_torch(layer.weight[1], weights_only=True), values[1])
        assert torch.equal(copy.deepcopy(layer.weight).neg_(), -values)
        assert torch.equal(bl.quantize(layer.weight, "f32").dequantize(), values)


@pytest.mark.parametrize("name", ["data", "row", "views", "new data"])
@torch.no_grad()
def test_a_write_to_a_weight_is_refused_in_a_compiled_function(name):
    layer = quantize(nn.Linear(32, 8), "int8")
    with pytest.raises(RuntimeError, match=r"frozen storage|Encountered a set_"):
        torch.compile(lambda x: (WRITES[name](layer.weight), layer(x))[1], backend="bitlathe")(torch.ones(32))


def test_a_weight_that_was_read_can_be_put_back():
    layer, x = quantize(nn.Linear(32, 8, bias=False), "bf16"), torch.randn(32)
    before = layer(x)
    assert not torch.func.functional_call(layer, {"weight": torch.zeros(8, 32)}, x).any()
    assert torch.equal(layer(x), before)


def test_an_attempt_to_train_a_weight_is_refused():
    model = mlp()
    earlier = torch.optim.SGD(model.parameters(), 0.1)
    quantize(model, "int8")[0].weight.requires_grad_(False)
    model[2].weight = assigned = nn.Parameter(torch.randn(10, 96))
    model(torch.randn(3, 64)).sum().backward()
    for attempt in (
        model[0].weight.requires_grad_,
        lambda: setattr(model[0].weight, "requires_grad", True),
        lambda: nn.Parameter(model[0].weight),
        torch.optim.SGD([model[0].weight], 0.1).step,
        torch.optim.SGD([assigned], 0.1).step,
        earlier.step,
    ):
        with pytest.raises(bl.BitlatheError, match="cannot be trained"):
            attempt()
    bias = model[0].bias.detach().clone()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(model[0].bias, bias - 0.1 * model[0].bias.grad)


@pytest.mark.parametrize(
    ("make", "shape"), [(mlp, (3, 64)), (lambda: nn.Conv1d(4, 8, 3, padding=1, padding_mode="reflect"), (2, 4, 5))]
)
def test_autocast_gives_the_types_of_the_float_layer(make, shape):
    def outcome(run):
        with torch.autocast("cpu", torch.bfloat16):
            y = run(x)
        return y, *torch.autograd.grad(y.sum(), x)

    model, x = make(), torch.randn(shape, requires_grad=True)
    wanted = outcome(rounded(model, "int8"))
    quantize(model, "int8")
    for run in (model, torch.compile(model, backend="bitlathe", fullgraph=True)):
        assert_close(outcome(run), wanted, atol=2e-2, rtol=2e-2)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.double()(x.double()).dtype == torch.float64


def test_the_bulk_of_the_weights_is_never_passed_over_silently(recwarn):
    model = nn.ModuleDict({"router": nn.Linear(32, 4), "head": nn.Linear(32, 8), "experts": nn.Module()})
    model.experts.up = nn.Parameter(torch.randn(4, 32, 32))
    with pytest.raises(bl.BitlatheError, match=r"91% of the weights, such as experts.up, .* skip=\['experts.up'\]"):
        quantize(model, "int8")
    with pytest.raises(bl.BitlatheError, match="'expert', which names no parameter"):
        quantize(model, "int8", skip="expert")
    assert type(model.head) is nn.Linear
    quantize(model, "int8", skip=["experts.*", "router.weight"])
    assert type(model.router) is nn.Linear and type(model.head) is not nn.Linear and not recwarn
    with pytest.warns(UserWarning, match="such as 0.weight"):
        quantize(nn.Sequential(nn.Embedding(99, 32), nn.Linear(32, 8)), "int8")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@torch.no_grad()
def test_subclasses_and_the_conv1d_of_transformers():
    from transformers.pytorch_utils import Conv1D

    model, x = nn.Sequential(Doubled(32, 64), Conv1D(8, 64)), torch.randn(3, 32)
    reference = rounded(model, "int4_g32")
    reference[1].weight.copy_(bl.quantize(model[1].weight.T, "int4_g32").dequantize().T)
    quantize(model, "int4_g32")
    assert isinstance(model[0], Doubled) and torch.equal(model[1].weight, reference[1].weight)
    assert_close((model(x), compiled(model)(x)), (reference(x),) * 2)


def through_torch(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@torch.no_grad()
@sweep_over("format", ["int3_g32", "q4_k", "nvfp4", "bf16"])
def test_a_state_dict_gives_the_same_bits(format):
    floats, x = mlp(), torch.randn(3, 64)
    model, other = quantize(copy.deepcopy(floats), format), quantize(mlp(), format)
    state = model.state_dict()
    for saved in (through_torch(state, weights_only=True), safetensors.torch.load(safetensors.torch.save(state))):
        other.load_state_dict(mlp().state_dict())
        assert not torch.equal(other(x), model(x))
        other.load_state_dict(saved)
        assert torch.equal(other(x), model(x)) and saved.keys() == state.keys()
    other.load_state_dict(floats.state_dict())
    assert torch.equal(other(x), model(x))


@torch.no_grad()
def test_copies_casts_and_loads_reach_a_compiled_model():
    model, other, x = quantize(mlp(), "int4_g32"), quantize(mlp(), "int4_g32"), torch.randn(3, 64)
    fast = compiled(model)
    for twin in (copy.deepcopy(model), through_torch(model, weights_only=False), model.share_memory()):
        assert_close(twin(x), fast(x))
    model.load_state_dict(other.state_dict())
    assert_close(fast(x), other(x))
    for cast in (model.to(torch.bfloat16), other.type(torch.bfloat16)):
        assert cast[0].weight.dtype == cast(x.bfloat16()).dtype == torch.bfloat16
    assert_close(model.double()(x.double()), other.float()(x).double(), atol=1e-6, rtol=0)


def test_version_1_still_loads_and_is_what_is_written():
    """Beside the state, the file has the values that its weights stand for."""
    saved = safetensors.torch.load_file(FIXTURE)
    values = [saved.pop(f"values.{at}") for at in range(2)]
    model = nn.Sequential(quantize(nn.Linear(40, 3), "uint3_g32"), quantize(nn.Conv2d(4, 2, 2), "nf4"))
    model.load_state_dict(saved)
    assert all(torch.equal(layer.weight, wanted) for layer, wanted in zip(model, values, strict=True))
    assert_close(dict(model.state_dict()), saved, atol=0, rtol=0)
    # By the documented layout alone.
    bits = np.unpackbits(saved["0.weight"].view(3, 15).numpy(), axis=1, bitorder="little")
    codes, scales = bits.reshape(3, 40, 3) @ [1, 2, 4], saved["0.weight.scale"].view(3, 2).float().numpy()
    zeros = saved["0.weight.zero"].numpy()[:, None] >> [0, 3] & 7
    np.testing.assert_array_equal((codes - zeros.repeat(32, 1)[:, :40]) * scales.repeat(32, 1)[:, :40], values[0])


def with_metadata(state, key, value):
    metadata = json.loads(state["weight.metadata"].numpy().tobytes()) | {key: value}
    return state | {"weight.metadata": torch.tensor([*json.dumps(metadata).encode()], dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: quantize(nn.Linear(64, 8), "nf4").state_dict(), "saved in nf4_g64, but this layer is in int4_g32"),
        (lambda s: quantize(nn.Linear(32, 16), "int4_g32").state_dict(), r"matrix of \(16, 32\)"),
        (lambda s: with_metadata(s, "bitlathe.version", "2"), "version '2'.*Upgrade"),
        (lambda s: with_metadata(s, "bitlathe.tensors", 5), "weight.metadata"),
        (lambda s: s | {"weight": s["weight"][1:]}, r"weight is torch.uint8 of shape \(255,\)"),
        (lambda s: s | {"weight.scale": s["weight.scale"].float()}, "weight.scale is torch.float32"),
        (lambda s: s | {"weight.scale": s["weight.scale"] * torch.nan}, "scale of weight holds NaN"),
        (lambda s: {k: v for k, v in s.items() if k != "weight.scale"}, "no values for weight.scale"),
        (lambda s: {k: v for k, v in s.items() if k != "weight.metadata"}, "no values for weight.metadata"),
        (lambda s: nn.Linear(8, 64).state_dict(), r"shape \(64, 8\)"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    layer = quantize(nn.Linear(64, 8), "int4_g32")
    before = layer.weight.clone()
    with pytest.raises(bl.BitlatheError, match=message):
        layer.load_state_dict(change(layer.state_dict()))
    assert torch.equal(layer.weight, before)


def test_mistakes_are_named():
    broken = mlp()
    broken[2].weight.data[0, 0] = torch.inf
    for call, message in [
        (lambda: quantize(torch.ones(2, 2), "int8"), "no torch.nn.Module"),
        (lambda: quantize(mlp(), "int4_g33"), "groups of 33"),
        (lambda: quantize(mlp().to("meta"), "int8"), "0.weight is .* on meta"),
        (lambda: quantize(nn.LazyLinear(3), "int8"), "UninitializedParameter"),
        (lambda: quantize(broken, "int8"), "2.weight holds infinite"),
        (lambda: quantize(mlp(), "int8")(torch.ones(2, 63)), "takes 64 features"),
        (lambda: quantize(mlp(), "int8")(torch.ones(2, 64, dtype=torch.int64)), "torch.int64"),
        (lambda: quantize(nn.Conv2d(3, 4, 3), "int8")(torch.ones(1, 4, 5, 5)), "3 channels"),
        (lambda: quantize(nn.Conv2d(3, 4, 3), "int8")(torch.ones(1, 3, 2, 5)), "window"),
    ]:
        with pytest.raises(bl.BitlatheError, match=message):
            call()
