"""Join the kernels that work row by row, as a softmax's or a norm's do, so that a row is read from memory once."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Final

from bitlathe.analysis.access_patterns import at_sizes, step
from bitlathe.graph.backend import Backend
from bitlathe.graph.graph import Graph, readers_of
from bitlathe.graph.groups import Fused, Group, Grouped
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.compute import Compute, reductions_in
from bitlathe.ir.expr import (
    Buffer,
    Const,
    Expr,
    Interval,
    Load,
    Math,
    Memory,
    Reduce,
    Var,
    flatten,
    lift,
    minimum,
    static,
    unflatten,
)
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import recombined, simplify
from bitlathe.ir.types import i64
from bitlathe.ir.walk import loads, rewrite, substitute, variables, walk
from bitlathe.schedule.merge_loops import merge_loops
from bitlathe.schedule.reductions import suits_lanes

_LONGEST_ROW: Final = 1 << 18  # A longer one would not stay in a cache, and its kernels can use all threads.
_SYMBOLIC_LENGTH: Final = 1024


@dataclass(frozen=True, eq=False, slots=True)
class _Chain:
    """Definitions in program order. So many of the leading axes of each number its rows."""

    depths: dict[Compute, int]

    @property
    def rows(self) -> Expr:
        definition, depth = next(iter(self.depths.items()))
        return _product(definition.shape[:depth])

    @property
    def row_length(self) -> int:
        return max(_row_length(definition, depth) for definition, depth in self.depths.items())


def fuse_rows(grouped: Grouped, backend: Backend) -> Grouped:
    groups, readers = list[Group](), readers_of(grouped.graph)
    for _, neighbours in groupby(grouped.groups, lambda group: isinstance(group, Compute)):
        run = list(neighbours)
        definitions = [group for group in run if isinstance(group, Compute)]
        if len(definitions) < 2:
            groups += run
            continue
        for chain in _chains(definitions, backend):
            if len(chain.depths) > 1:
                groups.append(_fused(chain, _private(chain, grouped.graph, readers), backend))
            else:
                groups += chain.depths
    return replace(grouped, groups=groups)


def _chains(definitions: Sequence[Compute], backend: Backend) -> Iterator[_Chain]:
    """Each definition joins the chains that it must follow, or else ends them. Those that are open are independent."""
    unfinished, sources = list[_Chain](), {definition: set(definition.reads) for definition in definitions}

    def must_follow(later: Compute, earlier: Compute) -> bool:
        return earlier.output is later.output or earlier.output in sources[later] or later.output in sources[earlier]

    for definition in definitions:
        before = [chain for chain in unfinished if any(must_follow(definition, other) for other in chain.depths)]
        unfinished = [chain for chain in unfinished if chain not in before]
        members = [*(member for chain in before for member in chain.depths), definition]
        joined = _as_chain(members, backend) if before else None
        yield from () if joined else before
        unfinished.append(joined or _Chain({definition: 0}))
    yield from unfinished


def _as_chain(members: list[Compute], backend: Backend) -> _Chain | None:
    """The members as one chain, with as many rows as can be, if they may fuse and that pays."""
    *others, last = members
    if any(last.output in (other.output, *other.reads) for other in others) or last.output in last.reads:
        return None
    for depth in range(len(last.shape), 0, -1):
        rows = _product(last.shape[:depth])
        depths = {member: _depth(member, rows) for member in members}
        if all(depths.values()) and _is_row_by_row(chain := _Chain(depths)) and _is_worthwhile(chain, backend):
            return chain
    return None


def _product(extents: Sequence[Expr]) -> Expr:
    return simplify(math.prod(extents, start=lift(1)))


def _depth(definition: Compute, rows: Expr) -> int:
    return next((n for n in range(len(definition.shape), 0, -1) if _product(definition.shape[:n]) is rows), 0)


def _is_row_by_row(chain: _Chain) -> bool:
    """Whether a row of each needs only the same row of the others."""
    writers = {definition.output: definition for definition in chain.depths}
    for reader, depth in chain.depths.items():
        single = {axis: lift(0) for axis, extent in reader.domain.items() if extent is lift(1)}
        own = flatten(reader.axes[:depth], reader.shape[:depth])
        for access in loads(reader.value, *reader.place.indices):
            if writer := writers.get(access.buffer):
                leading = writer.shape[: chain.depths[writer]]
                wanted = flatten(access.indices[: len(leading)], leading)
                is_own_row = simplify(recombined(substitute(wanted - own, single))) is lift(0)
                if not is_own_row or writer.place is not writer.output[writer.axes]:
                    return False
    return True


def _is_worthwhile(chain: _Chain, backend: Backend) -> bool:
    length = chain.row_length
    is_suited = backend.should_fuse_rows(chain.rows, length, any(definition.reduces for definition in chain.depths))
    return is_suited and length <= _LONGEST_ROW and not any(_loses_vectors(*each) for each in chain.depths.items())


def _loses_vectors(definition: Compute, depth: int) -> bool:
    """Whether its vectors would have to span rows that are not evenly spaced, or rows that are interleaved."""
    reductions = [node for node in walk(definition.value) if isinstance(node, Reduce)]
    running = [axis for axis, extent in definition.domain.items() if extent is not lift(1)]
    leading = [axis for axis in running if axis in definition.axes[:depth]]
    if leading == running and not any(map(suits_lanes, reductions)) and len(merge_loops(definition).axes) > 1:
        return True
    inner = {*running[len(leading) :], *(reduction.axis for reduction in reductions)}
    accesses = (a for a in loads(definition.place, definition.value) if not inner.isdisjoint(variables(*a.indices)))
    return any(step(access, axis) == 1 for access in accesses for axis in leading)


def _row_length(definition: Compute, depth: int) -> int:
    def length(extent: Expr) -> int:
        return at_sizes(extent, {var.name: _SYMBOLIC_LENGTH for var in variables(extent)})

    def terms(value: Expr) -> int:
        return max((length(each.extent) * terms(each.body) for each in reductions_in(value)), default=1)

    return math.prod(map(length, definition.shape[depth:])) * terms(definition.value)


def _private(chain: _Chain, graph: Graph, readers: Mapping[Buffer, list[Operation]]) -> set[Buffer]:
    """The temporaries that nothing outside it reads. Grouping rewrites operations, so their results name them."""

    def is_private(buffer: Buffer) -> bool:
        inside = Counter(member.writes for member in chain.depths if buffer in member.reads)
        return buffer in graph.temporaries and inside == Counter(reader.writes for reader in readers[buffer])

    return {member.output for member in chain.depths if is_private(member.output)}


def _fused(chain: _Chain, private: set[Buffer], backend: Backend) -> Fused:
    rows, block = chain.rows, _block(chain, backend)
    start = Var("start", i64, Interval(0, static(rows) - 1 if isinstance(rows, Const) else math.inf))
    count = lift(block) if block == 1 or rows % block is lift(0) else minimum(block, rows - start)
    row, held, members = loop_variable("row", block), dict[Buffer, tuple[Buffer, int]](), list[Compute]()

    def in_scratch(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer in held:
            scratch, depth = held[expr.buffer]
            return Load(scratch, (row, *expr.indices[depth:]), expr.mask)
        return expr

    for definition, depth in chain.depths.items():
        output, axes, shape = definition.output, definition.axes[depth:], definition.shape[depth:]
        if output in private and _fits(shape, backend):
            held[output] = Buffer(output.name, output.dtype, (lift(block), *shape), Memory.SCRATCH), depth
        place, value = definition.at(*unflatten(start + row, definition.shape[:depth]), *axes)
        members.append(Compute((row, *axes), (count, *shape), *rewrite((place, value), in_scratch)))
    members = _with_functions_shared(members, block, backend)
    return Fused(rows, block, start, tuple(members), ends_short=True)


def _block(chain: _Chain, backend: Backend) -> int:
    """The rows of a task: a power of two."""
    most = max(backend.task_elements // chain.row_length, 1)
    rows = max(static(chain.rows), 1) if isinstance(chain.rows, Const) else most
    return min(1 << most.bit_length() - 1, rows)


def _fits(row: Sequence[Expr], backend: Backend) -> bool:
    """Whether a task can keep a row of this shape to itself."""
    return all(isinstance(n, Const) for n in row) and 0 < static(_product(row)) <= backend.private_elements


def _with_functions_shared(members: list[Compute], block: int, backend: Backend) -> list[Compute]:
    """A costly function that several members take of the same row, as softmax does of `exp`, is computed once."""
    columns, sites = dict[Expr, Var](), dict[Expr, list[tuple[int, Expr, Var]]]()
    for position, member in enumerate(members):
        loops = dict(zip(member.axes[1:], member.shape[1:], strict=True))
        loops |= {node.axis: node.extent for node in walk(member.value) if isinstance(node, Reduce)}
        for node in walk(member.value):
            if isinstance(node, Math) and not node.op.is_basic and not reductions_in(node):
                match [var for var in loops if var in variables(node)]:
                    case [var] if _fits([loops[var]], backend):
                        column = columns.setdefault(loops[var], loop_variable("column", loops[var]))
                        sites.setdefault(substitute(node, {var: column}), []).append((position, node, var))

    for function, uses in sites.items():
        if len(uses) > 1:
            (row, *_), (count, *_) = members[0].axes, members[0].shape
            length, column = next((n, var) for n, var in columns.items() if var in variables(function))
            shared = Buffer("shared", function.dtype, (lift(block), length), Memory.SCRATCH)
            for position, node, var in uses:
                value = substitute(members[position].value, {node: shared[row, var]})
                members[position] = replace(members[position], value=value)
            members.insert(uses[0][0], Compute((row, column), (count, length), shared[row, column], function))
            return _with_functions_shared(members, block, backend)
    return members
