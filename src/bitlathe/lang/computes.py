"""Saying what: an array by one of its elements, and reductions."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import numpy as np

from bitlathe.analysis.accesses import Scope, accesses
from bitlathe.analysis.bounds_checks import guarded, refuse_strays
from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import numbers
from bitlathe.frontends.kernels.tile import Tile, as_dtype, as_item, as_shape
from bitlathe.frontends.kernels.values import Values, as_values, describe, scope_over
from bitlathe.frontends.kernels.writer import Point, writer
from bitlathe.frontends.trace import current_trace
from bitlathe.frontends.traced import Made
from bitlathe.ir.builder import counter, nested
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Expr, Op, Reduce, Var
from bitlathe.ir.stmt import LoopKind, Source, Store

_LIBRARIES: Final = str(Path(__file__).parent.parent), str(Path(np.__file__).parent)


def compute(shape: Any, element: Callable[..., Any], name: str | None = None) -> Any:
    """An array whose element at each index is `element(*index)`. Its loops take the names of those parameters."""
    trace, extents = current_trace(), as_shape(shape)
    code = getattr(element, "__code__", None)
    source = Source(code.co_filename, code.co_firstlineno) if code else None
    with _at_the_users_line(source), trace.writer().active():
        axes, value = _applied(element, extents)
    place = Buffer(name or "computed", value.dtype, extents)[axes]
    nest = nested(zip(axes, extents, strict=True), LoopKind.INDEPENDENT, (Store(place, value, source=source),))
    refuse_strays(nest)
    value, checks = guarded(value, accesses(nest, Scope()) if trace.is_guarded else (), Scope())
    for check, strays in checks:
        trace.graph.update(Compute((), (), check.flag[()], strays))
        trace.checks.append(check)
    trace.sources[place.buffer] = source
    return Made(trace, trace.graph.create(Compute(axes, extents, place, value)))


def empty(shape: Any, dtype: Any = "f32") -> Any:
    """An array for a kernel to fill. Its contents start undefined."""
    array = compute(shape, lambda *_: Tile(Values(numbers.converted(0, as_dtype(dtype)))), "filled")
    array.is_blank = True
    return array


def sum(shape: Any, term: Callable[..., Any]) -> Tile:
    """The sum of `term(*index)` over a shape, or over one extent."""
    return _reduction(Op.ADD, shape, term)


def max(shape: Any, term: Callable[..., Any]) -> Tile:
    """The greatest `term(*index)` over a shape, or over one extent. It is NaN if any is."""
    return _reduction(Op.NAN_MAX, shape, term)


def min(shape: Any, term: Callable[..., Any]) -> Tile:
    """The least `term(*index)` over a shape, or over one extent. It is NaN if any is."""
    return _reduction(Op.NAN_MIN, shape, term)


def _reduction(op: Op, shape: Any, term: Callable[..., Any]) -> Tile:
    extents = as_shape(shape)
    axes, value = _applied(term, extents)
    op, total = numbers.as_term(op, value)
    for axis, extent in zip(axes[::-1], extents[::-1], strict=True):
        total = Reduce(op, axis, extent, total)
    return Tile(Values(total))


def _applied(function: Callable[..., Any], shape: Point) -> tuple[tuple[Var, ...], Expr]:
    try:
        names = [*inspect.signature(function).bind(*shape).arguments.items()]
    except (TypeError, ValueError):
        raise KernelError(
            f"a shape with {len(shape)} axes needs a function of as many indices. Give a lambda."
        ) from None
    labels = [f"i{n}" if n >= len(names) or isinstance(names[n][1], tuple) else names[n][0] for n in range(len(shape))]
    axes = tuple(map(counter, labels, shape))
    with writer().within(scope_over(axes, shape)) as needed, writer().watching({"the element": function}):
        values = as_values(as_item(function(*(Tile(Values(axis)) for axis in axes))))
    if values.shape or needed:
        raise KernelError(f"each element or term must be one expression for a number, not {describe(values)}.")
    return axes, values.expr


@contextmanager
def _at_the_users_line(default: Source | None) -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            Source(at.filename, at.lineno or 0)
            for at in frames
            if not at.filename.startswith(_LIBRARIES) and "contextlib" not in at.filename
        ]
        raise KernelError(error.reason, error.source or (own[-1] if own else default)) from None
