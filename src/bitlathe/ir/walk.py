"""Generic traversal and rewriting, driven by the nodes' own fields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from bitlathe.ir.expr import Address, Atomic, Buffer, Call, Expr, Load, Node, Var
from bitlathe.ir.stmt import Allocate, Block, Kernel, Stmt, Store

Tree = TypeVar("Tree", bound=Node | Kernel | tuple[Any, ...])


def walk(*roots: Node) -> Iterator[Node]:
    """Every distinct node under `roots`, parents first."""
    seen: set[Node] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending.extend(node.children[::-1])


def loads(*roots: Node) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]


def variables(*roots: Node) -> set[Var]:
    return {node for node in walk(*roots) if isinstance(node, Var)}


def allocated(*roots: Node) -> list[Buffer]:
    return [node.buffer for node in walk(*roots) if isinstance(node, Allocate)]


def written(*roots: Node) -> list[Buffer]:
    stores = (node for node in walk(*roots) if isinstance(node, Store))
    places = (place for store in stores for place in (atomic_element(store), store.place) if place is not None)
    return [*dict.fromkeys(place.buffer for place in places)]


def atomic_element(stmt: Stmt) -> Load | None:
    """The element that a statement updates atomically, if it does."""
    match stmt:
        case Store(_, Call(Atomic(), (Address(element), *_))):
            return element
    return None


def rewrite(
    tree: Tree,
    expression: Callable[[Expr], Expr] = lambda expr: expr,
    statement: Callable[[Stmt], Stmt | Block] = lambda stmt: stmt,
) -> Tree:
    """Rebuild `tree` from the leaves up. A statement may be replaced by a block, which is spliced in its place."""
    result: Tree = _Rewriter(expression, statement, {}).visit(tree)
    return result


@dataclass(slots=True)
class _Rewriter:
    """A class, since closures that call each other would leave a cycle for the collector after every rewrite."""

    expression: Callable[[Expr], Expr]
    statement: Callable[[Stmt], Stmt | Block]
    done: dict[Expr, Expr]

    def expr(self, expr: Expr) -> Expr:
        new = self.done.get(expr)
        if new is None:
            is_same = not expr.children or tuple(map(self.expr, expr.children)) == expr.children
            new = self.done[expr] = self.expression(expr if is_same else type(expr)(*map(self.visit, expr.fields)))
        return new

    def visit(self, item: Any) -> Any:
        if isinstance(item, Expr):
            return self.expr(item)
        if isinstance(item, tuple):
            items: list[Any] = []
            for each in item:
                new = self.visit(each)
                items += new if isinstance(new, tuple) and isinstance(each, Stmt) else (new,)
            return tuple(items)
        if isinstance(item, Stmt):
            fields = tuple(map(self.visit, item.fields)) if item.children else item.fields
            return self.statement(item if fields == item.fields else type(item)(*fields))
        return replace(item, body=self.visit(item.body)) if isinstance(item, Kernel) else item


def substitute(tree: Tree, values: Mapping[Any, Expr]) -> Tree:
    return rewrite(tree, lambda expr: values.get(expr, expr))


def relocated(
    tree: Tree,
    buffers: Mapping[Buffer, Buffer],
    indices: Callable[[Load], tuple[Expr, ...]] = lambda access: access.indices,
) -> Tree:
    """Redirect the accesses and allocations of some buffers to others, with the `indices` that each access takes."""
    return rewrite(
        tree,
        lambda e: Load(buffers[e.buffer], indices(e), e.mask) if isinstance(e, Load) and e.buffer in buffers else e,
        lambda s: replace(s, buffer=buffers[s.buffer]) if isinstance(s, Allocate) and s.buffer in buffers else s,
    )


def applied(tree: Tree, parameters: Sequence[Var], arguments: Sequence[Expr]) -> Tree:
    return substitute(tree, dict(zip(parameters, arguments, strict=True)))


def masked(tree: Tree, mask: Expr) -> Tree:
    """Keep the vector loads and stores under `tree` from touching memory in the lanes where `mask` is false."""

    def add_mask(expr: Expr) -> Expr:
        if isinstance(expr, Load) and any(index.lanes > 1 for index in expr.indices):
            return Load(expr.buffer, expr.indices, mask if expr.mask is None else expr.mask & mask)
        return expr

    return rewrite(tree, add_mask)
