"""Primitives that move data: into a nearer memory, or its allocation out of a loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bitlathe.analysis.accesses import Access, Scope, accesses, statements
from bitlathe.analysis.bounds_checks import inside, is_inside
from bitlathe.analysis.dependences import races
from bitlathe.ir.affine import Sum, bounds, is_size
from bitlathe.ir.builder import counter, nested
from bitlathe.ir.expr import Buffer, Const, Expr, Iota, Load, Memory, Size, Var, lift
from bitlathe.ir.printer import show
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, If, Kernel, LoopKind, Source, Store
from bitlathe.ir.walk import allocated, applied, loads, relocated, rewrite, variables, walk
from bitlathe.schedule.primitives.edit import Edit

Indices = tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class _Window:
    """The part of a buffer that is staged."""

    shape: Indices
    local: Callable[[Load], Indices]  # Where an access finds its element in the copy.
    original: Callable[[Indices], Indices]  # Which element a place in the copy holds.


def stage(
    kernel: Kernel, buffer: Buffer, at: Var | None, memory: Memory, name: str, order: Sequence[Var] = ()
) -> Kernel:
    """In each iteration of `at`, work on a copy of the part of a buffer that it touches, and write any change back.

    The copy is the least box around that part. With an `order`, it has an axis for each of those loops instead.
    """
    edit = Edit(kernel, f"stage {buffer.name}{'' if at is None else f' at {at.name}'}")
    loop = None if at is None else edit.loop(at)
    body, scope = (loop.body, edit.scope(loop).over(loop.var, loop.extent)) if loop else (kernel.body, Scope())
    users = [place for place, stmt in enumerate(body) if any(load.buffer is buffer for load in loads(stmt))]
    if not users or buffer in allocated(*body[users[0] :]) or buffer.dtype.lanes > 1:
        edit.refuse("it is not in use there, or exists only further in. Name another loop.", *filter(None, [loop]))
    before, span, after = body[: users[0]], body[users[0] : users[-1] + 1], body[users[-1] + 1 :]
    found = [access for access in accesses(span, scope) if access.place.buffer is buffer]
    for access in found:
        if not is_inside(access.place, access.scope):
            edit.refuse(f"{show(access.place)} is not proved to be in bounds.", access.statement)
    window = _packed(edit, found, scope, order) if order else _box(found, scope)
    if not all(_can_size(extent, loop is None) for extent in window.shape):
        edit.refuse("the size of that part is not a constant. Split the loops inside first.", found[0].statement)

    copy, source = Buffer(name, buffer.dtype, window.shape, memory), found[0].statement.source
    fill = _copy(f"{name}_in", window, scope, source, lambda point: (copy[point], buffer[window.original(point)]))
    flush = _copy(f"{name}_out", window, scope, source, lambda point: (buffer[window.original(point)], copy[point]))
    span = simplify(relocated(span, {buffer: copy}, window.local))
    body = (*before, Allocate(copy, source), *fill, *span, *flush * any(access.is_write for access in found), *after)
    edit = edit.replacing(loop, (replace(loop, body=body),)) if loop else edit.becoming(replace(kernel, body=body))
    edit.require_independent(scope.variables, [buffer])
    return edit.kernel


def lift_allocation(kernel: Kernel, buffer: Buffer, out_of: Var, expand: bool = False) -> Kernel:
    """Allocate a buffer before a loop, and not inside it. With `expand`, each iteration keeps a part of its own."""
    edit = Edit(kernel, f"lift {buffer.name} out of {out_of.name}")
    loop = edit.loop(out_of)
    inner = statements((loop,), Scope())
    found = [(stmt, scope) for stmt, scope, _ in inner if isinstance(stmt, Allocate) and stmt.buffer is buffer]
    if not found:
        edit.refuse("it is not allocated inside that loop.", loop)
    ((allocation, crossed),) = found
    extents = tuple(extent for _, extent in crossed.loops) if expand else ()
    if not all(_can_size(extent, loop in kernel.body) for extent in extents):
        edit.refuse("a loop that it leaves has no constant extent. Split that one first.", loop)
    lifted = replace(buffer, shape=(*extents, *buffer.shape))
    rest = rewrite((loop,), statement=lambda stmt: () if stmt is allocation else stmt)
    rest = relocated(rest, {buffer: lifted}, lambda access: (*crossed.variables[: len(extents)], *access.indices))
    edit = edit.replacing(loop, (Allocate(lifted, allocation.source), *rest))
    edit.require_independent(crossed.variables, [lifted])
    return edit.kernel


def _can_size(extent: Expr, is_outermost: bool) -> bool:
    """Whether an allocation can have this extent: a constant, or at the outermost level, of symbolic sizes."""
    if isinstance(extent, Const):
        return extent.value >= 0
    return is_outermost and is_size(extent) and bounds(extent).low >= 0


def _box(found: Sequence[Access], scope: Scope) -> _Window:
    def is_fixed(term: Expr) -> bool:
        moving = (node for node in walk(term) if isinstance(node, Var | Iota | Load) and not isinstance(node, Size))
        return all(node in scope.variables for node in moving)

    def side(dim: int, extent: Expr) -> tuple[Expr, Expr]:
        sums = [Sum.of(simplify(access.place.indices[dim])) for access in found]
        fixed = [{term: weight for term, weight in total.terms.items() if is_fixed(term)} for total in sums]
        ranges = [bounds((total + Sum(own) * -1).expression()) for total, own in zip(sums, fixed, strict=True)]
        low, high = min(each.low for each in ranges), max(each.high for each in ranges)
        if any(own != fixed[0] for own in fixed) or high - low + 1 >= min(bounds(extent).high, 1 << 62):
            return lift(0), extent
        return Sum(fixed[0], int(low)).expression(), lift(int(high - low + 1))

    sides = [side(dim, extent) for dim, extent in enumerate(found[0].place.buffer.shape)]
    return _Window(
        tuple(extent for _, extent in sides),
        lambda access: tuple(index - start for index, (start, _) in zip(access.indices, sides, strict=True)),
        lambda point: tuple(start + index for index, (start, _) in zip(point, sides, strict=True)),
    )


def _packed(edit: Edit, found: Sequence[Access], scope: Scope, order: Sequence[Var]) -> _Window:
    first = found[0]
    indices, extents = first.place.indices, dict(first.scope.loops[len(scope.loops) :])
    if any(access.place.indices != indices for access in found):
        edit.refuse("an order suits a buffer that is always indexed alike.", *(access.statement for access in found))
    moving = variables(*indices).intersection(extents)
    is_named = len(set(order)) == len(order) and moving <= set(order) <= extents.keys()
    if not is_named or any(not set(order) <= set(access.scope.variables) for access in found):
        names = ", ".join(var.name for var in extents if var in moving)
        edit.refuse(f"the order must name the loops inside that move {show(first.place)}: {names}.", first.statement)
    if loads(*indices) or first.place.lanes > 1:
        edit.refuse("an order needs indices that follow from the loops alone, before any vectorize.", first.statement)
    window = _Window(tuple(extents[var] for var in order), lambda _: tuple(order), lambda p: applied(indices, order, p))
    if any(access.is_write for access in found):  # Then no element may have two places in the copy.
        buffer = first.place.buffer
        probe = _copy("at", window, scope, None, lambda p: (buffer[window.original(p)], buffer[window.original(p)]))
        for stmt, inner, _ in statements(probe, scope):
            if isinstance(stmt, For) and next(races(stmt, inner), None):
                edit.refuse(f"{show(first.place)} is written, and would have two places in the copy.", first.statement)
    return window


def _copy(
    name: str, window: _Window, scope: Scope, source: Source | None, sides: Callable[[Indices], tuple[Load, Load]]
) -> Block:
    """A loop nest that copies a window, guarded where that passes the buffer's edge. Loop N is called `{name}N`."""
    point = tuple(counter(f"{name}{dim}", extent) for dim, extent in enumerate(window.shape))
    place, value = simplify(sides(point))
    for var, extent in zip(point, window.shape, strict=True):
        scope = scope.over(var, extent)
    body: Block = (Store(place, value, source=source),)
    for access in (place, value):
        body = body if is_inside(access, scope) else (If(inside(access), body, source=source),)
    return nested(zip(point, window.shape, strict=True), LoopKind.SERIAL, body, source)
