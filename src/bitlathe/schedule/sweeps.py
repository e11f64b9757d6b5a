"""The parts of a user's kernel: its nests of parallel loops, and its *sweeps*, which store to a whole block."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from bitlathe.ir.builder import counter, nested
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Binary, Expr, Op, Reduce, Var, binary, fma, lift, maximum, unflatten
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Block, For, If, Let, LoopKind, Source, Stmt, Store, While
from bitlathe.ir.walk import rewrite, variables, walk, written


def directly_nested(body: Block, kind: LoopKind) -> tuple[list[For], Block]:
    loops = []
    while len(body) == 1 and isinstance(loop := body[0], For) and loop.kind is kind:
        loops.append(loop)
        body = loop.body
    return loops, body


def outermost(body: Block, kind: LoopKind) -> list[For]:
    """The first loop of each nest of that kind."""
    loops = [node for node in walk(*body) if isinstance(node, For) and node.kind is kind]
    inner = {stmt for loop in loops for stmt in loop.body}
    return [loop for loop in loops if loop not in inner]


def numbered(loops: list[For]) -> tuple[Var, Expr, Block]:
    """Directly nested loops as one: its variable, its extent, and what gives theirs their values."""
    shape = tuple(simplify(maximum(loop.extent, 0)) for loop in loops)
    number = counter("number", count := math.prod(shape, start=lift(1)))
    return number, count, tuple(map(Let, (loop.var for loop in loops), unflatten(number, shape)))


def definition_of(sweep: For) -> Compute:
    loops, (store,) = directly_nested((sweep,), LoopKind.BLOCK)
    assert isinstance(store, Store)
    value = store.value if store.combine is None else binary(store.combine, store.place, store.value)
    return Compute(tuple(loop.var for loop in loops), tuple(loop.extent for loop in loops), store.place, value)


def sweep_of(definition: Compute, source: Source | None = None) -> For:
    store = Store(definition.place, definition.value, source=source)
    (sweep,) = nested(definition.domain.items(), LoopKind.BLOCK, (store,), source)
    assert isinstance(sweep, For)
    return sweep


def terms_of(store: Store, loops: Mapping[Var, Expr]) -> Compute:
    """What loops around a store give each of its places. A loop that does not move the place becomes a reduction."""
    axes, value = {var: loops[var] for var in loops if var in variables(store.place)}, store.value
    for var in reversed([var for var in loops if var not in axes]):
        assert store.combine
        value = Reduce(store.combine, var, loops[var], value)
    return Compute(tuple(axes), tuple(axes.values()), store.place, value)


def contracted(stmt: Stmt) -> Stmt:
    """`place += a * b` rounds once, where the target can."""
    match stmt:
        case Store(place, Binary(Op.MUL, a, b), Op.ADD) if place.dtype.is_float:
            return Store(place, fma(a, b, place), source=stmt.source)
    return stmt


def with_blocks(body: Block, change: Callable[[Block], Block]) -> Block:
    """Apply `change` to each list of statements, the innermost first."""

    def changed(stmt: Stmt) -> Stmt:
        if isinstance(stmt, If):
            blocks = {"then": change(stmt.then), "otherwise": change(stmt.otherwise)}
        else:
            blocks = {"body": change(stmt.body)} if isinstance(stmt, For | While) else {}
        is_same = all(block == getattr(stmt, name) for name, block in blocks.items())
        return stmt if is_same else replace(stmt, **blocks)  # type: ignore[type-var]

    return change(rewrite(body, statement=changed))


def with_sweeps(block: Block, lower: Callable[[For], Block]) -> Block:
    """Replace each sweep by what `lower` makes of it."""
    sweeps = set(outermost(block, LoopKind.BLOCK))

    def lowered(stmt: Stmt) -> Stmt | Block:
        if not (stmt in sweeps and isinstance(stmt, For)):
            return stmt
        return lower(stmt) if written(stmt) else ()  # Nothing is left of a store to an empty block.

    return rewrite(block, statement=lowered)
