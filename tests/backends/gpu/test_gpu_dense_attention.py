"""Attention in a graph is fused on a GPU too."""

import numpy as np
import pytest
import torch

from bitlathe.backends.gpu.findings import launches_at
from bitlathe.backends.gpu.program import device_of
from bitlathe.ir.expr import Size
from bitlathe.ir.types import bf16, f16, f32
from bitlathe.targets.host import find_target
from bitlathe.torch.backend import backend
from tests.support.arrays import normal
from tests.support.dense_attention import attend, attention_of, exact, expected, operands, sdpa
from tests.support.gpus import NEWEST
from tests.support.kernels import run_graph
from tests.support.lowering import groups_of

TOLERANCES = {f32: 3e-6, f16: 2e-3, bf16: 2e-2}
HEADS_INSIDE = (0, 2, 1, 3)


@pytest.mark.parametrize(
    ("shape", "dtype", "mask", "is_causal", "order", "instruction"),
    [
        ((2, 1, 3, 7, 45, 20, 43), f32, "add", False, None, "fma"),
        ((1, 2, 1, 37, 35, 3, 8), f32, "keep", True, HEADS_INSIDE, "fma"),
        ((1, 2, 2, 1, 300, 32, 32), f16, None, False, (0, 1, 3, 2), "mma.f32.f16.f16"),
        ((1, 1, 1, 3, 530, 24, 8), f16, "keep", False, None, "mma.f32.f16.f16"),
        ((1, 2, 3, 25, 45, 32, 16), f16, "add", False, HEADS_INSIDE, "mma.f32.f16.f16"),
        ((2, 1, 1, 70, 67, 16, 48), bf16, "keep", True, None, "mma.f32.bf16.bf16"),
        ((1, 1, 1, 9, 70, 16, 16), f16, None, True, (2, 3, 0, 1), "mma.f32.f16.f16"),
    ],
)
@pytest.mark.parametrize("is_symbolic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_it_keeps_its_scores_on_chip_and_matches_pytorch(
    shape, dtype, mask, is_causal, order, instruction, is_symbolic
):
    q, k, v = (x.astype(dtype.numpy) for x in operands(*shape))
    bias = normal(*shape[3:5], seed=3)
    bias[0] = -2  # A fully masked row.
    bias = {None: None, "keep": bias > -1, "add": np.where(bias < -1, -np.inf, bias)}[mask]
    lengths = (Size("tokens"), Size("positions")) if is_symbolic else None
    g, inputs, y = attention_of(q, k, v, bias, is_causal, lengths, (order,) * 3)
    (group,) = groups_of(g, NEWEST)
    launches = launches_at(group, {"tokens": shape[3], "positions": shape[4]}, find_target(NEWEST))
    assert [launch.instruction for launch in launches] == [instruction]
    result = exact(run_graph(g, inputs, NEWEST)[y])
    np.testing.assert_allclose(result, expected(q, k, v, bias, is_causal), atol=TOLERANCES[dtype])


@pytest.mark.parametrize(("dtype", "positions"), [(f32, 40), (f32, 260), (f16, 40)])  # Two blocks share the longest.
def test_hidden_rows_nans_and_infinities_are_pytorchs(dtype, positions):
    (q, k, v), bias = operands(key_heads=1, tokens=7, positions=positions), np.zeros((7, positions), np.float32)
    bias[0], bias[1, :36], bias[2], bias[3, 38] = -np.inf, -np.inf, np.finfo(np.float32).min, np.inf
    bias[4], bias[4, 5], q[0, 0, 5, 3] = -np.inf, np.nan, np.nan
    q, k, v = (x.astype(dtype.numpy) for x in (q, k, v))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        wanted = sdpa(*(exact(x).float() for x in (q, k, v, bias)), enable_gqa=True).numpy()
    assert not wanted[0, 0, 0].any() and np.isnan(wanted[0, :, 3:5]).all()
    np.testing.assert_allclose(attend(q, k, v, bias, target=NEWEST), wanted, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [f32, f16])
def test_no_positions_give_zeros(dtype):
    q, k, v = (x.astype(dtype.numpy) for x in operands(key_heads=1, positions=0))
    assert not attend(q, k, v, lengths=(9, Size("positions")), target=NEWEST).any()


def repeated(x):
    """Each key head twice, as transformers writes it."""
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def capped(q, k, v, mask, sinks):
    weights = (5 * torch.tanh(q @ repeated(k).mT / 20) + mask).softmax(-1, dtype=torch.float32)
    return (weights.to(q.dtype) @ repeated(v)).transpose(1, 2).flatten(2).float() * 2


def with_sinks_last(q, k, v, mask, sinks):
    scores = torch.cat([q @ repeated(k).mT / 4 + mask, sinks.view(-1, 1, 1).expand(*q.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ repeated(v)


def with_sinks_first(q, k, v, mask, sinks):
    scores = torch.cat([sinks.view(-1, 1, 1).expand(*q.shape[:3], 1), q @ repeated(k).mT / 4], -1)
    return scores.softmax(-1)[..., 1:] @ repeated(v)


def causal(q, k, v, mask, sinks):
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


def compiled_on(target, function, dtype, dynamic=False):
    """Its operands have their heads inside their tokens, as a projection leaves them."""
    q, k, v = (torch.tensor(x).to(dtype) for x in operands(batch=2, key_heads=3, tokens=11, positions=21))
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    mask = torch.full((11, 21), torch.finfo(dtype).min, dtype=dtype).triu(11)
    arguments = q, k, v, mask, torch.tensor([-9, 0, 1, 2, 3, 9], dtype=dtype)
    torch._dynamo.reset()
    history = device_of(find_target(target)).history
    history.clear()
    result = torch.compile(function, backend=backend, dynamic=dynamic, options={"target": target})(*arguments)
    atol = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}[dtype]
    torch.testing.assert_close(result.double(), function(*(x.double() for x in arguments)).double(), atol=atol, rtol=0)
    return history


@pytest.mark.parametrize(
    ("function", "dtype", "dynamic"),
    [
        (with_sinks_last, torch.bfloat16, False),
        pytest.param(with_sinks_last, torch.float32, True, marks=pytest.mark.sweep),
        pytest.param(with_sinks_first, torch.float16, False, marks=pytest.mark.sweep),
        pytest.param(capped, torch.float16, True, marks=pytest.mark.sweep),
        pytest.param(causal, torch.bfloat16, True, marks=pytest.mark.sweep),
    ],
)
def test_torch_compile_makes_one_kernel_that_copies_whole_pieces(function, dtype, dynamic):
    ((name, counters),) = compiled_on("emulate:sm_89", function, dtype, dynamic)
    assert name == "attention" and bool(counters.matching("mma.")) == (dtype != torch.float32)
    copied = sum(line.global_bytes for line in counters.matching("cp.async.cg"))
    assert copied >= 2 * 3 * 2 * 11 * 16 * dtype.itemsize and not counters.conflicted()


@pytest.mark.sweep
def test_a_softmax_whose_extra_term_is_a_score_has_no_sink():
    def shortened(q, k, v, mask, sinks):
        return (q @ repeated(k).mT / 4).softmax(-1)[..., :-1] @ repeated(v)[:, :, :-1]

    assert "attention" not in dict(compiled_on("emulate:sm_89", shortened, torch.float32))
