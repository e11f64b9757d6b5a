"""Random formats, and random matrices in them."""

import numpy as np
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.formats.built_in import ELEMENTS
from bitlathe.formats.codec import Encoded, code_type
from bitlathe.formats.elements import code_values
from bitlathe.formats.format import BF16, BUILT_IN, F16, F32

OWN_3_BITS = bl.Format(bl.Table([-1, -0.55, -0.27, 0, 0.2, 0.42, 0.68, 1]), group=32)
integers = st.builds(bl.Int, st.integers(1, 8), signed=st.booleans())


@st.composite
def small_floats(draw):
    bits = draw(st.integers(3, 8))
    exponent = draw(st.integers(1, bits - 1))
    specials = draw(st.sampled_from(["none", "fn", "fnuz", *["ieee"] * (exponent > 1)]))
    return bl.Float(exponent, bits - 1 - exponent, specials=specials)


@st.composite
def tables(draw):
    count, random = (
        draw(st.sampled_from([2, 3, 5, 8, 13, 16, 27, 64, 200])),
        np.random.default_rng(draw(st.integers(0, 99))),
    )
    kinds = {
        "real": lambda: random.standard_normal(count),
        "integers": lambda: random.choice(np.arange(-max(count, 20), max(count, 20)), count, replace=False) / 4,
        "even": lambda: np.arange(count) - draw(st.integers(-3, count)),
    }
    return bl.Table(kinds[draw(st.sampled_from([*kinds]))]())


elements = st.one_of(integers, small_floats(), tables())
_wide = st.sampled_from([F16, BF16, F32])
_nested = st.builds(
    bl.Format,
    st.one_of(st.builds(bl.Int, st.integers(3, 8), signed=st.booleans()), st.just(bl.Float(4, 3))),
    st.sampled_from([None, 2, 3, 8, (4, 2), "tensor"]),
    _wide,
)


@st.composite
def formats(draw):
    element = draw(elements)
    group = draw(st.sampled_from([32, 8, 16, 24, 64, 128, None, "tensor", (4, 32), (16, 16), (128, 128)]))
    scale = draw(st.one_of(_wide, _nested, st.sampled_from([bl.Format(bl.Float(8, 0)), bl.Format(bl.Float(4, 3))])))
    offset = draw(st.sampled_from(["", "minimum", *["zero"] * isinstance(element, bl.Int)]))
    shared = {"minimum": st.one_of(_wide, _nested), "zero": st.sampled_from([bl.Format(element), F16])}
    return bl.Format(element, group, scale, **{offset: draw(shared[offset])} if offset else {}).completed(F16)


def scrambled(code):
    """Nearly normal integers within 7 bits."""
    mixed = code * 0x9E3779B1
    return sum(mixed >> shift & 31 for shift in (6, 13, 20, 27)) - 62


def _levels(count, peak, seed=0):
    return np.rint(np.random.default_rng(seed).standard_normal(count) * peak / 3).clip(-peak, peak)


# One or more for each way in which an element is packed or decoded.
CODED = {
    "trits": bl.Radix([-1, 0, 1]),
    "base 5": bl.Radix([-2, -0.7, 0, 0.7, 2]),
    "base 6": bl.Radix([-5, -3, -1, 1, 3, 5]),
    "two tables": bl.Tables([_levels(16, 60), _levels(16, 60, 1)]),
    "three real tables": bl.Tables(np.random.default_rng(0).standard_normal((3, 7))),
    "trellis of 1": bl.Trellis(_levels(16, 31), 1),
    "trellis of 3": bl.Trellis(_levels(32, 31), 3),
    "trellis of whole bytes": bl.Trellis(_levels(16, 127), 2),
    "mirrored trellis": ELEMENTS["trellis4w5"],
    "long trellis": bl.Trellis(_levels(256, 63), 5),
    "real trellis": bl.Trellis(np.random.default_rng(0).standard_normal(64), 4),
    "computed trellis": bl.Trellis(bl.Function(scrambled, 10), 3),
    "short function": bl.Function(lambda code: code * code - 20, 3),
    "wide function": bl.Function(lambda code: code * 37 % 1001 - 500, 9),
    "even function": bl.Function(lambda code: 4 * scrambled(code), 8),
    "function of 4": bl.Function(lambda code: [scrambled(code + 977 * at) for at in range(4)], 11),
    "signed pairs": bl.Codebook(np.abs(_levels(40, 127)).reshape(-1, 2), signs="each"),
    "even pairs": bl.Codebook(np.abs(_levels(16, 31)).reshape(-1, 2), signs="even"),
    "real fours": bl.Codebook(np.random.default_rng(0).standard_normal((200, 4)), signs="each"),
    "even fours": ELEMENTS["grid3_xxs"],
    "eights": bl.Codebook(_levels(2400, 15).reshape(-1, 8)),
    "even eights": ELEMENTS["grid2_xxs"],
}
SCALAR_NAMES = [name for name, format in BUILT_IN.items() if format.element.is_scalar]


@st.composite
def coded_formats(draw):
    group = draw(st.sampled_from([None, None, 32, 8, 24, 64, "tensor", (4, 32)]))
    scale, minimum = draw(st.one_of(_wide, _nested)), draw(st.sampled_from([None, None, F16]))
    rotation = draw(st.sampled_from([None, None, 2, 32, 128]))
    element = CODED[draw(st.sampled_from([*CODED]))]
    return bl.Format(element, group, scale, minimum=minimum, rotation=rotation).completed(F16)


def random_codes(format, shape, random):
    """Every finite code, and not just those that a quantiser would pick. Scales stay far from f32's ends."""
    element = format.element
    if element.is_wide:
        return Encoded(format, random.standard_normal(shape).astype(element.numpy))
    parts = {role: random_codes(part, format.part_shape(shape), random) for role, part in format.parts.items()}
    if not element.is_scalar or isinstance(element, bl.Radix):
        count = element.radix if element.is_scalar else 1 << element.bits
        codes = random.integers(count, size=(shape[0], element.code_count(shape[1])), dtype=code_type(element))
        return Encoded(format, codes, **parts, columns=shape[1])
    values = code_values(element)
    is_usable = np.isfinite(values) if element != bl.Float(8, 0) else (values > 1e-3) & (values < 1e3)
    return Encoded(format, random.choice(np.flatnonzero(is_usable), shape).astype(np.uint8), **parts)
