"""Writes to part of an input, as to a static KV cache, which need not copy the rest of it.

AOTAutograd makes each write a new tensor, and afterwards copies the last into the input. If nothing else reads an
earlier version, the writes go straight to the input instead. That last copy is then of a tensor to itself, and is free.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, Final

from torch.fx import Node

from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.ir.compute import Compute, scatter
from bitlathe.ir.expr import Buffer, Expr, Load, select
from bitlathe.ir.stmt import For, If, Store
from bitlathe.ir.walk import rewrite, walk
from bitlathe.torch.operators.scalars import converted
from bitlathe.torch.operators.table import RULES, Site, aten

_VIEWS: Final = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_AT_INDICES: Final = ("index_put", "index_copy", "index_add", "index_fill", "scatter", "scatter_add", "scatter_reduce")

Writes = dict[Node, bool]  # False for a node that only puts back a view, whose own writes were in place.


class NotInPlace(Exception):
    """Lowering has found that this node needs its copy after all."""


def writes_between(base: Node, result: Node, among: Collection[Node]) -> Writes:
    """The nodes that make `result` of the input `base`, if they are all `among` these and can work in place."""
    writes = _chain(result, (base,)) or {}

    def is_unread(version: Node) -> bool:
        return all(
            is_unread(user)
            if user.target in _VIEWS.values()
            else user.target in (aten.sym_size.int, aten.sym_stride.int)
            or ((user in writes or user.target is aten.copy.default) and version not in _read_by(user, writes))
            for user in version.users
        )

    is_private = all(map(is_unread, {base, *writes} - {result}))
    return writes if is_private and all(node in among for node in writes) else {}


def _chain(node: Node, start: tuple[Any, ...]) -> Writes | None:
    if _path(node) == start:
        return {}
    is_write = node.target in _VIEWS or getattr(node.target, "_opname", None) in _AT_INDICES
    if not is_write or (earlier := _chain(node.args[0], start)) is None:
        return None
    inner = (
        _chain(node.args[1], (*_path(node.args[0]), _VIEWS[node.target], node.args[2:]))
        if node.target in _VIEWS
        else None
    )
    return earlier | (inner or {}) | {node: not inner}


def _path(node: Node) -> tuple[Any, ...]:
    """Equal for two nodes that are the same view of one tensor."""
    return (*_path(node.args[0]), node.target, node.args[1:]) if node.target in _VIEWS.values() else (node,)


def _read_by(node: Node, writes: Writes) -> Iterator[Any]:
    for argument in node.args[1 if writes.get(node, True) else 2 :]:
        yield from argument if isinstance(argument, list | tuple) else [argument]


def write_in_place(site: Site, x: Buffer, *arguments: Any) -> bool:
    """Lower a write to the memory of `x`. After any fault it writes nothing. True if it is not idempotent."""
    g, first = site.g, len(site.g.operations)
    if view := _VIEWS.get(site.node.target):
        part, fault = arguments[0], site.faulted()
        window = RULES[view](replace(site, results=[replace(part, dtype=x.dtype)]), x, *arguments[1:])
        assert isinstance(window, Buffer)

        def element(*point: Expr) -> Expr:
            new = converted(part[point], x.dtype)
            return select(fault[()], _in_memory(g, window[point]), new) if fault else new

        g.update(scatter(part.shape, lambda *point: _in_memory(g, window[point]), element))
        return False
    result = RULES[site.node.target](site, x, *arguments)
    writers = [each for each in g.operations[first:] if result in each.writes]
    if not writers or not isinstance(copy := writers[0], Compute) or copy.value is not x[copy.axes]:
        raise NotInPlace(site.node)
    g.operations[first:] = [each for each in g.operations[first:] if result not in each.writes]
    fault, combines = site.faulted(), False
    for call in writers[1:]:
        assert isinstance(call, KernelCall)
        body = rewrite(
            call.body, lambda e: _in_memory(g, x[e.indices]) if isinstance(e, Load) and e.buffer is result else e
        )
        (tasks,) = body
        assert isinstance(tasks, For)
        g.update(replace(call, body=(replace(tasks, body=(If(~fault[()], tasks.body),)),) if fault else body))
        combines |= any(isinstance(node, Store) and node.combine for node in walk(*body))
    return combines


def _in_memory(g: Graph, element: Load) -> Load:
    """The input's own element, for one of a view of it."""
    if element.buffer not in g.temporaries:
        return element
    view = next(each for each in reversed(g.operations) if element.buffer in each.writes)
    assert isinstance(view, Compute)
    source = view.at(*element.indices)[1]
    assert isinstance(source, Load)
    return _in_memory(g, source)
