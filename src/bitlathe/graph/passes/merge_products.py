"""Make one product of those that share an input, with its columns in the order in which their readers take them.

    gate = x @ G.T                          both = x @ W.T, where W's rows are G[0], U[0], G[1], U[1], ...
    up = x @ U.T                 becomes
    y = silu(gate) * up                     y[n] = silu(both[2n]) * both[2n + 1]

Each elementwise reader gets a *section* of the columns, in which those that it needs together are neighbours. So one
thread holds them, and every reader can be an epilogue. A reader that takes each pair of columns twice, as RoPE does,
is first cut in two. The columns that any other reader needs are copied to where they were.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Final

import numpy as np

from bitlathe.formats.rows import by_rows
from bitlathe.formats.stacked import STRIP
from bitlathe.graph.backend import Backend
from bitlathe.graph.fusion.contractions import Match, as_epilogue, match_contraction
from bitlathe.graph.graph import Graph, readers_of, whole_results
from bitlathe.graph.passes.constants import Stages
from bitlathe.graph.sections import Indices, Section, section_of
from bitlathe.ir.affine import Sum, bounds
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Buffer, Expr, Load, Var, lift, maximum, minimum, select, static
from bitlathe.ir.functions import where
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32
from bitlathe.ir.walk import applied, loads, substitute

_MOST_MERGED: Final = 8  # Each brings an epilogue of its own, and so more code.


@dataclass(frozen=True, eq=False, kw_only=True)
class MergedWeight(Buffer):
    """A weight that is made of other weights' rows. It is packed in their place, straight from their sources."""

    parts: tuple[Buffer, ...]
    rows: Indices  # For each of its own, the number of that row among all of the parts', laid end to end.


def merge_products(stages: Stages, backend: Backend, any_weight: bool) -> Graph:
    """The late graph, with products merged if their weights are packed from constants, or else for `any_weight`.

    A weight that the caller has packed already is left alone, since merging it would make a second copy.
    """
    graph, sources = stages.late, stages.weights
    if not backend.section_lanes:
        return graph
    merger, families = _Merger(graph, sources, backend.section_lanes), defaultdict[object, list[Match]](list)
    for operation in graph.computes:
        found = match_contraction(operation, graph) if any(buffer.format for buffer in operation.reads) else None
        found = backend.accept(found) if found and (any_weight or found.weight in sources) else None
        if found and (key := merger.family_of(found)):
            families[key].append(found)
    changes: dict[int, list[Operation]] = {}
    for family in families.values():
        for start in range(0, len(family), _MOST_MERGED):
            changes |= merger.merged(family[start : start + _MOST_MERGED])
    operations = graph.with_changes(changes).operations
    written = {buffer for operation in operations for buffer in operation.writes}
    return Graph(operations, (graph.temporaries | merger.temporaries) & written)


class _Merger:
    def __init__(self, graph: Graph, sources: dict[Buffer, Compute], lanes: int) -> None:
        self.graph, self.sources, self.lanes = graph, sources, lanes
        self.readers, self.whole = readers_of(graph), whole_results(graph)
        self.positions = {id(operation): at for at, operation in enumerate(graph.operations)}
        self.axes, self.temporaries = defaultdict[int, Var](lambda: Var("axis")), set[Buffer]()

    def family_of(self, found: Match) -> object:
        """What products that can be merged have in common. None if this one cannot be."""
        product, weight = found.definition, found.weight
        if not (weight and weight.format and found.converted is not None):
            return None
        is_private = product.output in self.whole and len(self.readers[weight]) == 1
        if not is_private or found.columns.variables != product.axes[-1:] or not (stack := _Stack.of(found)):
            return None
        if weight in self.sources and (weight.format != by_rows(weight.format) or stack.count > 1):
            return None  # It is quantised later, when rows that share a scale must still be together.
        loops = *product.axes[:-1], *found.depth.variables
        factors = applied((found.converted, stack.picked), loops, [self.axes[at] for at in range(len(loops))])
        return *factors, *product.shape[:-1], found.depth.size, weight.format, stack.count, weight in self.sources

    def merged(self, family: list[Match]) -> dict[int, list[Operation]]:
        """What becomes of each operation that changes, by its identity. All their work is done where the first was."""
        first = self.positions[id(family[0].definition)]
        family = [found for found in family if self.can_move(found.definition, first)]
        products = [found.definition for found in family]
        finishers = {each.output: only for each in products if (only := self.finisher(each, first))}
        results = [finishers.get(each.output) or replace(each, value=each.place) for each in products]
        passed = {id(operation) for operation in (*products, *finishers.values())}
        readers = {id(reader): reader for each in results for reader in self.readers[each.output]}
        fused = {
            key: section
            for key, reader in readers.items()
            if isinstance(reader, Compute)
            and reader.output not in reader.reads
            and self.can_move(reader, first, passed)
            and (section := section_of(_through(results, reader), products, self.lanes))
        }
        while True:  # A column is computed once, so a reader that shares one with another reads it from memory.
            others = [reader for key, reader in readers.items() if key not in fused]
            sections = [*self.copies(results, others, products), *fused.values()]
            uses = np.bincount(np.concatenate([section.columns.ravel() for section in sections]))
            alone = {key: section for key, section in fused.items() if (uses[section.columns] == 1).all()}
            if len(alone) == len(fused):
                break
            fused = alone

        if len(family) == len(sections) == sections[0].width == 1:
            return {}
        kept = [found for found in family if not self.loses_epilogue(found.definition, {*fused, *passed})]
        if len(kept) < len(family):
            return self.merged(kept) if kept else {}
        return {key: [] for key in (*passed, *fused)} | {id(products[0]): self.built(family, sections)}

    def can_move(self, operation: Operation, first: int, passed: Collection[int] = ()) -> bool:
        """Whether it can run at the earlier position `first`. It may read what the `passed` operations write."""
        touched, written = {*operation.reads, *operation.writes}, {*operation.writes}
        return all(
            written.isdisjoint(each.reads) and (id(each) in passed or touched.isdisjoint(each.writes))
            for each in self.graph.operations[first : self.positions[id(operation)]]
        )

    def finisher(self, product: Compute, first: int) -> Compute | None:
        """A product's only reader, if that just changes each element in its place, as adding a bias does."""
        match self.readers[product.output]:
            case [Compute() as only] if only.output in self.whole and only.shape == product.shape and not only.reduces:
                accesses = [access for access in loads(only.value) if access.buffer is product.output]
                if accesses == [product.output[only.axes]] and self.can_move(only, first, [id(product)]):
                    return only
        return None

    def copies(self, results: list[Compute], readers: list[Operation], products: list[Compute]) -> list[Section]:
        """Sections that store as much of each result as the `readers` may take."""
        parts = filter(None, (_needed_part(result, readers) for result in results))
        sections = [section_of(part, products, self.lanes) for part in parts]
        assert all(sections), "a copy takes each of its columns once"
        return [*filter(None, sections)]

    def loses_epilogue(self, product: Compute, taken: Collection[int]) -> bool:
        """Whether a product would by itself take a reader that the merged one does not."""
        match self.readers[product.output]:
            case [Compute() as only] if id(only) not in taken:
                return as_epilogue(only, product) is not None
        return False

    def built(self, family: Sequence[Match], sections: Sequence[Section]) -> list[Operation]:
        """The merged product and its readers. Each section is whole vectors, so its last column may be repeated."""
        runs = [np.pad(each.columns.ravel(), (0, -each.columns.size % self.lanes), "edge") for each in sections]
        *starts, end = accumulate(map(len, runs), initial=0)
        found, stack = family[0], _Stack.of(family[0])
        assert stack
        columns = np.pad(np.concatenate(runs), (0, -end % STRIP if stack.count > 1 else 0), "edge")
        weight, axes = _merged_weight(family, columns, stack.count), found.definition.axes
        w = weight[simplify(stack.picked * len(columns) + axes[-1]), found.depth.position]
        value, shape = replace(found, w=w).rebuilt().value, (*found.definition.shape[:-1], lift(end))
        product = compute("products", shape, lambda *point: applied(value, axes, point), [axis.name for axis in axes])
        self.temporaries.add(product.output)
        placed = [*zip(sections, starts, strict=True)]
        if found.weight in self.sources:
            parts = {each.definition.output: self.sources.pop(each.weight) for each in family if each.weight}
            self.sources[weight] = _merged_source(weight, parts, placed)
        return [product, *(piece for section, start in placed for piece in section.reading(product.output, start))]


@dataclass(frozen=True, slots=True)
class _Stack:
    """The matrices that a product's weight holds at equal intervals, as experts' do. An ordinary weight has one."""

    count: int
    picked: Expr  # The one that the product reads.

    @staticmethod
    def of(found: Match) -> "_Stack | None":
        assert found.weight
        first, rows = Sum.of(found.first_row), found.weight.extents[0]
        (picked, interval), *others = first.terms.items() or [(lift(0), rows)]
        is_regular = not (others or first.constant) and 0 < static(found.columns.size) <= interval
        return _Stack(rows // interval, picked) if is_regular and rows % interval == 0 else None


def _through(results: Sequence[Compute], reader: Compute) -> Compute:
    """A reader of the `results` as a reader of the products that they come from."""
    by_buffer = {result.output: result for result in results}

    def computed(load: Load) -> Expr:
        if (result := by_buffer.get(load.buffer)) is None:
            return load
        value = result.at(*load.indices)[1]
        return value if load.mask is None else where(load.mask, value)

    return reader.with_loads(computed)


def _needed_part(result: Compute, readers: Sequence[Operation]) -> Compute | None:
    """`result` over the range of its columns that the `readers` may take, unless that is empty."""
    last = static(result.shape[-1]) - 1
    accesses = (a for reader in readers for a in loads(*reader.expressions) if a.buffer is result.output)
    ends = [end for access in accesses for end in bounds(simplify(access.indices[-1]))]
    if any(result.output in reader.pinned for reader in readers):
        ends += 0, last
    if not ends:
        return None
    low, high = (int(min(max(end, 0), last)) for end in (min(ends), max(ends)))
    rows, column = result.axes[:-1], loop_variable("column", high + 1 - low)
    return Compute((*rows, column), (*result.shape[:-1], lift(high + 1 - low)), *result.at(*rows, column + low))


def _merged_weight(family: Sequence[Match], columns: Indices, matrices: int) -> MergedWeight:
    """The weight of those `columns` of the products, for each of the matrices that their weights stack."""
    parts, widths = [each.weight for each in family if each.weight], [static(each.columns.size) for each in family]
    ends = pairwise(accumulate((part.extents[0] for part in parts), initial=0))
    stacks = [np.arange(*own).reshape(matrices, -1)[:, :width] for own, width in zip(ends, widths, strict=True)]
    rows, format = np.hstack(stacks)[:, columns].ravel(), parts[0].format
    assert format
    name, shape = " + ".join(part.name for part in parts), (lift(len(rows)), parts[0].shape[1])
    return MergedWeight(name, f32, shape, format=by_rows(format), parts=tuple(parts), rows=rows)


def _merged_source(weight: Buffer, parts: Mapping[Buffer, Compute], placed: Sequence[tuple[Section, int]]) -> Compute:
    """What is packed for a merged weight, from what would have been packed for each of its products."""
    shape = lift(1), *weight.shape
    batch, row, column = axes = tuple(map(loop_variable, "bnk", shape))
    value = lift(0, f32)
    for section, start in placed:
        step = section.steps.at(minimum(maximum(row - start, 0) // section.width, section.steps.size - 1))
        for lane, access in {lane: access for access, lane in section.lanes.items()}.items():
            _, own = parts[access.buffer].at(batch, substitute(access.indices[-1], step), column)
            value = select((row >= start) & (row % section.width).equals(lane), own, value)
    return Compute(axes, shape, weight[row, column], value)
