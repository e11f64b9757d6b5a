"""Packed layouts and compiled decoders, against the reference decoder."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.backends.registry import backend_for
from bitlathe.decode.packing import unpack
from bitlathe.formats.codec import decode
from bitlathe.formats.format import BUILT_IN, F32
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.graph.fusion.grouping import form_groups
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.layout import Axis
from bitlathe.ir.types import f32, i64
from bitlathe.quantisers.encoder import encode
from bitlathe.targets.host import find_target, host
from tests.support.arrays import guarded, normal
from tests.support.cpus import TARGETS
from tests.support.lowering import packing_of
from tests.support.packed_products import check_product, compiled, multiplier, packed
from tests.support.sampling import for_all, sweep_over
from tests.support.strategies import formats, random_codes, small_floats

MX = [name for name in BUILT_IN if name.startswith("mx")]
ACTIVATIONS = ["f16", "bf16", "int8", "int8_g32", "int8_g24", "fp8_e4m3", "fp8_e5m2_g128", "fp8_e4m3fnuz_g32", *MX]
activations = st.one_of(st.sampled_from([*ACTIVATIONS, "nvfp4"]), st.builds(bl.Format, small_floats(), st.just(16)))


@for_all(formats(), st.sampled_from(TARGETS), st.integers(0, 70), st.integers(0, 150), examples=200)
def test_packing_loses_nothing(format, target, rows, columns):
    encoded = random_codes(format, (rows, columns), np.random.default_rng(0))
    packing = packing_of((rows, columns), format, find_target(target))
    np.testing.assert_array_equal(decode(unpack(packed(encoded, packing), packing)), decode(encoded))


def test_the_packed_layout_ends_in_the_instructions_operand(target):
    packing = packing_of((64, 64), weight_format("int4_g32"), find_target(target))
    operand, layout = packing.recipe.instruction.weights, packing.tile.layout
    assert layout.digits[-len(operand.layout.digits) :] == operand.layout.digits
    assert layout.extent(Axis.BYTE) * layout.extent(Axis.FIELD) * 4 == operand.element.bits


@pytest.mark.parametrize(
    "name", [*BUILT_IN, *(f"uint{bits}_g32" for bits in range(1, 9)), "fp8_e4m3_g128x128", "ternary"]
)
@pytest.mark.parametrize("columns", [256, 4096])
def test_a_packed_weight_takes_its_nominal_bits(name, columns, target):
    packing = packing_of((256, columns), weight_format(name), find_target(target))
    held = sum(math.prod(plane.shape) * plane.dtype.nbytes for plane in packing.planes)
    if name == "tq1_0":  # As in GGUF, a block of 256 has four digits to spare.
        assert held == 256 * columns // 256 * 54
    else:
        spare_bits = sum(  # A group's scale, minimum or zero point of 5 to 7 bits takes a byte.
            (8 - part.element.bits) * 256 * columns // packing.format.group
            for part in packing.format.parts.values()
            if 4 < part.element.bits < 8
        )
        assert held <= 1.002 * packing.format.nbytes(256, columns) + spare_bits // 8


@for_all(
    formats(),
    activations,
    st.sampled_from(TARGETS),
    st.integers(1, 70),
    st.sampled_from([7, 32, 100, 256, 531]),
    examples=20,
)
def test_any_format_multiplies_as_the_reference_decodes(format, activations, target, n, k):
    encoded = random_codes(format, (n, k), np.random.default_rng(n))
    check_product(encoded, activation_format(activations), find_target(target))


@for_all(formats(), st.sampled_from(TARGETS), st.integers(1, 40), st.sampled_from([7, 64, 131]), examples=12)
def test_any_format_gives_its_exact_values_to_a_product_and_to_a_gather(format, name, n, k):
    encoded, target = random_codes(format, (n, k), np.random.default_rng(n)), find_target(name)
    np.testing.assert_array_equal(multiplier(encoded, F32, target, k)(np.eye(k, dtype=np.float32)).T, decode(encoded))
    g, w, rows = Graph(), nn.weight("w", (n, k), format), array("rows", i64, n)
    taken, result = g.output(nn.take_rows(g, w, rows)), np.empty((n, k), np.float32)
    compiled(g, {w: encoded}, target)({rows: np.arange(n)[::-1].copy(), taken: result}, 1)
    np.testing.assert_array_equal(result[::-1], decode(encoded))


@sweep_over("name", sorted({str(weight_format(n)) for n in (*BUILT_IN, "uint4_g128", "fp8_e5m2fnuz")}))
def test_built_in_formats_with_int8_activations(name):
    encoded = random_codes(weight_format(name), (40, 4096), np.random.default_rng(0))
    check_product(encoded, activation_format("int8_g32"), host())


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6_e3m2", "mxfp8_e5m2", "mxint8"])
def test_huge_and_tiny_blocks_give_finite_right_products(name):
    values, x = normal(5, 75) * np.float32([[0], [1e-36], [1e-20], [1e20], [1e36]]), normal(3, 75, seed=1) / 16
    w, rounded = bl.quantize(values, name), bl.quantize(x, bl.Format(bl.Int(8), 32, F32)).dequantize().astype(float)
    error = np.abs(bl.linear(x, w, activations="int8_g32") - rounded @ w.dequantize().T)
    assert (error <= 1e-4 * (np.abs(rounded) @ np.abs(w.dequantize().T))).all()


@pytest.mark.parametrize("name", ["fp8_e4m3", "mxfp8", "mxfp4", "nvfp4"])
def test_narrow_activations_pass_on_what_is_not_finite(name):
    x, w = normal(3, 75), bl.quantize(normal(9, 75), "int4_g32")
    x[0, 3], x[1, 70] = np.nan, -np.inf
    assert np.isfinite(bl.linear(x, w, activations=name)).sum(axis=1).tolist() == [0, 0, 9]


@pytest.mark.parametrize("target", [None, "emulate:sm_120a"])
def test_nvfp4_activations_round_each_row_as_a_tensor_of_its_own(target):
    """Groups far below their row's peak have subnormal scales. The layer before must not round part of a row."""
    x, same = normal(5, 160) * np.logspace(0, -6, 10).repeat(16), bl.quantize(np.eye(160), "nvfp4")
    x = (x * np.logspace(-9, 9, 5)[:, None]).astype(np.float32)
    expected = np.concatenate([bl.quantize(row[None], "nvfp4").dequantize() for row in x])
    np.testing.assert_allclose(bl.linear(x, same, activations="nvfp4", target=target), expected, rtol=2e-6)

    g, source = Graph(), array("x", f32, 5, 160)
    up, down = (nn.weight(name, same.shape, same.format) for name in ("up", "down"))
    g.output(
        nn.linear(g, nn.convert(g, nn.linear(g, nn.convert(g, source, F32), up), activation_format("nvfp4")), down)
    )
    assert [type(group).__name__ for group in form_groups(g, backend_for(host())).groups].count("Encode") == 2


def test_explain_says_when_a_table_is_rounded():
    def decoder(activations):
        sizes, formats = {"m": 4, "n": 64, "k": 64}, {"X": activations, "W": "nf4"}
        return str(bl.explain("Y[m,n] += X[m,k] * W[n,k]", sizes=sizes, formats=formats, target="znver3"))

    assert "rounded to int8" in decoder("int8_g32") and "rounded" not in decoder("f32")


@for_all(
    st.sampled_from(["f32", *(name for name in ACTIVATIONS if name not in ("int8", "fp8_e4m3"))]),
    st.sampled_from(["int4_g32", "q4_k", "int3_g128", "mxfp8", "f16"]),
    st.sampled_from(TARGETS),
    st.sampled_from([8, 75, 96, 1000]),
    examples=4,
    including=[("int8_g32", "q4_k", host().name, 1000), ("mxfp8", "f16", host().name, 75)],
)
def test_an_epilogue_writes_activations_as_their_own_kernel_would(between, name, target, width):
    target, format = find_target(target), activation_format(between)
    first, second = encode(normal(width, 64), weight_format("int4_g32")), encode(normal(24, width), weight_format(name))
    g, x = Graph(), array("x", f32, Size("rows"), 64)
    up, down = nn.weight("up", first.shape, first.format), nn.weight("down", second.shape, second.format)
    hidden = nn.linear(g, nn.convert(g, x, F32), up)
    y = g.output(nn.linear(g, nn.convert(g, hidden, format), down))
    assert [type(group).__name__ for group in form_groups(g, backend_for(target)).groups] == [
        "Encode",
        "Contraction",
        "Contraction",
    ]

    program, apart = (
        compiled(g, {up: first, down: second}, target),
        (multiplier(first, F32, target), multiplier(second, format, target)),
    )
    for rows in (1, 7, 150):
        result = guarded(np.empty((rows, 24), np.float32))
        program({x: normal(rows, 64), y: result}, 2)
        np.testing.assert_array_equal(result, apart[1](apart[0](normal(rows, 64))))
