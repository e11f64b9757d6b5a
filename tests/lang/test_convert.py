"""`Tile.convert` to a format, against the format's own codec and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import bitlathe as bl
from bitlathe import lang
from bitlathe.formats.codec import decode
from bitlathe.formats.names import weight_format
from bitlathe.quantisers.encoder import encode
from tests.support.gpus import NEWEST
from tests.support.strategies import SCALAR_NAMES

TABLE = bl.Table([0.3, -2, 1, -0.4, 0, 2.5])


@lang.kernel
def convert(x, out, format):
    out[...] = x.convert(format)


def converted(x, format, where=None):
    out = np.empty(x.shape, np.float32)
    convert.interpret(x, out, format) if where == "interpreter" else convert(x, out, format, target=where)
    return out


def blocks(*shape):
    """Rows of very different sizes, so that some scales are subnormal, and a row of zeros."""
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    rows = x.reshape(-1, shape[-1])
    rows *= np.geomspace(1e-7, 100, len(rows), dtype=np.float32)[:, None]
    rows[1] = 0
    return x


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("fp8_e4m3", ml_dtypes.float8_e4m3fn),
        ("fp8_e5m2", ml_dtypes.float8_e5m2),
        ("fp8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz),
        ("fp6_e3m2", ml_dtypes.float6_e3m2fn),
        ("fp4_e2m1", ml_dtypes.float4_e2m1fn),
    ],
)
def test_a_small_float_rounds_as_ml_dtypes_does_and_saturates(name, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x, largest = x[np.isfinite(x)].astype(np.float32), float(ml_dtypes.finfo(dtype).max)
    np.testing.assert_array_equal(converted(x, name), x.clip(-largest, largest).astype(dtype).astype(np.float32))


def test_a_table_rounds_each_element_to_its_nearest_entry():
    x, entries = np.linspace(-3, 3, 101, dtype=np.float32) + 1e-3, np.float32(TABLE.values)
    np.testing.assert_array_equal(converted(x, bl.Format(TABLE)), entries[abs(x[:, None] - entries).argmin(axis=1)])


OWN = [bl.Format(TABLE, 16), "uint4_g32", "fp8_e4m3_row", "int8_g8x16", "fp8_e4m3_tensor", "int3_g8"]
QUICK = [
    ("int4_g32", None),
    ("int4_g32", NEWEST),
    ("mxfp4", None),
    ("nf4", "interpreter"),
    ("nvfp4", None),
    (OWN[0], None),
    ("uint4_g32", None),
]


@pytest.mark.parametrize(
    ("format", "where"),
    [*QUICK, *(pytest.param(each, None, marks=pytest.mark.sweep) for each in [*SCALAR_NAMES, *OWN])],
    ids=str,
)
def test_a_scaled_format_gives_what_its_codec_does(format, where):
    x = blocks(2, 5, 83)
    expected = decode(encode(x.reshape(10, 83), weight_format(format), "nearest")).reshape(x.shape)
    np.testing.assert_allclose(converted(x, format, where), expected, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("format", ["fp8_e4m3", "int4_g8", "uint4_g8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_no_rounding_hides_nan_or_infinity(format, special):
    x = np.ones(32, np.float32)
    x[3] = special
    assert not np.isfinite(converted(x, format)[3])


def test_a_wide_format_is_its_type():
    x = blocks(3, 7)
    np.testing.assert_array_equal(
        converted(x, bl.Format(bl.Float(8, 7))), x.astype(ml_dtypes.bfloat16).astype(np.float32)
    )


@pytest.mark.parametrize(("format", "reason"), [("fp9", "unknown format"), ("e8m0", "only for scales"), (3, "no type")])
def test_what_is_no_format_is_refused(format, reason):
    with pytest.raises(bl.BitlatheError, match=reason):
        converted(blocks(2, 8), format)


def test_a_compute_rounds_an_element_but_has_no_block_to_scale():
    rounding = lang.function(lambda x, format: lang.compute(x.shape, lambda i: x[i].convert(format)))
    np.testing.assert_array_equal(rounding(np.float32([0.3, 2.4, -9]), "fp4_e2m1"), [0.5, 2, -6])
    with pytest.raises(bl.BitlatheError, match="has scales"):
        rounding(np.float32([1, 2]), "mxfp4")
