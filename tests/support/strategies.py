"""Random formats, and random matrices in them."""

import numpy as np
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.formats.codec import Encoded
from bitlathe.formats.elements import code_values
from bitlathe.formats.format import BF16, F16, F32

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


def random_codes(format, shape, random):
    """Every finite code, and not just those that a quantiser would pick. Scales stay far from f32's ends."""
    if format.element.bits > 8:
        return Encoded(format, random.standard_normal(shape).astype(format.element.numpy))
    values = code_values(format.element)
    is_usable = np.isfinite(values) if format.element != bl.Float(8, 0) else (values > 1e-3) & (values < 1e3)
    parts = {role: random_codes(part, format.part_shape(shape), random) for role, part in format.parts.items()}
    return Encoded(format, random.choice(np.flatnonzero(is_usable), shape).astype(np.uint8), **parts)
