"""GGUF's block types: the format of each, and where its bytes keep the codes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

import numpy as np

from bitlathe.formats.built_in import ELEMENTS
from bitlathe.formats.codebooks import Radix
from bitlathe.formats.codec import Array, Encoded, encoded_as
from bitlathe.formats.elements import Float
from bitlathe.formats.format import Format
from bitlathe.formats.names import weight_format


@dataclass(frozen=True, slots=True)
class BlockType:
    """A GGUF block type, which holds `values` weights in fields of `sizes` bytes.

    `split` takes the fields and returns the codes of the format and of its parts, depth first: the elements, the scale,
    the scale's scale, any zero point or minimum, and the minimum's scale.
    """

    name: str
    values: int
    sizes: tuple[int, ...]
    split: Callable[..., tuple[Array, ...]]

    @property
    def format(self) -> Format:
        return weight_format(self.name)

    def row_bytes(self, columns: int) -> int:
        return columns // self.values * sum(self.sizes)

    def unpack(self, rows: Array) -> Encoded:
        """The codes and scales of some rows, from their bytes as the file stores them."""
        fields = np.split(rows.reshape(-1, sum(self.sizes)), np.cumsum(self.sizes)[:-1], axis=1)
        return _encoded(self.format, (codes.reshape(len(rows), -1) for codes in self.split(*fields)))


def _encoded(format: Format, planes: Iterator[Array]) -> Encoded:
    codes, element = np.ascontiguousarray(next(planes)), format.element
    if isinstance(element, Float) and element.is_wide:
        codes = codes.view(element.numpy)
    elif element.bits <= 8:
        codes = codes.astype(np.uint8, copy=False)
    return encoded_as(format, codes, {role: _encoded(part, planes) for role, part in format.parts.items()})


def _bits(field: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds `run` codes in its bytes' lowest `bits`, the next `run` codes above them, and so on."""
    field, runs = np.ascontiguousarray(field), np.dtype((np.void, run))  # NumPy is quick only along long axes.
    planes = [(field >> shift & (1 << bits) - 1).view(runs) for shift in range(0, 8, bits)]
    return np.stack(planes, axis=-1).view(np.uint8).reshape(len(field), -1)


def _signed(field: Array) -> Array:
    """Convert bytes from two's complement to offset binary."""
    return field ^ 0x80


def _negated(half: Array) -> Array:
    """Flip the sign of an f16's bytes: K-quants subtract their minimums, and a `Format` adds them."""
    return half ^ np.array([0, 0x80], np.uint8)


def _five_bits(high: Array, low: Array) -> Array:
    return np.asarray(_bits(low, 4, 16) | _bits(high, 1, 1) << 4)


def _q2_k(shared: Array, q: Array, d: Array, m: Array) -> tuple[Array, ...]:
    return _bits(q, 2, 32), shared & 15, d, shared >> 4, _negated(m)


def _q3_k(high: Array, low: Array, scales_low: Array, scales_high: Array, d: Array) -> tuple[Array, ...]:
    return _bits(low, 2, 32) | _bits(high, 1, 32) << 2, _bits(scales_low, 4, 8) | _bits(scales_high, 2, 4) << 4, d


def _q4_k(d: Array, m: Array, scales: Array, minimums: Array, rest: Array, q: Array) -> tuple[Array, ...]:
    """Four scales have a byte each. The other four have a nibble of `rest`, and the two bits that those bytes spare."""
    scales = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    minimums = np.hstack([minimums & 63, rest >> 4 | minimums >> 6 << 4])
    return _bits(q, 4, 32), scales, d, minimums, _negated(m)


def _q5_k(d: Array, m: Array, scales: Array, minimums: Array, rest: Array, high: Array, q: Array) -> tuple[Array, ...]:
    low, *parts = _q4_k(d, m, scales, minimums, rest, q)
    return low | _bits(high, 1, 32) << 4, *parts


def _q6_k(low: Array, high: Array, scales: Array, d: Array) -> tuple[Array, ...]:
    return _bits(low, 4, 64) | _bits(high, 2, 32) << 4, _signed(scales), d


def _iq4_xs(d: Array, scales_high: Array, scales_low: Array, q: Array) -> tuple[Array, ...]:
    return _bits(q, 4, 16), _bits(scales_low, 4, 1) | _bits(scales_high, 2, 1) << 4, d


def _words(field: Array, nbytes: int) -> Array:
    return np.ascontiguousarray(field).view(f"<u{nbytes}").astype(np.uint32)


def _fields(words: Array, bits: int) -> Array:
    """The four lowest fields of each word, the lowest first."""
    shifts = np.arange(4, dtype=np.uint32) * bits
    return np.asarray(words[..., None] >> shifts & (1 << bits) - 1).reshape(len(words), -1)


def _with_high(low: Array, high: Array) -> Array:
    return np.asarray(low | high.astype(np.uint32) << 8)


def _iq1_s(d: Array, q: Array, high: Array) -> tuple[Array, ...]:
    words = _words(high, 2)
    return _with_high(q, _fields(words, 3)), words >> 12 & 7, d, words >> 15


def _iq1_m(q: Array, high: Array, scales: Array) -> tuple[Array, ...]:
    """A code's top bit is the sign of its shift. The f16 is spread over the top nibbles of the scales' words."""
    words = _words(scales, 2)
    d = (words >> 12 << np.arange(0, 16, 4, dtype=np.uint32)).sum(axis=1).astype("<u2")
    return _with_high(q, _bits(high, 4, 1)), _fields(words, 3), d[:, None].view(np.uint8)


def _iq2_xxs(d: Array, q: Array) -> tuple[Array, ...]:
    numbers, rest = _words(q, 4)[:, ::2], _words(q, 4)[:, 1::2]
    return _with_high(_fields(numbers, 8), _fields(rest, 7)), rest >> 28, d


def _iq2_s(d: Array, q: Array, signs: Array, high: Array, scales: Array) -> tuple[Array, ...]:
    return _with_high(q, _bits(high, 2, 1)) | _words(signs, 1) << 10, _bits(scales, 4, 1), d


def _iq3_xxs(d: Array, q: Array, rest: Array) -> tuple[Array, ...]:
    return _words(q, 2) | _fields(_words(rest, 4), 7) << 16, _words(rest, 4) >> 28, d


def _iq3_s(d: Array, q: Array, high: Array, signs: Array, scales: Array) -> tuple[Array, ...]:
    return _with_high(q, _bits(high, 1, 1) | _bits(signs, 4, 1) << 1), _bits(scales, 4, 1), d


def _tq1_0(first: Array, second: Array, last: Array, d: Array) -> tuple[Array, ...]:
    """Each field has the first digits of its bytes, then the second ones, and so on. The last has only four."""
    trits = ELEMENTS["trits"]
    assert isinstance(trits, Radix)
    digits = [trits.split(field[..., None]).swapaxes(1, 2) for field in (first, second, last)]
    return np.hstack([each.reshape(len(d), -1) for each in (*digits[:2], digits[2][:, :4])]), d


BLOCK_TYPES: Final = {
    0: BlockType("F32", 1, (4,), lambda x: (x,)),
    1: BlockType("F16", 1, (2,), lambda x: (x,)),
    30: BlockType("BF16", 1, (2,), lambda x: (x,)),
    2: BlockType("Q4_0", 32, (2, 16), lambda d, q: (_bits(q, 4, 16), d)),
    3: BlockType("Q4_1", 32, (2, 2, 16), lambda d, m, q: (_bits(q, 4, 16), d, m)),
    6: BlockType("Q5_0", 32, (2, 4, 16), lambda d, h, q: (_five_bits(h, q), d)),
    7: BlockType("Q5_1", 32, (2, 2, 4, 16), lambda d, m, h, q: (_five_bits(h, q), d, m)),
    8: BlockType("Q8_0", 32, (2, 32), lambda d, q: (_signed(q), d)),
    10: BlockType("Q2_K", 256, (16, 64, 2, 2), _q2_k),
    11: BlockType("Q3_K", 256, (32, 64, 8, 4, 2), _q3_k),
    12: BlockType("Q4_K", 256, (2, 2, 4, 4, 4, 128), _q4_k),
    13: BlockType("Q5_K", 256, (2, 2, 4, 4, 4, 32, 128), _q5_k),
    14: BlockType("Q6_K", 256, (128, 64, 16, 2), _q6_k),
    16: BlockType("IQ2_XXS", 256, (2, 64), _iq2_xxs),
    17: BlockType("IQ2_XS", 256, (2, 64, 8), lambda d, q, scales: (_words(q, 2), _bits(scales, 4, 1), d)),
    18: BlockType("IQ3_XXS", 256, (2, 64, 32), _iq3_xxs),
    19: BlockType("IQ1_S", 256, (2, 32, 16), _iq1_s),
    20: BlockType("IQ4_NL", 32, (2, 16), lambda d, q: (_bits(q, 4, 16), d)),
    21: BlockType("IQ3_S", 256, (2, 64, 8, 32, 4), _iq3_s),
    22: BlockType("IQ2_S", 256, (2, 32, 32, 8, 8), _iq2_s),
    23: BlockType("IQ4_XS", 256, (2, 2, 4, 128), _iq4_xs),
    29: BlockType("IQ1_M", 256, (32, 16, 8), _iq1_m),
    34: BlockType("TQ1_0", 256, (32, 16, 4, 2), _tq1_0),
    35: BlockType("TQ2_0", 256, (64, 2), lambda q, d: (_bits(q, 2, 32), d)),
    39: BlockType("MXFP4", 32, (1, 16), lambda e, q: (_bits(q, 4, 16), e)),
}

# So that a refusal can name them.
OTHER_TYPES: Final = {
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    40: "NVFP4",
    41: "Q1_0",
}
