"""Logic, shifts and bit fields. NumPy, like PTX, shifts everything out when the count is the width or more."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Final

import numpy as np

from bitlathe.emulator.decoder import Decoder, Opcode, Run
from bitlathe.emulator.types import BITS, INTEGERS, WORDS, Array, size_of

_NIBBLES: Final = np.arange(0, 16, 4, dtype=np.uint32)
_REVERSED_BYTES: Final = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)

# The selectors that prmt's modes stand for, by the low two bits of its last operand.
_PERMUTATIONS: Final = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _logic(function: Callable[..., Array], arity: int, d: Decoder) -> Run:
    type_name = d.choice("pred", *BITS)
    return d.lanewise(function, type_name, *[type_name] * arity)


def _shift(function: Callable[..., Array], types: tuple[str, ...], d: Decoder) -> Run:
    type_name = d.choice(*types)
    if type_name in ("b32", "u32"):
        return d.lanewise(function, type_name, type_name, "u32")
    return d.lanewise(lambda a, n: function(a, np.minimum(n, 64).astype(a.dtype)), type_name, type_name, "u32")


def _funnel_shift(d: Decoder) -> Run:
    left, wrap = d.choice("l", "r") == "l", d.choice("wrap", "clamp") == "wrap"

    def shift(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if wrap else np.minimum(count, 32)
        shifted: Array = high << count | low >> 32 - count if left else high << 32 - count | low >> count
        return shifted

    return d.lanewise(shift, d.choice("b32"), "b32", "b32", "u32")


def _low_ones(count: Array, like: Array) -> Array:
    ones: Array = ~(~np.zeros_like(like) << count.astype(like.dtype))
    return ones


def _extract_field(d: Decoder) -> Run:
    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 0xFF).astype(a.dtype), (length & 0xFF).astype(a.dtype)
        shifted, mask = a >> start, _low_ones(length, a)
        if a.dtype.kind == "u":
            return np.asarray(shifted & mask)
        return np.where((length > 0) & (shifted >> length - 1 & 1 == 1), shifted | ~mask, shifted & mask)

    type_name = d.choice(*WORDS)
    return d.lanewise(extract, type_name, type_name, "u32", "u32")


def _insert_field(d: Decoder) -> Run:
    def insert(a: Array, b: Array, start: Array, length: Array) -> Array:
        mask = _low_ones(length & 0xFF, a) << (start & 0xFF)
        merged: Array = b & ~mask | a << (start & 0xFF) & mask
        return merged

    type_name = d.choice("b32", "b64")
    return d.lanewise(insert, type_name, type_name, type_name, "u32", "u32")


def _extend(d: Decoder) -> Run:
    wrap, type_name = d.choice("wrap", "clamp") == "wrap", d.choice("u32", "s32")

    def extend(a: Array, length: Array) -> Array:
        spare = (32 - (length & 31 if wrap else np.minimum(length, 32))).astype(a.dtype)
        extended: Array = a << spare >> spare
        return extended

    return d.lanewise(extend, type_name, type_name, "u32")


def _mask(d: Decoder) -> Run:
    wrap = d.choice("wrap", "clamp") == "wrap"

    def mask(start: Array, length: Array) -> Array:
        return _low_ones(length & 31, start) << (start & 31) if wrap else _low_ones(length, start) << start

    return d.lanewise(mask, d.choice("b32"), "u32", "u32")


def _permute_bytes(a: Array, b: Array, selector: Array) -> Array:
    nibbles = selector[:, None] >> _NIBBLES
    chosen = ((b.astype(np.uint64) << 32 | a)[:, None] >> (nibbles & 7) * 8).astype(np.int8)
    return np.ravel(np.where(nibbles & 8, chosen >> 7, chosen))


def _permute(d: Decoder) -> Run:
    types = [d.choice("b32")] * 4
    if mode := d.optional(*_PERMUTATIONS):
        selectors = np.array(_PERMUTATIONS[mode], np.uint32)
        return d.lanewise(lambda a, b, c: _permute_bytes(a, b, selectors[c & 3]), *types)
    return d.lanewise(_permute_bytes, *types)


def _lookup_logic(d: Decoder) -> Run:
    """`lop3`. Its truth table is rewritten as an exclusive or of products, which usually has few terms."""

    def evaluate(*inputs: Array) -> Array:
        products = [reduce(np.bitwise_and, [inputs[index] for index in term]) for term in terms]
        result: Array = reduce(np.bitwise_xor, products) if products else np.zeros_like(inputs[0])
        return ~result if table & 1 else result

    run = d.lanewise(evaluate, *[d.choice("b32")] * 4)
    table = d.immediate(range(256))
    terms = [
        [index for index in range(3) if term & 4 >> index]
        for term in range(1, 8)
        if sum(table >> row & 1 for row in range(8) if row & term == row) % 2
    ]
    return run


def _bit_length(a: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.asarray(np.bitwise_count(a), np.uint32)


def _count(function: Callable[[Array], Array], d: Decoder) -> Run:
    return d.lanewise(function, "u32", d.choice("b32", "b64"))


def _find_highest(d: Decoder) -> Run:
    as_shift, type_name = d.flag("shiftamt"), d.choice(*WORDS)

    def find(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(as_shift & (length > 0), 8 * size_of(type_name) - length, length - 1)

    return d.lanewise(find, "u32", type_name)


def _reverse(d: Decoder) -> Run:
    type_name = d.choice("b32", "b64")
    return d.lanewise(lambda a: _REVERSED_BYTES[a.byteswap().view(np.uint8)], type_name, type_name)


OPCODES: Final[dict[str, Opcode]] = {
    "and": partial(_logic, np.bitwise_and, 2),
    "or": partial(_logic, np.bitwise_or, 2),
    "xor": partial(_logic, np.bitwise_xor, 2),
    "not": partial(_logic, np.invert, 1),
    "shl": partial(_shift, np.left_shift, BITS),
    "shr": partial(_shift, np.right_shift, BITS + INTEGERS),
    "shf": _funnel_shift,
    "bfe": _extract_field,
    "bfi": _insert_field,
    "szext": _extend,
    "bmsk": _mask,
    "prmt": _permute,
    "lop3": _lookup_logic,
    "popc": partial(_count, lambda a: np.bitwise_count(a).astype(np.uint32)),
    "clz": partial(_count, lambda a: 8 * a.itemsize - _bit_length(a)),
    "bfind": _find_highest,
    "brev": _reverse,
}
