"""Integer arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Final

import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.decoder import Decoder, Opcode, Run
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.types import ELEMENTS, INTEGERS, SIGNED, WORDS, Array, size_of

_PAIRS: Final = ("u16x2", "s16x2")


def _plain(function: Callable[..., Array], arity: int, types: tuple[str, ...], d: Decoder) -> Run:
    type_name = d.choice(*types)
    if type_name in _PAIRS:
        d.require(90)
    return d.lanewise(function, type_name, *[type_name] * arity)


def _add_or_subtract(function: Callable[..., Array], d: Decoder) -> Run:
    if d.flag("sat"):
        d.choice("s32")
        limits = np.iinfo(np.int32)
        return d.lanewise(
            lambda a, b: function(a.astype(np.int64), b).clip(limits.min, limits.max).astype(np.int32), *["s32"] * 3
        )
    if d.name.endswith("c") or "cc" in d.modifiers:
        return _with_carry(function, d)
    return _plain(function, 2, INTEGERS + _PAIRS if d.name == "add" else INTEGERS, d)


def _with_carry(function: Callable[..., Array], d: Decoder) -> Run:
    type_name = "u" + d.choice(*WORDS)[1:]
    takes_carry, gives_carry = d.name.endswith("c"), d.flag("cc")
    write, read_a, read_b = d.destination(type_name), d.source(type_name), d.source(type_name)

    def run(block: Block, lanes: Lanes) -> None:
        a, b = read_a(block.registers), read_b(block.registers)
        exact = function(function(a.astype(object), b.astype(object)), (block.carry & takes_carry).astype(object))
        wrapped = exact % (1 << 8 * a.itemsize)
        write(block.registers, lanes, wrapped.astype(a.dtype))
        if gives_carry:
            block.carry = np.where(lanes.mask, exact != wrapped, block.carry)

    return run


def _wide_product(a: Array, b: Array) -> Array:
    product: Array = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
    return product


def _high_product(a: Array, b: Array) -> Array:
    product = a.astype(object) * b.astype(object) if a.itemsize == 8 else _wide_product(a, b)
    high: Array = (product >> 8 * a.itemsize).astype(a.dtype)
    return high


_PRODUCTS: Final[dict[str, Callable[[Array, Array], Array]]] = {
    "lo": np.multiply,
    "hi": _high_product,
    "wide": _wide_product,
}


def _multiply(d: Decoder) -> Run:
    part = d.choice(*_PRODUCTS)
    product = _PRODUCTS[part]
    source = d.choice(*(name for name in INTEGERS if part != "wide" or size_of(name) < 8))
    result = f"{source[0]}{16 * size_of(source)}" if part == "wide" else source
    if d.name == "mul":
        return d.lanewise(product, result, source, source)
    return d.lanewise(lambda a, b, c: product(a, b) + c, result, source, source, result)


def _quotient(a: Array, b: Array) -> Array:
    """The quotient, rounded towards zero. The ISA leaves division by zero unspecified, but does not trap."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _extreme(function: Callable[..., Array], d: Decoder) -> Run:
    if d.flag("relu"):
        d.require(90)
        return _plain(lambda a, b: np.maximum(function(a, b), 0), 2, ("s32", "s16x2"), d)
    return _plain(function, 2, INTEGERS + _PAIRS, d)


def _dot_product(d: Decoder) -> Run:
    """dp4a has four bytes in each operand. dp2a has two halves in the first, for two bytes of the second."""
    terms = 4 if d.name == "dp4a" else 2
    first = 2 if terms == 2 and d.choice("lo", "hi") == "hi" else 0
    left = ELEMENTS[d.choice("u32", "s32")[0] + str(32 // terms)]
    right = ELEMENTS[d.choice("u32", "s32")[0] + "8"]

    def dot(a: Array, b: Array, c: Array) -> Array:
        factors = b.view(right).reshape(-1, 4)[:, first : first + terms]
        total: Array = np.einsum("ij,ij->i", a.view(left).reshape(-1, terms), factors, dtype=np.int32) + c
        return total

    return d.lanewise(dot, "s32", "b32", "b32", "s32")


OPCODES: Final[dict[str, Opcode]] = {
    **dict.fromkeys(("add", "addc"), partial(_add_or_subtract, np.add)),
    **dict.fromkeys(("sub", "subc"), partial(_add_or_subtract, np.subtract)),
    **dict.fromkeys(("mul", "mad"), _multiply),
    **dict.fromkeys(("dp4a", "dp2a"), _dot_product),
    "div": partial(_plain, _quotient, 2, INTEGERS),
    "rem": partial(_plain, lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)), 2, INTEGERS),
    "min": partial(_extreme, np.minimum),
    "max": partial(_extreme, np.maximum),
    "abs": partial(_plain, np.abs, 1, SIGNED),
    "neg": partial(_plain, np.negative, 1, SIGNED),
    "sad": partial(_plain, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, 3, INTEGERS),
}
