"""Atomic updates. Each takes a subscript of an array or of a shared tile, and gives the values that it had."""

import math
from typing import Any, Final

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels.moves import masked
from bitlathe.frontends.kernels.tile import Tile, as_item
from bitlathe.frontends.kernels.values import Values, as_type, as_values, assign, describe, fresh
from bitlathe.frontends.kernels.writer import Point, writer
from bitlathe.ir.atomics import atomic
from bitlathe.ir.expr import Expr, Load, Memory, ceil_div, lift, static, unflatten
from bitlathe.ir.stmt import If, LoopKind

_THREADS: Final = 128  # That share out a block's elements.


def atomic_add(place: Tile, value: Any, mask: Any = True) -> Tile:
    """Add to a subscript such as `x[offsets]`. Where the mask is false nothing is touched, and the result is zero."""
    return _updated("add", place, mask, value)


def atomic_max(place: Tile, value: Any, mask: Any = True) -> Tile:
    """Raise a subscript such as `x[offsets]` to at least `value`."""
    return _updated("max", place, mask, value)


def atomic_min(place: Tile, value: Any, mask: Any = True) -> Tile:
    """Lower a subscript such as `x[offsets]` to at most `value`."""
    return _updated("min", place, mask, value)


def atomic_exchange(place: Tile, value: Any, mask: Any = True) -> Tile:
    """Store to a subscript such as `x[offsets]`."""
    return _updated("exchange", place, mask, value)


def atomic_cas(place: Tile, expected: Any, value: Any, mask: Any = True) -> Tile:
    """Compare and swap: store to a subscript of integers wherever it holds what is `expected`."""
    return _updated("cas", place, mask, expected, value)


def _updated(name: str, place: Tile, mask: Any, *operands: Any) -> Tile:
    w, target = writer(), masked(as_values(as_item(place)), as_values(as_item(mask)), 0)
    if (element := target.place) is None or element.buffer.memory not in (Memory.GLOBAL, Memory.SHARED):
        raise KernelError(f"atomic_{name} updates a subscript of an array or of a shared tile, such as `x[i]`.")
    if element.dtype.bits < 32 or (name == "cas" and element.dtype.is_float):
        kinds = "integers" if name == "cas" else "numbers"
        raise KernelError(f"atomic_{name} takes {kinds} of 32 or 64 bits, not {describe(target)}. Pass such an array.")
    shape = target.shape or (lift(1),)
    old, given = fresh("old", element.dtype, shape), [fresh("operand", element.dtype, shape) for _ in operands]
    for copy, operand in zip(given, operands, strict=True):  # All is read before anything is written.
        assign(copy, as_type(as_item(operand), element.dtype))

    def sides(point: Point) -> tuple[Load, Expr]:
        assert old.place is not None
        update = atomic(name, target.at(point, element), *(each.at(point, each.expr) for each in given))
        return old.at(point, old.place), update

    if w.team:
        w.assign(shape, None, sides)
    else:
        count = math.prod(map(static, shape))
        for thread in w.threads("thread", threads := min(count, _THREADS)):
            for step in w.looping("step", lift(ceil_div(count, threads)), LoopKind.SERIAL):
                with w.within(w.scope.given(exists := step * threads + thread < count)) as body:
                    w.store(*sides(unflatten(step * threads + thread, shape)))
                w.add(If(exists, tuple(body)))
    return Tile(Values(old.expr, old.axes, shape) if target.shape else Values(old.at((lift(0),), old.expr)))
