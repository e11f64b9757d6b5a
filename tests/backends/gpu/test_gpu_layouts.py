"""A GPU's code follows its records: the instructions' layouts, the levels' granules and the width of a warp."""

import re
from dataclasses import replace

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.backends.gpu.program import device_of
from bitlathe.formats.codec import decode
from bitlathe.formats.format import F16
from bitlathe.formats.names import activation_format
from bitlathe.ir.expr import pick
from bitlathe.ir.layout import Axis, spatial
from bitlathe.ir.printer import show
from bitlathe.quantisers.encoder import encode
from bitlathe.runtime.loader import ptx_of
from bitlathe.targets.host import find_target
from bitlathe.targets.nvidia import multiply_add
from tests.support.arrays import normal
from tests.support.gpus import linear_launches
from tests.support.paged_attention import attend
from tests.support.sampling import sweep_over

ADA, HOPPER = find_target("emulate:sm_89"), find_target("emulate:sm_90a")
M, N, K = 11, 70, 300


def kernel_on(gpu, weights, activations):
    return linear_launches(M, N, K, weights, activations, gpu)[-1].kernel


def code_on(gpu, weights, activations):
    return ptx_of(kernel_on(gpu, weights, activations), gpu).code


def error_on(gpu, weights, activations):
    """The largest error of a product, as a share of its largest result."""
    x, w = normal(M, K, seed=1), bl.quantize(normal(N, K), weights, method="nearest")
    expected = decode(encode(x, activation_format(activations), "nearest")) @ w.dequantize().T
    return np.abs(bl.linear(x, w, activations=activations, target=gpu) - expected).max() / np.abs(expected).max()


def assert_differs_and_is_right(gpu, usual, weights, activations):
    assert code_on(gpu, weights, activations) != code_on(usual, weights, activations)
    assert error_on(gpu, weights, activations) < (1e-3 if activations == "f16" else 1e-5)
    assert device_of(gpu).history[-1][0] == "contraction"


def with_level(gpu, index, **changes):
    return replace(gpu, levels=[replace(x, **changes) if at == index else x for at, x in enumerate(gpu.levels)])


@pytest.mark.parametrize(
    ("usual", "level", "changes", "weights", "activations"),
    [
        (ADA, 0, {"granule": 32}, "int4_g32", "f16"),
        (ADA, 0, {"granule": 8}, "int3_g32", "int8_g32"),
        (ADA, 0, {"bandwidth": 64}, "f16", "f16"),
        (ADA, 1, {"granule": 256}, "nf4", "f32"),
        (HOPPER, 0, {"granule": 32}, "f16", "f16"),
        (HOPPER, 0, {"granule": 8}, "int4_g32", "f16"),
    ],
    ids=["swizzle", "packing", "bank row", "transaction", "packing for wgmma", "swizzle for wgmma"],
)
def test_a_levels_granule_changes_the_code_and_not_the_result(usual, level, changes, weights, activations):
    assert_differs_and_is_right(with_level(usual, level, **changes), usual, weights, activations)


def test_a_swizzle_for_other_banks_conflicts_in_the_real_ones():
    def conflicts(gpu):
        error_on(gpu, "int4_g32", "f16")
        return sum(line.bank_conflicts for line in device_of(gpu).history[-1][1].matching("ldmatrix"))

    assert conflicts(ADA) == 0 < conflicts(with_level(ADA, 0, granule=32))


def test_the_swizzle_for_wgmma_follows_the_granule():
    for granule, mode in [(16, 1), (8, 2), (4, 3)]:  # A descriptor's top two bits, for rows of 128, 64 and 32 bytes.
        assert f"| {mode << 62 | 4 * granule << 32}" in show(
            kernel_on(with_level(HOPPER, 0, granule=granule), "f16", "f16")
        )


@pytest.mark.parametrize(
    ("threads", "rows", "weights"),
    [
        (spatial(4, 8, axis=Axis.THREAD), 4, "nf4"),
        (spatial(1, 4, axis=Axis.THREAD).spatial(8, 1, axis=Axis.THREAD), 4, "f16"),
        (spatial(8, 4, axis=Axis.THREAD), 2, "q4_k"),
    ],
    ids=["more threads to a row", "threads down the columns", "fewer rows to a thread"],
)
def test_the_multiply_adds_layout_changes_the_code_and_not_the_result(threads, rows, weights):
    gpu = replace(ADA, instructions=(multiply_add(128, threads, rows),))
    assert_differs_and_is_right(gpu, ADA, weights, "f32")


@sweep_over(("usual", "activations"), [(ADA, "f16"), (ADA, "int8_g32"), (HOPPER, "f16")])
def test_a_strip_may_be_one_operand_high(usual, activations):
    gpu = replace(usual, instructions=(multiply_add(128, rows=2), *usual.instructions[1:]))
    assert_differs_and_is_right(gpu, usual, "int4_g32", activations)


@pytest.mark.parametrize("operand", ["weights", "sums"])
def test_fragments_follow_a_tensor_cores_layout(operand):
    """Two of a thread's four registers trade places: in the record alone, and then in the instruction too."""
    fma, usual, *others = ADA.instructions
    own, order = getattr(usual, operand), (0, 2, 1, 3)
    first, *middle, last = own.layout.digits
    if operand == "weights":
        digits, multiply = (middle[0], first, *middle[1:], last), lambda c, a, b: usual.multiply(c, pick(a, order), b)
    else:
        digits = (replace(first, axis=last.axis), *middle, replace(last, axis=first.axis))
        multiply = lambda c, a, b: pick(usual.multiply(pick(c, order), a, b), order)  # noqa: E731
    changed = replace(usual, **{operand: replace(own, layout=replace(own.layout, digits=digits))})

    mistaken = replace(ADA, instructions=(fma, changed, *others))
    assert code_on(mistaken, "int4_g32", "f16") != code_on(ADA, "int4_g32", "f16")
    assert error_on(mistaken, "int4_g32", "f16") > 0.1
    true = replace(ADA, instructions=(fma, replace(changed, multiply=multiply), *others))
    assert error_on(true, "int4_g32", "f16") < 1e-3

    arguments, options = ([(20, 9)], 2, 1, 16, 32, F16), {"may_round": True, "atol": 4e-3}
    attend(true, *arguments, **options)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        attend(mistaken, *arguments, **options)


def with_warp(width):
    return replace(ADA, instructions=(multiply_add(128, spatial(width // 4, 4, axis=Axis.THREAD)),))


def test_a_wider_warp_takes_a_taller_strip():
    gpu = with_warp(64)
    launch = linear_launches(M, N, K, "int4_g32", "f32", gpu)[-1]
    assert gpu.warp == 64 and launch.tiles["warp"]["n"] == 64
    warp = re.compile(r"thread\S* // 64")
    assert warp.search(show(launch.kernel)) and not warp.search(show(kernel_on(ADA, "int4_g32", "f32")))


def test_a_narrower_warp_multiplies_and_reduces():
    """Each half of NVIDIA's warp can stand for one of 16 threads."""
    gpu = with_warp(16)
    assert_differs_and_is_right(gpu, ADA, "int4_g32", "f32")
    for shape in [(2, 5000), (600, 64)]:
        x = normal(*shape)
        np.testing.assert_allclose(bl.einsum("ij->i", x, target=gpu), x.sum(1), atol=1e-3)


@pytest.mark.parametrize(("target", "last"), [("sm_89", "map to registers"), ("sm_90a", "swizzled shared memory")])
def test_explain_prints_the_moves_of_each_operand(target, last):
    sizes, formats = {"i": 20, "j": 512, "k": 512}, {"A": "f16", "B": "q4_k"}
    report = bl.explain("C[i,j] += A[i,k] * B[j,k]", sizes=sizes, formats=formats, target=target)
    x, w = (report.to_dict()["kernels"][-1]["choices"][f"moves, {name}"] for name in "xw")
    assert x.startswith("20x512 of f16, pad to") and "map to swizzled shared memory" in x and x.endswith(last)
    assert w.startswith("512x512 of q4_k, map to memory") and w in str(report)
    assert w.endswith("map to shared memory, slice 32x32, map to registers, convert to f16, map to registers")
