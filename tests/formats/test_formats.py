"""Formats and their reference codecs, against each one's own package. GGUF's block types are in test_gguf.py."""

import itertools
import json
from contextlib import suppress

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.formats.codec import decode
from bitlathe.formats.declaration import to_json
from bitlathe.formats.elements import code_values
from bitlathe.formats.format import BUILT_IN, F32
from bitlathe.formats.names import parse_format, weight_format
from bitlathe.formats.rounding import levels_of, nearest_codes, nearest_values
from bitlathe.formats.stacked import stacked
from bitlathe.quantisers.encoder import encode
from tests.support.arrays import normal
from tests.support.sampling import for_all
from tests.support.strategies import SCALAR_NAMES, elements, formats

SMALL_TYPES = {
    "float8_e4m3fn": bl.Float(4, 3),
    "float8_e5m2": bl.Float(5, 2),
    "float8_e4m3fnuz": bl.Float(4, 3, specials="fnuz"),
    "float8_e5m2fnuz": bl.Float(5, 2, specials="fnuz"),
    "float8_e4m3": bl.Float(4, 3, specials="ieee"),
    "float8_e3m4": bl.Float(3, 4, specials="ieee"),
    "float6_e2m3fn": bl.Float(2, 3),
    "float6_e3m2fn": bl.Float(3, 2),
    "float4_e2m1fn": bl.Float(2, 1),
}
OTHER_NAMES = [
    "int8",
    "int4",
    "int3_g24",
    "uint4_g128",
    "ternary",
    "binary_g32",
    "fp8_e4m3_g128x128",
    "fp5_e2m2_tensor",
]
SCALED_NAMES = [*SCALAR_NAMES, *OTHER_NAMES]


def wide_range(rows, columns):
    """Blocks of many sizes, with values that are exactly halfway between two codes among them."""
    random = np.random.default_rng(0)
    values = np.where(
        random.random((rows, columns)) < 0.5, normal(rows, columns), np.rint(8 * normal(rows, columns)) / 8
    )
    return (values * 2.0 ** random.integers(-20, 20, (rows, 1))).astype(np.float32)


def assert_same_bits(ours, theirs):
    assert np.array_equal(np.isnan(ours), np.isnan(theirs))
    np.testing.assert_array_equal(ours[~np.isnan(ours)].view(np.uint32), theirs[~np.isnan(ours)].view(np.uint32))


@pytest.mark.parametrize(("name", "element"), [*SMALL_TYPES.items(), ("float8_e8m0fnu", bl.Float(8, 0))])
def test_every_code_of_a_small_float_is_ml_dtypes(name, element):
    codes = np.arange(1 << element.bits, dtype=np.uint8)
    assert_same_bits(code_values(element), codes.view(getattr(ml_dtypes, name)).astype(np.float32))


@pytest.mark.parametrize(("name", "element"), SMALL_TYPES.items())
def test_small_floats_round_as_ml_dtypes_does(name, element):
    levels = levels_of(element).values
    ties = levels[:-1] / 2 + levels[1:] / 2
    values = np.concatenate([levels, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), 4 * levels])
    theirs = values.clip(-element.largest, element.largest).astype(getattr(ml_dtypes, name))
    np.testing.assert_array_equal(nearest_codes(values, element), theirs.view(np.uint8))


@pytest.mark.parametrize("name", ["int2", "int4", "uint2", "uint4"])
def test_integers_have_the_range_of_ml_dtypes(name):
    info = ml_dtypes.iinfo(getattr(ml_dtypes, name))
    assert code_values(parse_format(name).element).tolist() == list(range(info.min, info.max + 1))


@for_all(elements)
def test_no_level_is_nearer_than_the_one_that_rounding_gives(element):
    levels = levels_of(element).values
    values = np.concatenate([levels, levels * normal(len(levels)), levels[:-1] * 0.3 + levels[1:] * 0.7])
    rounded = code_values(element)[nearest_codes(values, element)]
    np.testing.assert_array_equal(rounded, nearest_values(values, element))
    least = np.abs(values[:, None].astype(float) - levels).min(axis=1)
    assert (np.abs(values.astype(float) - rounded) <= least + 2e-7 * np.abs(values)).all()


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("mxfp8", "mxfp8_e4m3"),
        ("mxfp8_e5m2", "mxfp8_e5m2"),
        ("mxfp6", "mxfp6_e2m3"),
        ("mxfp6_e3m2", "mxfp6_e3m2"),
        ("mxfp4", "mxfp4_e2m1"),
        ("mxint8", "mxint8"),
    ],
)
def test_mx_formats_quantise_as_gfloat_does(name, theirs):
    import gfloat.formats

    values, info = wide_range(24, 32), getattr(gfloat.formats, f"format_info_{theirs}")
    values[0], values[1], values[2, 0] = 0, normal(32) * np.float32(1e-39), 3e38
    values[3], values[3, 0] = 1, np.nextafter(np.float32(-1024), 0)  # Its f32 logarithm is exactly 10.
    expected = [gfloat.quantize_block(info, row.astype(float), gfloat.compute_scale_amax) for row in values]
    np.testing.assert_array_equal(bl.quantize(values, name).dequantize(), np.array(expected, np.float32))


def test_nvfp4_quantises_as_torchao_does():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    values = torch.from_numpy(normal(64, 128) * np.exp(normal(64, 1, seed=1)))
    theirs = NVFP4Tensor.to_nvfp4(values, per_tensor_scale=per_tensor_amax_to_scale(values.abs().max()))
    assert torch.equal(bl.quantize(values, "nvfp4").dequantize(), theirs.dequantize(torch.float32))


def test_nf4_quantises_as_bitsandbytes_does():
    from bitsandbytes import functional

    values, format = torch.from_numpy(normal(32, 256)), bl.Format(parse_format("nf4").element, 64, F32)
    theirs = functional.dequantize_4bit(*functional.quantize_4bit(values, blocksize=64, quant_type="nf4"))
    assert_same_bits(code_values(format.element), functional.get_4bit_type("nf4", device="cpu").numpy())
    assert torch.equal(bl.quantize(values, format, method="nearest").dequantize(), theirs)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq2_0"])
def test_rounding_to_nearest_has_the_grid_of_ggufs(name):
    values, kind = normal(64, 256), gguf.GGMLQuantizationType[name.upper()]
    theirs = gguf.dequantize(gguf.quantize(values, kind), kind)
    ours = bl.quantize(values, name, method="nearest").dequantize()
    # They divide by the scale before it is rounded to f16, and we by the scale as stored, which is never worse.
    assert (ours == theirs).mean() > 0.98
    assert (np.abs(ours - values) <= np.abs(theirs - values) + 1e-7).all()


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name.upper() in gguf.GGMLQuantizationType.__members__])
def test_sizes_are_ggufs(name):
    block, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    extra = {"nvfp4": 4, "tq1_0": -3}.get(name, 0)  # A tensor's scale, and the digits that GGUF's blocks spare.
    assert weight_format(name).nbytes(3, 512) == 3 * 512 // block * nbytes + extra


@pytest.mark.parametrize(("name", "dtype"), [("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_float_formats_round_as_pytorch_does(name, dtype):
    values = torch.from_numpy(normal(33, 47))
    assert torch.equal(bl.quantize(values, name).dequantize(), values.to(dtype).float())


@pytest.mark.parametrize("name", [name for name in SCALED_NAMES if parse_format(name).element.bits < 7])
def test_a_search_has_less_error_than_the_range_gives(name):
    values = normal(64, 531)
    nearest, search = (bl.quantize(values, name, method=m).dequantize() - values for m in ("nearest", "search"))
    assert (search**2).sum() < (nearest**2).sum()
    is_specified = name.startswith(("mx", "nv"))
    np.testing.assert_array_equal(bl.quantize(values, name).dequantize() - values, nearest if is_specified else search)


@pytest.mark.parametrize("name", ["int4_g32", "int2", "uint4_g128", "q4_1", "ternary", "nf4", "iq4_nl", "fp5_e2m2_g64"])
def test_a_search_keeps_what_is_exact_already(name):
    values = bl.quantize(normal(40, 256), name, method="nearest").dequantize()
    again = bl.quantize(values, name, method="nearest").dequantize()
    is_exact = (again == values).all(axis=1)
    assert is_exact.mean() > 0.5
    np.testing.assert_array_equal(bl.quantize(values, name).dequantize()[is_exact], values[is_exact])


@for_all(formats(), st.integers(0, 20), st.integers(0, 150), st.sampled_from(["nearest", "search"]), examples=150)
def test_any_format_encodes_any_shape(format, rows, columns, method):
    values = normal(rows, columns) / 16
    values[::3, :64] = 0
    try:
        decoded = decode(encode(values, format, method))
    except bl.BitlatheError as error:  # Such as e4m3 scales for an element whose values are tiny.
        assert "Scale the values down" in str(error)
    else:
        assert decoded.shape == values.shape and np.isfinite(decoded).all()


@pytest.mark.parametrize("name", SCALED_NAMES)
def test_zero_tiny_and_ragged_blocks_stay_finite_and_near(name):
    values = np.zeros((4, 275), np.float32)
    assert not bl.quantize(values, name).dequantize().any()
    values[1], values[2] = 1e-30, 1e-42
    np.testing.assert_allclose(bl.quantize(values, name).dequantize(), values, atol=1e-7)  # f16's least scale is 6e-8.
    values[3] = 1000
    np.testing.assert_allclose(bl.quantize(values, name).dequantize()[3], 1000, rtol=0.26)


@pytest.mark.parametrize("method", ["nearest", "search"])
@pytest.mark.parametrize("format", [bl.Format(bl.Int(8), 32, bl.Format(bl.Float(4, 3))), "q6_k"], ids=str)
def test_a_coarse_scale_erases_no_block(format, method):
    values = normal(16, 256) * 0.02
    values[:, :16] *= 300
    errors = (bl.quantize(values, format, method=method).dequantize() - values)[:, 32:]
    assert np.linalg.norm(errors) < 0.1 * np.linalg.norm(values[:, 32:])


def test_a_search_keeps_scales_within_their_table():
    format = weight_format(bl.Format(bl.Table([-3, -1, 1, 3]), 16, bl.Format(bl.Table([1, 2, 3]), 8)))
    assert encode(normal(256, 256), format, "search").scale.codes.max() == 2


@pytest.mark.parametrize("name", ["int8", "int8_g16x8", "fp8_e4m3_g128x128", "int8_tensor", "nvfp4"])
def test_a_stack_of_ragged_experts_has_the_values_of_each_alone(name):
    rows, columns = 20, 21
    experts = normal(3, rows, columns) * np.float32([1, 100, 0.01])[:, None, None]  # A shared scale would show.
    format, interval = stacked(weight_format(name), (rows, columns))
    stack = np.pad(experts, [(0, 0), (0, interval - rows), (0, 0)]).reshape(-1, columns)
    together = bl.quantize(stack, format).dequantize().reshape(-1, interval, columns)[:, :rows]
    np.testing.assert_array_equal(together, [decode(encode(each, weight_format(name))) for each in experts])


def small_formats(depth):
    """All that can be declared from a few of each choice, so that many differ in one detail."""
    elements = [bl.Int(4), bl.Int(4, signed=False), bl.Float(4, 3), bl.Float(4, 3, specials="fnuz")]
    elements += [parse_format("nf4").element, bl.Table([-1, 0, 1, 2]), bl.Table([-1, 0, 1, 2.0001])]
    parts = [None, *map(parse_format, ["f16", "bf16", "f32", "e8m0"]), *(small_formats(depth - 1) if depth else ())]
    choices = [{"scale": part} for part in parts] + [{role: part} for role in ("zero", "minimum") for part in parts[:8]]
    for element, group, shared in itertools.product(elements, [None, 64, (64, 64), "tensor"][: 2 + 2 * depth], choices):
        with suppress(bl.BitlatheError):
            yield bl.Format(element, group, **shared)


def test_no_two_small_formats_print_alike():
    names = {}
    for format in small_formats(depth=1):
        with suppress(bl.BitlatheError):
            full = weight_format(format)
            assert names.setdefault(str(full), full) == full and str(format) == str(full)
    assert len(names) > 2000
    assert str(bl.Format(bl.Int(4), 32, parse_format("f32"))) == "int4_g32(scale=f32)"
    assert str(bl.Table([-1, -0.0, 2])) == str(bl.Table([-1, 0, 2])) != str(bl.Table([0, -1, 2]))


@for_all(st.lists(formats(), min_size=2, max_size=8))
def test_a_name_and_a_declaration_each_stand_for_one_format(some):
    some = [*some, *map(weight_format, BUILT_IN)]
    for spell in (str, repr, lambda format: json.dumps(to_json(format))):  # Cache keys use `repr`.
        assert len({*map(spell, some)}) == len({*some})
    for format in some:
        if "(" not in str(format) and "table" not in str(format):
            assert weight_format(str(format)) == format


def test_names_ignore_case_and_equal_their_declarations():
    assert parse_format("INT4_G32") == parse_format("Q4_0") == bl.Format(bl.Int(4), group=32)
    assert parse_format("BF16") == bl.Format(bl.Float(exponent=8, mantissa=7))
    assert parse_format("e2m2_g64") == bl.Format(bl.Float(exponent=2, mantissa=2), group=64)
    assert [str(weight_format(name)) for name in OTHER_NAMES] == OTHER_NAMES
    assert all(weight_format(str(weight_format(name))) == weight_format(name) for name in [*BUILT_IN, "nf4_row"])


@pytest.mark.parametrize(
    ("values", "format", "message"),
    [
        (normal(2, 8), "q4_k_m", "unknown format 'q4_k_m'"),
        (normal(2, 8), "fp8_e2m2", "unknown format 'fp8_e2m2'"),
        (normal(2, 8), None, "unknown format None"),
        (normal(2, 8), "int9_g32", "1 to 8 bits"),
        (normal(2, 8), "int4_g0", "positive number"),
        (normal(2, 8), "int4_g20", "multiple of 8"),
        (normal(2, 8), "e8m0", "only for scales"),
        (normal(8), "int8", "must be a matrix"),
        (np.full((2, 8), np.nan), "int4_g32", "NaN"),
        (np.full((2, 8), -np.inf), "f32", "infinite"),
        (np.full((2, 8), 1e5), "f16", "f16 ends at 65504"),
        (np.full((2, 8), 1e7), "int4_g32", "needs scales"),
        (np.full((2, 8), 1e7), "q4_1", "needs minimums"),
        (np.full((2, 8), 1e300), "f32", "f32 ends at"),
        (np.full((2, 8), 1e300), "mxfp4", "f32 ends at"),
        (np.full((2, 8), -3.4e38), "mxint8", "beyond f32's range"),
        (np.ones((2, 8), complex), "f32", "not real numbers"),
        ([[1, 2], [3]], "f32", "cannot be read as an array"),
    ],
)
def test_quantize_refuses(values, format, message):
    with pytest.raises(bl.BitlatheError, match=message):
        bl.quantize(values, format)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: bl.Int(9),
        lambda: bl.Int(4, signed="no"),
        lambda: bl.Float(5.0, 10.0),
        lambda: bl.Float(2, 30),
        lambda: bl.Float(0, 3),
        lambda: bl.Float(4, 3, specials="uz"),
        lambda: bl.Float(5, 10, specials="fn"),
        lambda: bl.Table([1]),
        lambda: bl.Table([1, 1]),
        lambda: bl.Table([0, np.nan]),
        lambda: bl.Table(range(257)),
        lambda: bl.Table("ab"),
        lambda: bl.Table([[0, 1], [2]]),
        lambda: bl.Format("int4"),
        lambda: bl.Format(bl.Float(5, 10), group=32),
        lambda: bl.Format(bl.Int(4), "row"),
        lambda: bl.Format(bl.Int(4), (1, 2, 3)),
        lambda: bl.Format(bl.Int(4), 32, scale="f16"),
        lambda: bl.Format(bl.Float(2, 1), 32, zero=F32),
        lambda: bl.Format(bl.Int(4), 32, zero=F32, minimum=F32),
        lambda: bl.Format(bl.Int(4), 32, bl.Format(bl.Int(6), 8, bl.Format(bl.Int(8), 8))),
        lambda: bl.Format(bl.Int(4), 32, zero=bl.Format(bl.Int(4, signed=False))),
        lambda: bl.Format(bl.Int(4), 32, minimum=bl.Format(bl.Int(4, signed=False), 8, bl.Format(bl.Float(8, 0)))),
        lambda: bl.quantize(normal(2, 8), "int4", method="best"),
    ],
)
def test_impossible_declarations_are_refused(declare):
    with pytest.raises(bl.BitlatheError):
        declare()
