"""Attention in a graph is fused on a GPU too."""

import numpy as np
import pytest
import torch

from bitlathe.backends.gpu.findings import launches_at
from bitlathe.backends.gpu.program import device_of
from bitlathe.ir.expr import Size
from bitlathe.ir.types import bf16, f16, f32
from bitlathe.targets.host import find_target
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


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_torch_compile_fuses_a_capped_softmax_and_its_epilogue(dynamic):
    def capped(q, k, v):
        weights = (5 * torch.tanh(q @ k.mT / 5)).softmax(-1)
        return (weights @ v).transpose(1, 2).flatten(2) * 2

    q, k, v = (torch.tensor(x) for x in operands(batch=2, key_heads=3, group=1, tokens=5, positions=30, size=8))
    for x in (q, k, v):
        torch._dynamo.mark_static(x, 3)
    history = device_of(find_target("emulate:sm_89")).history
    history.clear()
    compiled = torch.compile(capped, backend="bitlathe", dynamic=dynamic, options={"target": "emulate:sm_89"})
    torch.testing.assert_close(compiled(q, k, v), capped(q, k, v))
    assert [name for name, _ in history] == ["attention"]
