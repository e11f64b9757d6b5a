"""Fuse elementwise work into what reads it, as a prologue, wherever that repeats no arithmetic that matters."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from bitlathe.analysis.access_patterns import nominal, operations
from bitlathe.graph.graph import Graph, whole_results, writers_of
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Binary, Buffer, Cast, Expr, Load, Op, Reduce, Select, Var, lift
from bitlathe.ir.functions import where
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import recombined
from bitlathe.ir.types import i8
from bitlathe.ir.walk import loads, rewrite, substitute, variables, walk

_MOST_NODES: Final = 300  # Passes recurse through an expression, so a long chain is cut.
_FREE_OPERATIONS: Final = 4  # So few cost no more than a load from memory.


def inline(graph: Graph) -> Graph:
    """From the last operation to the first, so that each is judged by the readers that it will really have."""
    program, readers, writers = list(graph.operations), defaultdict[Buffer, set[int]](set), writers_of(graph)

    whole = whole_results(graph)
    for position, producer in reversed(list(enumerate(program))):
        sources = producer.reads
        if isinstance(producer, Compute) and (output := producer.output) in whole and not producer.reduces:
            # A read must not be moved past an update of its buffer.
            update = min((at for source in sources for at in writers[source] if at > position), default=math.inf)
            is_shared = len(readers[output]) > 1
            for at in [at for at in readers[output] if at < update]:
                if fused := _fused(producer, program[at], is_shared):
                    program[at] = fused
                    for source in sources:
                        readers[source].add(at)
                    if output not in fused.reads:
                        readers[output].remove(at)
        is_live = producer.has_effects or any(
            readers[each] or each not in graph.temporaries for each in producer.writes
        )
        for source in sources if is_live else ():
            readers[source].add(position)
    return eliminate_dead_code(replace(graph, operations=program))


def _fused(producer: Compute, reader: Operation, is_shared: bool) -> Operation | None:
    value, *others = reader.expressions or [lift(0)]
    accesses = [access for access in loads(value) if access.buffer is producer.output]
    if not accesses:
        return None
    if not _is_view(producer):
        is_once = not is_shared and len(accesses) == 1 and _takes_each_once(reader, accesses[0])
        if not (is_once or _is_free(producer, reader)) or _weight(producer.value, value) > _MOST_NODES:
            return None
    while accesses:  # One of them may lie in another's subscript.
        access = accesses[0]
        body = recombined(producer.at(*access.indices)[1])
        value = substitute(value, {access: body if access.mask is None else where(access.mask, body)})
        value = value if access.mask is None else _chosen_once(value, access.mask)
        accesses = [access for access in loads(value) if access.buffer is producer.output]
    return reader.with_expressions((value, *others))


def _chosen_once(value: Expr, condition: Expr) -> Expr:
    """Inside a choice by the condition, there is no need for another."""

    def assumed(expr: Expr) -> Expr:
        return expr.if_true if isinstance(expr, Select) and expr.condition is condition else expr

    def outermost(expr: Expr) -> Expr:
        if isinstance(expr, Select) and expr.condition is condition:
            return Select(condition, rewrite(expr.if_true, assumed), expr.if_false)
        return expr

    return rewrite(value, outermost)


def _is_view(definition: Compute) -> bool:
    """Whether it only renames elements, with no table of indices and nothing to decode.

    Widening bytes counts, since a product that sees them can take an integer instruction.
    """
    value = definition.value
    value = value.source if isinstance(value, Cast) and value.source.dtype == i8 else value
    return isinstance(value, Load) and value.mask is None and not value.buffer.format and loads(value) == [value]


def _is_free(producer: Compute, reader: Operation) -> bool:
    """Whether it is made from its indices alone, and cheaply. A product's inner loop has no room even for that."""
    terms = (node.body for node in walk(*reader.expressions) if isinstance(node, Reduce) and node.op is Op.ADD)
    is_product = any(isinstance(term, Binary) and term.op is Op.MUL for term in terms)
    is_cheap = not loads(producer.value) and operations(producer.value) <= _FREE_OPERATIONS
    return is_cheap and not (is_product and variables(producer.value))


def _takes_each_once(reader: Operation, access: Load) -> bool:
    """Whether no element is read twice. One is if the subscripts lack a loop, or overlap as a window's do."""
    loops = dict(reader.domain) | dict(_reductions_around(access, reader.expressions[0]))
    running = {var for var, extent in loops.items() if extent is not lift(1)}
    steps, elements = (math.prod(map(nominal, extents)) for extents in (loops.values(), access.buffer.shape))
    is_padding = access.mask is not None and len(loops) == len(reader.domain)  # Its border is mostly written apart.
    return running <= variables(*access.indices) and (steps <= elements or is_padding)


def _reductions_around(access: Load, value: Expr) -> Iterator[tuple[Var, Expr]]:
    return ((node.axis, node.extent) for node in walk(value) if isinstance(node, Reduce) and access in loads(node))


def _weight(*values: Expr) -> int:
    return sum(1 for _ in walk(*values)) + operations(*values)
