"""A whole graph as plain loops, for its author to schedule."""

from collections.abc import Mapping
from dataclasses import replace

from bitlathe.analysis.accesses import Scope, accesses
from bitlathe.analysis.bounds_checks import is_inside
from bitlathe.errors import ScheduleError
from bitlathe.formats.format import F32
from bitlathe.graph.graph import Graph
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.graph.passes.inline import inline
from bitlathe.graph.scan import Scan
from bitlathe.ir.builder import Builder, nested
from bitlathe.ir.compute import Compute, without_reductions
from bitlathe.ir.expr import Buffer, Expr, Load, Reduce
from bitlathe.ir.reductions import identity
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, LoopKind, Source
from bitlathe.ir.walk import relocated, rewrite, substitute, variables, written
from bitlathe.schedule.primitives.edit import copied


def plain_loops(graph: Graph, sources: Mapping[Buffer, Source | None]) -> Block:
    body: Block = ()
    for each in _inlined(graph).operations:
        if isinstance(each, Compute):
            body += _nest(each, sources.get(each.output))
        else:
            loops = _steps(each) if isinstance(each, Scan) else each.loops()
            assert loops is not None, f"a traced function makes no {type(each).__name__}"
            body += copied(loops)
    temporaries = [buffer for buffer in written(*body) if buffer in graph.temporaries]
    if rounded := [buffer.format for buffer in temporaries if buffer.format not in (None, F32)]:
        raise ScheduleError(f"activations that are rounded to {rounded[0]} have no plain loops. Leave them as f32.")
    plain = {buffer: replace(buffer, format=None) for buffer in temporaries}
    return simplify(relocated((*map(Allocate, temporaries), *body), plain))


def _steps(scan: Scan) -> Block:
    k, (rows,), initial = Builder(), scan.before.shape, scan.initial
    assert isinstance(initial, Expr), "a traced function keeps no state from call to call"

    def each_row(place: Load, value: Expr, step: Expr) -> None:
        for row in k.serial(rows if scan.row in variables(place) else 1, "row"):
            own_place, own_value = substitute((place, value), {scan.row: row, scan.step: step})
            k.store(own_place, without_reductions(k, own_value))

    k.add(Allocate(scan.before))
    k.add(Allocate(scan.after))
    each_row(scan.before[scan.row], initial, scan.start)
    for at in k.serial(scan.end - scan.start, "step"):
        for place, value in (
            (scan.after[scan.row], scan.update),
            (scan.place, scan.value),
            (scan.before[scan.row], scan.after[scan.row]),
        ):
            each_row(place, value, scan.start + at)
    return nested(zip(scan.axes, scan.shape, strict=True), LoopKind.SERIAL, k.block())


def _inlined(graph: Graph) -> Graph:
    """An array that may be read out of bounds stays an array, so that such a read can be caught."""
    nests = (stmt for each in graph.computes for stmt in _nest(each, None))
    found = (access for access in accesses(tuple(nests), Scope()) if access.place.buffer in graph.temporaries)
    checked = {access.place.buffer for access in found if not is_inside(access.place, access.scope)}
    return inline(eliminate_dead_code(replace(graph, temporaries=graph.temporaries - checked)))


def _nest(definition: Compute, source: Source | None) -> Block:
    """Where the value is a reduction and no more, it gathers in its own place."""
    k, place, value, loops = Builder(), definition.place, definition.value, []
    if isinstance(value, Reduce):
        op, inner = value.op, Builder()
        k.store(place, identity(op, place.dtype))
        while isinstance(value, Reduce) and value.op is op:
            loops.append((value.axis, value.extent))
            value = value.body
        inner.store(place, without_reductions(inner, value), op)
        body = k.block() + nested(loops, LoopKind.SERIAL, inner.block())
    else:
        k.store(place, without_reductions(k, value))
        body = k.block()
    nest = copied(nested(zip(definition.axes, definition.shape, strict=True), LoopKind.SERIAL, body))
    return rewrite(nest, statement=lambda stmt: stmt.written_at(source))
