import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TARGETS, normal

import bitlathe as bl
from bitlathe.decode.packing import derive_packing, pack, unpack
from bitlathe.formats.codec import decode, encode
from bitlathe.formats.names import parse_format, weight_format
from bitlathe.ir.layout import Axis
from bitlathe.targets.host import find_target

NAMES = ["f32", "f16", "bf16", "int8", "int4", "int8_g32", "int4_g32", "int4_g8", "int4_g24", "int4_g128", "int8_g1024"]


@pytest.mark.parametrize(("name", "kind"), [("int4_g32", "Q4_0"), ("int8_g32", "Q8_0")])
def test_integer_formats_have_the_grid_of_ggufs(name, kind):
    values, kind = normal(64, 256), gguf.GGMLQuantizationType[kind]
    theirs = gguf.dequantize(gguf.quantize(values, kind), kind)
    ours = bl.quantize(values, name)
    # They divide by the scale before it is rounded to f16, and we by the scale as stored, which is never worse.
    assert (ours.dequantize() == theirs).mean() > 0.98
    assert (np.abs(ours.dequantize() - values) <= np.abs(theirs - values) + 1e-7).all()
    assert ours.nbytes == gguf.quantize(values, kind).nbytes


@pytest.mark.parametrize(("name", "dtype"), [("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_float_formats_round_as_pytorch_does(name, dtype):
    values = torch.from_numpy(normal(33, 47))
    assert torch.equal(bl.quantize(values, name).dequantize(), values.to(dtype).float())


@given(st.sampled_from(NAMES), st.sampled_from(TARGETS), st.integers(0, 70), st.integers(0, 150))
def test_packing_loses_nothing(name, target, rows, columns):
    format = weight_format(name)
    encoded = encode(normal(rows, columns), format)
    packing = derive_packing((rows, columns), format, find_target(target))
    planes = tuple(np.zeros(plane.shape, plane.dtype.numpy) for plane in packing.planes)
    for plane, part in zip(planes, pack(encoded, packing), strict=True):
        plane[: len(part)] = part
    np.testing.assert_array_equal(decode(unpack(planes, packing)), decode(encoded))


def test_the_packed_layout_ends_in_the_instructions_operand(target):
    packing = derive_packing((64, 64), weight_format("int4_g32"), find_target(target))
    operand = packing.instruction.weights.layout
    assert packing.tile.layout.digits[-len(operand.digits) :] == operand.digits
    assert packing.tile.layout.extent(Axis.FIELD) * 4 == packing.instruction.weights.element.bits


def test_names_ignore_case_and_equal_their_declarations():
    assert parse_format("INT4_G32") == bl.Format(bl.Int(4), group=32)
    assert parse_format("BF16") == bl.Format(bl.Float(exponent=8, mantissa=7))
    assert [str(parse_format(name)) for name in NAMES] == NAMES


@pytest.mark.parametrize("name", ["int4_g32", "int8"])
def test_zero_and_tiny_groups_stay_finite(name):
    values = np.zeros((3, 64), np.float32)
    values[1], values[2] = 1e-30, 1e-6
    np.testing.assert_allclose(
        bl.quantize(values, name).dequantize(), values, atol=9e-8
    )  # Half of a step of three f16 subnormals.


@pytest.mark.parametrize(
    ("values", "format", "message"),
    [
        (normal(2, 8), "int5_g32", "unknown format 'int5_g32'"),
        (normal(2, 8), None, "unknown format None"),
        (normal(2, 8), "int4_g0", "multiple of 8"),
        (normal(2, 8), "int4_g20", "multiple of 8"),
        (normal(8), "int8", "must be a matrix"),
        (np.full((2, 8), np.nan), "int4_g32", "NaN"),
        (np.full((2, 8), -np.inf), "f32", "infinite"),
        (np.full((2, 8), 1e5), "f16", "f16 ends at 65504"),
        (np.full((2, 8), 1e7), "int4_g32", "needs scales"),
        (np.full((2, 8), 1e300), "f32", "f32 ends at"),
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
        lambda: bl.Float(5.0, 10.0),
        lambda: bl.Float(2, 30),
        lambda: bl.Format("int4"),
        lambda: bl.Format(bl.Float(5, 10), group=32),
        lambda: bl.Format(bl.Int(4), 32, scale=bl.Format(bl.Int(8))),
    ],
)
def test_impossible_declarations_are_refused(declare):
    with pytest.raises(bl.BitlatheError):
        declare()
