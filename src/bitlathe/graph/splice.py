"""Copying one graph's operations into another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

from bitlathe.graph.graph import Graph
from bitlathe.ir.builder import twin
from bitlathe.ir.expr import Buffer, Expr, Load, Node, Size, Var
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Stmt
from bitlathe.ir.walk import rewrite


def splice(g: Graph, operations: Sequence[Operation], given: Mapping[Buffer, Buffer]) -> Callable[[Buffer], Buffer]:
    """Add operations, with buffers of `g` that are `given` for some of theirs, and new ones for all that they write.

    Each symbolic size is an extent of a buffer that is given. The result tells what any buffer has become.
    """
    extents = (pair for old, new in given.items() for pair in zip(old.shape, new.shape, strict=True))
    sizes = {old: new for old, new in extents if isinstance(old, Size)}

    @cache
    def buffer(old: Buffer) -> Buffer:
        return given.get(old) or replace(old, shape=copied(old.shape))

    @cache
    def expression(old: Expr) -> Expr:
        if isinstance(old, Var):
            return sizes[old] if isinstance(old, Size) else twin(old)
        return Load(buffer(old.buffer), old.indices, old.mask) if isinstance(old, Load) else old

    def statement(old: Stmt) -> Stmt:
        return replace(old, buffer=buffer(old.buffer)) if isinstance(old, Allocate) else old

    def copied(item: Any) -> Any:
        if isinstance(item, Node):
            new = rewrite(item, expression, statement)
            return simplify(new) if sizes and isinstance(new, Expr) and not isinstance(new, Var | Load) else new
        if isinstance(item, Composite):
            return replace(item, **{each.name: copied(getattr(item, each.name)) for each in fields(item)})  # type: ignore[arg-type, type-var]
        return buffer(item) if isinstance(item, Buffer) else tuple(map(copied, item)) if type(item) is tuple else item

    for operation in operations:
        g.update(new := copied(operation))
        g.temporaries.update(new.writes)
    return buffer
