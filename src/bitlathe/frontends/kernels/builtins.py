"""Python's own functions and control expressions, as they work on a kernel's values."""

import builtins
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Final

from bitlathe.analysis.bounds_checks import only_if
from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import numbers, syntax
from bitlathe.frontends.kernels.loops import counting
from bitlathe.frontends.kernels.tile import MARK, Tile, applying, as_item
from bitlathe.frontends.kernels.values import (
    Values,
    as_values,
    assign,
    broadcast_shape,
    chosen,
    common_type,
    describe,
    fresh,
)
from bitlathe.frontends.kernels.writer import writer
from bitlathe.ir.expr import Const, Expr, Op, iota, static, unflatten
from bitlathe.ir.stmt import If, LoopKind, Print
from bitlathe.ir.types import boolean, i64

Delayed = Callable[[], Any]


def condition_of(test: Tile) -> Expr:
    values = as_values(as_item(test))
    if values.shape:
        raise KernelError(f"{describe(values)} is not one truth value. Use &, |, ~ and lang.where on blocks.")
    return numbers.as_condition(values.expr)


def _choose(test: Any, if_true: Delayed, if_false: Delayed) -> Any:
    if not isinstance(test, Tile):
        return if_true() if test else if_false()
    w, condition, sides = writer(), condition_of(test), []
    for holds, side in ((condition, if_true), (~condition, if_false)):
        with w.within(w.scope.given(holds)) as needed, w.watching({"this expression": side}):
            sides.append((holds, as_item(side()), needed))
    items = [item for _, item, _ in sides]
    if not any(needed for *_, needed in sides):
        return applying(_select, test, *(Tile(item) if isinstance(item, Values) else item for item in items))
    dtype = common_type(*items)
    result = fresh("chosen", dtype, broadcast_shape(*(as_values(item).shape for item in items)))
    for holds, item, needed in sides:
        with w.within(w.scope.given(holds)) as last:
            assign(result, item)
        needed += last
    w.add(If(w.scalar(condition), tuple(sides[0][2]), tuple(sides[1][2])))
    return Tile(Values(result.expr, result.axes, result.shape))


def _select(condition: Expr, if_true: numbers.Operand, if_false: numbers.Operand) -> Expr:
    """`a if condition else b`. An `and` or `or` of conditions stays in a form that the analyses can read."""
    if numbers.common_type(condition, if_true, if_false) != boolean or not (
        if_true is condition or if_false is condition
    ):
        return chosen(condition, if_true, if_false)
    if if_false is condition:
        return condition & only_if(condition, numbers.as_condition(if_true), writer().scope)
    return condition | only_if(~condition, numbers.as_condition(if_false), writer().scope)


def _range(*ends: Any) -> Any:
    return counting(LoopKind.SERIAL, *ends) if any(isinstance(end, Tile) for end in ends) else range(*ends)


def _extreme(op: Op, own: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], Tile):
        raise KernelError(f"{own.__name__}() compares several values. For one block, call its .{own.__name__}().")
    items = [*operands[0]] if len(operands) == 1 else operands
    if options or not any(isinstance(item, Tile) for item in items):
        return own(items, **options)
    return reduce(partial(applying, partial(numbers.arithmetic, op)), items)


def _conversion(own: type, convert: Callable[[Expr], Expr]) -> type:
    """A stand-in for `int`, `float` or `bool` that also converts tiles, and still works in `isinstance`."""

    class Converting(type):
        def __call__(cls, *given: Any) -> Any:
            return applying(convert, given[0]) if given and isinstance(given[0], Tile) else own(*given)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, own)

    return Converting(own.__name__, (), {})


def _print(*items: Any, sep: str = " ") -> None:
    w, template, shown = writer(), "", list[Values]()
    text = sep.join(format(item) if isinstance(item, Tile) else str(item) for item in items)
    for position, part in enumerate(text.split(MARK)):
        if position % 2 == 0:
            template += part.replace("{", "{{").replace("}", "}}")
            continue
        tile, spec = w.formatted[int(part)]
        shown.append(as_values(as_item(tile)))
        template += f"{{:{spec}}}" if spec else "{!s}"
    if not all(isinstance(extent, Const) for values in shown for extent in values.shape):
        raise KernelError("only a tile of a fixed shape can be printed. Print a slice of it.")
    shapes = tuple(tuple(map(static, values.shape)) for values in shown)
    lanes = (x.at(unflatten(iota(math.prod(shape)), x.shape), x.expr) for x, shape in zip(shown, shapes, strict=True))
    w.add(Print(template, tuple(lanes), shapes))


BUILTINS: Final = vars(builtins) | {
    syntax.CHOOSE: _choose,
    syntax.BOTH: lambda first, rest: _choose(first, rest, lambda: first),
    syntax.EITHER: lambda first, rest: _choose(first, lambda: first, rest),
    syntax.NOT: lambda x: Tile(Values(~condition_of(x))) if isinstance(x, Tile) else not x,
    "range": _range,
    "min": partial(_extreme, Op.NAN_MIN, min),
    "max": partial(_extreme, Op.NAN_MAX, max),
    "int": _conversion(int, lambda x: x.cast(i64)),
    "float": _conversion(float, lambda x: x.cast(numbers.float_type(x))),
    "bool": _conversion(bool, lambda x: x.cast(boolean)),
    "len": lambda sized: sized.shape[0] if isinstance(sized, Tile) and sized.shape else len(sized),
    "print": _print,
}
