"""Random formats, named and invented, and weights in them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

import bitlathe as bl
from bitlathe.decode.grid import grid_of
from bitlathe.errors import FormatError
from bitlathe.formats import rotation
from bitlathe.formats.codec import decode, spread, stored_values
from bitlathe.formats.elements import E8M0, code_values
from bitlathe.formats.format import BF16, BUILT_IN, F16, F32, TF32
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.quantisers.encoder import encode
from tests.fuzzing.oracle import ULP, Bounded

_NAMES = (*BUILT_IN, "f32", "f16", "bf16", "bf16", "int8", "int4_g32", "int4_g128", "uint4_g64", "fp8_e4m3", "ternary")
_GROUPS = (32, 32, 8, 16, 24, 64, 128, None, "tensor", (4, 32), (16, 16), (3, 8))
_ACTIVATIONS = (
    *("f32", "f32", "f32", "int8_g32", "int8_g32", "int8_g32", "int8", "int8", "bf16", "bf16", "f16", "tf32"),
    *("int8_g8", "int8_g24", "int8_g64", "int8_g256", "fp8_e4m3", "fp8_e5m2_g16", "mxfp8", "mxfp6", "mxfp4", "mxint8"),
    *("int7_g32", "int4_g32", "int6"),
)


def random_activations(random):
    return activation_format(random.choice(_ACTIVATIONS))


def random_format(random, may_rotate=True):
    format = _searched(random) if random.random() < 0.2 else _scalar(random)
    is_rotated = may_rotate and format.is_scaled and random.random() < 0.15
    return replace(format, rotation=random.choice([8, 32, 128])) if is_rotated else format


def _searched(random):
    """Digits, several tables, a codebook, a trellis or a function."""

    def levels(count):
        is_whole = random.random() < 0.7
        return random.sample(range(-60, 61), count) if is_whole else [random.gauss(0, 1) for _ in range(count)]

    size, bits, signs = random.choice([2, 4, 8]), random.randint(1, 4), random.choice([None, "each", "even"])
    factor, shift = random.randrange(3, 99, 2), random.randint(0, 3)

    def hashed(code):
        return (code * factor >> shift & 63) - 32

    makers = (
        lambda: bl.Radix(sorted(levels(random.choice([3, 5, 6])))),
        lambda: bl.Tables([sorted(levels(1 << bits)) for _ in range(random.choice([2, 4]))]),
        lambda: bl.Codebook([[*map(abs if signs else float, levels(size))] for _ in range(4 << bits)], signs=signs),
        lambda: bl.Trellis(levels(2 << bits + random.randint(0, 1)), bits=bits),
        lambda: bl.Trellis(bl.Function(hashed, bits=bits + 3), bits=bits),
        lambda: bl.Function(hashed, bits=bits + 2),
        lambda: bl.Function(lambda code: [hashed(code + 7 * at) for at in range(size)], bits=bits + 5),
    )
    return weight_format(bl.Format(random.choice(makers)(), random.choice([32, 32, 64, 128, None])))


def _scalar(random):
    if random.random() < 0.55:
        return weight_format(random.choice(_NAMES))
    element = _element(random)
    scale = random.choice([F16, F16, BF16, F32, _nested(random), bl.Format(E8M0), bl.Format(bl.Float(4, 3))])
    zeros = [{"zero": bl.Format(element)}, {"zero": F16}] if isinstance(element, bl.Int) else []
    offset = random.choice([{}, {}, {"minimum": random.choice([F16, F32, _nested(random)])}, *zeros])
    return weight_format(bl.Format(element, random.choice(_GROUPS), scale, **offset))


def _element(random):
    kind, bits = random.choice(["int", "int", "float", "table"]), random.randint(3, 8)
    if kind == "int":
        return bl.Int(random.randint(1, 8), signed=random.random() < 0.5)
    if kind == "float":
        exponent = random.randint(1, min(bits - 1, 5))
        specials = random.choice(["none", "fn", "fnuz", *["ieee"] * (exponent > 1)])
        return bl.Float(exponent, bits - 1 - exponent, specials=specials)
    count = random.choice([2, 3, 5, 8, 13, 16, 27, 64, 200])
    reals, integers = [random.gauss(0, 1) for _ in range(count)], random.sample(range(-count, count), count)
    return bl.Table(random.choice([reals, integers, np.arange(count) - random.randint(-3, count)]))


def _nested(random):
    element = random.choice([bl.Int(random.randint(3, 8), signed=random.random() < 0.5), bl.Float(4, 3)])
    return bl.Format(element, random.choice([None, 2, 3, 8, (4, 2), "tensor"]), random.choice([F16, F32]))


def random_weight(format, shape, numbers):
    """Its rows differ in size, so that one row's scale cannot pass for another's."""
    values = numbers.standard_normal(shape) * numbers.uniform(0.3, 2, (shape[0], 1)) / max(shape[1], 1) ** 0.5
    try:
        return encode(values.astype(np.float32), format, "nearest")
    except FormatError:  # Its scales are too narrow for these values.
        return encode(np.zeros(shape, np.float32), format, "nearest")


def as_multiplied(encoded, how, on_gpu):
    """Each reading of it that docs/formats.md allows: a short table may be rounded for integer instructions."""
    element, readings = encoded.format.element, [stored_values(encoded)]
    if how.multiplies.element.bits <= 8 and (grid := grid_of(element)) and not grid.exact:
        levels = code_values(element)
        order, moves = np.argsort(levels), (np.array(grid.integers) + grid.centre) * grid.unit - levels
        assert np.abs(moves).max() <= 1.001 * np.abs(levels).max() / 254, "a rounded table is as near as int8"
        own = (levels + moves)[order[np.searchsorted(levels[order], stored_values(_unscaled(encoded)))]]
        shared = {role: spread(decode(part), encoded.format, encoded.shape) for role, part in encoded.parts.items()}
        readings.insert(0, (own * shared.get("scale", 1) + shared.get("minimum", 0)).astype("f"))
    return [_with_errors(values, encoded, how, on_gpu) for values in readings]


def _unscaled(encoded):
    """A stand-in with only its codes, and its choice of tables."""
    fields = {name: getattr(encoded, name) for name in ("format", "codes", "table", "shape")}
    return SimpleNamespace(**fields, scale=None, zero=None, minimum=None)


def _with_errors(values, encoded, how, on_gpu):
    errors, activations = 2.0**-22 * np.abs(values).astype(float), how.multiplies
    if encoded.scale:
        levels = np.nan_to_num(code_values(encoded.format.element), posinf=0, neginf=0)
        peaks = np.abs(levels).max() * np.abs(spread(decode(encoded.scale), encoded.format, encoded.shape))
        errors += 6e-6 * (peaks + np.abs(values)) * bool(encoded.zero or encoded.minimum)  # Offsets are summed apart.
    if on_gpu and activations != F32:
        errors += np.abs(values) * (2**-8 if activations == BF16 else 2**-10) + 2**-25 * (activations != TF32)
    return Bounded(values, errors) if how.meets_rotated else rotated(encoded.format, Bounded(values, errors), True)


def rotated(format, x, inverse=False):
    """A block's errors are spread over all of it. Whether they were made before or after makes no difference."""
    if (block := format.rotation_block(x.values.shape[1])) == 1:
        return x
    values = x.values.astype(np.float32)
    slack = (x.errors + 4 * ULP * np.abs(values)).reshape(-1, block).sum(1).repeat(block) / block**0.5
    return Bounded(
        rotation.rotated(values, block, inverse), np.nan_to_num(slack, nan=np.inf, posinf=np.inf).reshape(values.shape)
    )
