"""Moves, comparisons and selection."""

from collections.abc import Callable
from typing import Final, TypeAlias

import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.decoder import Decoder, Opcode, Run
from bitlathe.emulator.faults import refusal
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.rounding import flush
from bitlathe.emulator.types import BITS, ELEMENTS, FLOATS, INTEGERS, Array, size_of

_Binary: TypeAlias = Callable[[Array, Array], Array]

_MOVABLE: Final = (*BITS, *INTEGERS, "f32", "f64")
_EQUALITY: Final[dict[str, _Binary]] = {"eq": np.equal, "ne": np.not_equal}
_ORDER: Final[dict[str, _Binary]] = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_FLOAT_COMPARISONS: Final[dict[str, _Binary]] = {
    **_ORDER,
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_INTEGER_COMPARISONS: Final = {
    "b": _EQUALITY,
    "s": _EQUALITY | _ORDER,
    "u": _EQUALITY | _ORDER | dict(zip(("lo", "ls", "hi", "hs"), _ORDER.values(), strict=True)),
}
_CONNECTIVES: Final[dict[str, _Binary]] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_CLASSES: Final[dict[str, Callable[[Array], Array]]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & (flush(a) == a),  # PTX counts zero as normal.
    "subnormal": lambda a: np.isfinite(a) & (flush(a) != a),
}


def _move(d: Decoder) -> Run:
    type_name = d.choice("pred", *_MOVABLE)
    is_vector = [operand.startswith("{") for operand in d.operands]
    if is_vector == [True, False]:
        return _unpack(d, type_name)
    if is_vector == [False, True]:
        return _pack(d, type_name)
    if len(d.operands) == 2:
        d.copy = d.slot(d.operands[0], type_name), d.slot(d.operands[1], type_name)
    return d.lanewise(lambda a: a, type_name, type_name)


def _part_type(type_name: str, parts: int) -> str:
    if type_name not in BITS or parts not in (1, 2, 4) or parts > size_of(type_name):
        raise refusal(f".{type_name} cannot be moved in {parts} parts.")
    return f"b{8 * size_of(type_name) // parts}"


def _pack(d: Decoder, type_name: str) -> Run:
    write, names = d.destination(type_name), d.vector()
    part_type = _part_type(type_name, len(names))
    reads = [d.source(part_type, name) for name in names]

    def run(block: Block, lanes: Lanes) -> None:
        write(block.registers, lanes, np.array([read(block.registers) for read in reads]).T.flatten())

    return run


def _unpack(d: Decoder, type_name: str) -> Run:
    names, read = d.vector(), d.source(type_name)
    part_type = _part_type(type_name, len(names))
    writes = [d.destination(part_type, name) for name in names]

    def run(block: Block, lanes: Lanes) -> None:
        parts = read(block.registers).view(ELEMENTS[part_type]).reshape(-1, len(writes)).T.copy()
        for write, part in zip(writes, parts, strict=True):
            write(block.registers, lanes, part)

    return run


def _comparison(d: Decoder, type_name: str) -> _Binary:
    table = _FLOAT_COMPARISONS if type_name in FLOATS else _INTEGER_COMPARISONS[type_name[0]]
    compare = table[d.choice(*table)]
    if type_name.startswith("bf16"):
        d.require(90)
    if type_name in FLOATS and d.flag("ftz"):
        return lambda a, b: compare(flush(a), flush(b))
    return compare


def _set_predicate(d: Decoder) -> Run:
    type_name = d.choice(*BITS, *INTEGERS, *FLOATS)
    compare, connective, packed = _comparison(d, type_name), d.optional(*_CONNECTIVES), type_name.endswith("x2")
    if not (connective or packed or "|" in "".join(d.operands)):
        return d.lanewise(compare, "pred", type_name, type_name)
    writes = d.destinations("pred", "pred")
    read_a, read_b, read_c = d.source(type_name), d.source(type_name), d.source("pred", None if connective else "1")
    connect = _CONNECTIVES[connective or "and"]

    def run(block: Block, lanes: Lanes) -> None:
        holds, c = compare(read_a(block.registers), read_b(block.registers)), read_c(block.registers)
        for write, value in zip(writes, (holds[::2], holds[1::2]) if packed else (holds, ~holds), strict=True):
            write(block.registers, lanes, connect(value, c))

    return run


def _set(d: Decoder) -> Run:
    """`set`, for which true is 1.0 in a floating-point result, and all ones in an integer."""
    result, source = d.choice("u32", "s32", *FLOATS[:-1]), d.choice(*BITS, *INTEGERS, *FLOATS)
    if result in FLOATS and result.endswith("x2") != source.endswith("x2"):
        raise refusal(f"set cannot make .{result} from .{source}.")
    compare = _comparison(d, source)
    true = np.array(1, ELEMENTS[result]) if result in FLOATS else np.array(-1, "i2" if source.endswith("x2") else "i4")
    return d.lanewise(lambda a, b: np.where(compare(a, b), true, np.zeros_like(true)), result, source, source)


def _select(d: Decoder) -> Run:
    def select(a: Array, b: Array, condition: Array) -> Array:
        return np.where(condition, a, b)

    type_name = d.choice(*_MOVABLE)
    return d.lanewise(select, type_name, type_name, type_name, "pred")


OPCODES: Final[dict[str, Opcode]] = {
    "mov": _move,
    "setp": _set_predicate,
    "set": _set,
    "selp": _select,
    "testp": lambda d: d.lanewise(_CLASSES[d.choice(*_CLASSES)], "pred", d.choice("f32", "f64")),
}
