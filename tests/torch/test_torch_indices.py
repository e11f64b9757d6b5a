"""Writes at indices, bags of embeddings, sorting and scans, at sizes that PyTorch's samples do not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support.torch_backend import assert_same, compiled, events, follows_eager  # noqa: F401

TARGETS = pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"target": "emulate:sm_80"}], ids=str)


@TARGETS
def test_repeated_indices_lose_no_update_and_leave_the_input_alone(options):
    def function(x, ids, rows):
        once = x.index_add(0, ids, rows, alpha=2)
        spread = ids[:, None].expand_as(rows)
        return once, once.scatter_reduce(0, spread, rows, "amax") + 1, x.index_put((ids - 7,), rows[0], True), x * 2

    width = 8 if "target" in options else 384
    x, ids, rows = torch.ones(7, width), torch.randint(7, (90,)), torch.randint(1, 9, (90, width)).float()
    follows_eager(function, x, ids, rows, **options)
    assert x.eq(1).all()


def test_a_cache_is_written_at_its_positions():
    def step(cache, positions, new):
        cache.index_copy_(1, positions, new)
        cache[cache > 1] = 1
        return cache.sum(1)

    ours, eager, run = torch.zeros(70, 9, 4), torch.zeros(70, 9, 4), compiled(step)
    for positions in torch.tensor([[0, 1], [8, 1]]):
        new = torch.randint(3, (70, 2, 4)).float()
        assert_same((run(ours, positions, new), ours), (step(eager, positions, new), eager))


@pytest.mark.parametrize(
    ("function", "ids"),
    [
        (lambda x, ids: x.index_add(0, ids, x[:2]), [0, 4]),
        (lambda x, ids: x.scatter(1, ids[None], 1.0), [-1, 1 << 40]),
        (lambda x, ids: F.embedding_bag(ids, x, ids * 0), [0, 9]),
        (lambda x, ids: F.embedding_bag(ids * 0, x, ids), [0, 3]),
    ],
)
def test_a_bad_index_raises_pytorchs_error(function, ids, events):  # noqa: F811
    with pytest.raises((IndexError, RuntimeError)):
        compiled(function)(torch.ones(4, 3), torch.tensor(ids))
    events.remove("replay")


@TARGETS
def test_bags_of_any_length(options):
    def function(ids, table, offsets):
        return [F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")]

    ids, table = torch.randint(6, (300,)), torch.randint(1, 9, (6, 37)).float()
    ids[3:5] = 2
    follows_eager(function, ids, table, torch.tensor([0, 0, 3, 5, 6, 250, 300]), tolerance=1e-6, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8], ids=str)
def test_sorting_is_stable_and_puts_nan_last(dtype):
    x = (torch.randn(70, 130) * 40).to(dtype)
    info = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    extremes = [info.min, info.max, *[math.nan, -math.nan, math.inf, -math.inf, -0.0, 0.0] * dtype.is_floating_point]
    x[3, : len(extremes)], x[4] = torch.tensor(extremes, dtype=dtype), 1
    follows_eager(lambda x: (*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)), x)


@TARGETS
def test_sorting_and_scans_of_any_size(options):
    def function(x):
        return *x.sort(), *x.cummax(0), *x.cummin(1), x.cumprod(1)

    x = torch.randn(5, 21)
    x[2, 7] = math.nan
    follows_eager(function, x, tolerance=1e-6, **options)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.float64], ids=str)
def test_products_of_integers_wrap_and_those_of_doubles_keep_their_digits(dtype):
    x, w = (torch.randint(-(1 << 20), 1 << 20, shape).to(dtype) for shape in [(33, 70), (19, 70)])
    layer = torch.nn.Linear(70, 19, bias=False)
    layer.weight = torch.nn.Parameter(w, requires_grad=False)
    with torch.no_grad():
        follows_eager(layer, x, freeze=True)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)])
@torch.no_grad()
def test_transformers_experts_are_grouped_products(dtype, dynamic):
    config = transformers.MixtralConfig(
        hidden_size=48, intermediate_size=40, num_local_experts=5, num_attention_heads=2
    )
    config._experts_implementation = "grouped_mm"
    experts = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config).to(dtype)
    for weight in experts.parameters():
        weight.normal_(std=0.1)
    run = compiled(experts, dynamic)
    for tokens in (300, 3):
        shares, chosen = torch.rand(tokens, 4, dtype=dtype).topk(2)  # The last expert gets nothing.
        inputs = torch.randn(tokens, 48, dtype=dtype), chosen, shares
        assert_same(run(*inputs), experts(*inputs), 1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_indices_that_are_expanded(dynamic):
    def function(x, ids, spread):
        return x.scatter_add(0, ids.expand_as(x), x), x.gather(0, spread), x.scatter_add(1, ids[:1].expand_as(x), x)

    x, ids = torch.randint(9, (20, 70)).float(), torch.randint(20, (20, 1))
    follows_eager(function, x, ids, ids.flip(0).expand_as(x), dynamic=dynamic)
