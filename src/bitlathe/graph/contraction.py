"""A contraction: a batch of matrix products with its epilogue, which every back end has a template for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from bitlathe.analysis.access_patterns import Sizes, accesses_of, array_name, at_sizes, needed_once
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import unit_vector
from bitlathe.decode.activations import Activations
from bitlathe.decode.operands import Operand
from bitlathe.graph.runs import SortIntoRuns
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.expr import Buffer, Expr, Index, Load, Var, ceil_div, lift, minimum, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.loops import Loops
from bitlathe.ir.types import DType, i64
from bitlathe.ir.walk import Tree, loads, substitute


@dataclass(frozen=True, slots=True)
class Epilogue(Composite):
    """What becomes of a `total`. If it is `encoded` for another contraction, `place` is among those values.

    One that has a `section` of the product's columns takes them in runs of `section.step`. The loop over the columns
    then counts those runs, `total` is a run's first, and `neighbours` are its others.
    """

    total: Var
    place: Load
    value: Expr
    encoded: Activations | None = None
    section: range | None = None
    neighbours: tuple[Var, ...] = ()

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.encoded.planes if self.encoded else (self.place.buffer,)

    def mapped(self, function: Callable[[tuple[Load, Expr]], tuple[Load, Expr]]) -> "Epilogue":
        place, value = function((self.place, self.value))
        return replace(self, place=place, value=value)

    @property
    def granule(self) -> int:
        """The columns that one task must finish together, to rotate them and find their scale."""
        return self.encoded.layout.granule if self.encoded else 1


@dataclass(frozen=True, slots=True)
class Ragged(Composite):
    """How many of a grouped product's rows each batch has."""

    rows: Expr  # The rows of one batch, read from memory. There may be none.
    batches: Expr  # How many batches have any rows, read from memory. Those come first.
    total: Expr  # The rows of all batches together.
    weights: int  # How many weights the batches pick among.

    def evenly(self, size: Callable[[Expr], int]) -> tuple[int, int]:
        """The batches that have rows, and the rows of each, if those are spread evenly."""
        batches = min(self.weights, total := size(self.total))
        return batches, ceil_div(total, batches)


@dataclass(frozen=True, slots=True)
class Contraction(Composite):
    """`epilogue(sum(x * w))`. Only x moves with the rows, and only w with the columns."""

    batch: Loops
    rows: Loops
    columns: Loops
    depth: Loops
    x: Operand
    w: Operand
    epilogue: Epilogue
    ragged: Ragged | None = None  # If so, the extent of `rows` is only a limit.
    more_epilogues: tuple[Epilogue, ...] = ()  # For the other sections of its columns, if the first has one.

    @property
    def name(self) -> str:
        result = self.writes[0].name.removesuffix(".values")
        return f"{result}, from {self.w.name}" if self.w.name else result

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for epilogue in self.epilogues for buffer in epilogue.writes))

    @property
    def epilogues(self) -> tuple[Epilogue, ...]:
        return self.epilogue, *self.more_epilogues

    @property
    def loops(self) -> tuple[Loops, Loops, Loops, Loops]:
        return self.batch, self.rows, self.columns, self.depth

    @property
    def dtype(self) -> DType:
        """The type in which products are summed."""
        return self.epilogue.total.dtype

    @property
    def length(self) -> Expr:
        """The steps of a sum, with the padding of encoded rows."""
        layout = self.x.layout
        return math.prod(self.depth.extents[:-1], start=lift(layout.columns)) if layout else self.depth.size

    @property
    def segment(self) -> int | None:
        """The length of the partial sums that are scaled, if any are."""
        return layout.segment if (layout := self.x.layout) and layout.scales_sums else None

    @property
    def can_transpose(self) -> bool:
        """Whether neither factor is stored for its side of an instruction, and all batches have the same rows."""
        return not (self.x.layout or self.w.decoder or self.ragged)

    @property
    def has_fixed_rows(self) -> bool:
        return self.rows.is_static and not self.ragged

    def rows_in(self, batch: Expr) -> Expr:
        return self.bind(self.ragged.rows, batch) if self.ragged else self.rows.size

    def transposed(self) -> "Contraction":
        return replace(self, rows=self.columns, columns=self.rows, x=self.w, w=self.x)

    def in_runs(self, runs: SortIntoRuns) -> "Contraction":
        """With a batch for each run of rows that pick the same weight."""
        (sorted_row,), (count,) = self.rows.variables, runs.run_keys.shape
        run, row = loop_variable("run", count), loop_variable(sorted_row.name, runs.longest)
        start, end = (runs.starts[at].cast(i64) for at in (run, run + 1))

        def in_run(tree: Tree) -> Tree:
            return substitute(substitute(tree, {runs.keys[sorted_row]: runs.run_keys[run]}), {sorted_row: start + row})

        return replace(
            self,
            batch=Loops((run,), (count,)),
            rows=Loops((row,), (runs.longest,)),
            x=self.x.mapped(in_run),
            w=self.w.mapped(in_run),
            epilogue=self.epilogue.mapped(in_run),
            more_epilogues=tuple(each.mapped(in_run) for each in self.more_epilogues),
            ragged=Ragged(end - start, minimum(runs.used[0].cast(i64), count), self.rows.size, runs.count),
        )

    def bind(self, tree: Tree, batch: Index, row: Index = 0, column: Index = 0, step: Index = 0) -> Tree:
        """An expression of the loops, at one point of the product."""
        points = (loops.at(lift(index)) for loops, index in zip(self.loops, (batch, row, column, step), strict=True))
        return substitute(tree, {var: index for point in points for var, index in point.items()})

    def nest(self, sizes: Sizes, exact: bool = False) -> Nest:
        """The result, x and w are its first accesses. If `exact`, nothing in it may overstate a lower bound."""
        loops = [var for group in self.loops for var in group.variables]
        extents = [at_sizes(extent, sizes) for group in self.loops for extent in group.extents]
        if self.ragged:
            extents[:2] = self.ragged.evenly(partial(at_sizes, sizes=sizes))
        if self.x.layout and not exact:
            extents[-1] = self.x.layout.columns
        output, *others = self._epilogue_accesses(loops, exact)
        x, *more_x = self.x.accesses(loops, self.batch + self.rows + self.depth, exact)
        w, *more_w = self.w.accesses(loops, self.batch + self.columns + self.depth, exact)
        accesses = output, x, w, *needed_once([*more_x, *more_w, *others])
        return Nest(tuple(var.name for var in loops), tuple(extents), accesses)

    def _epilogue_accesses(self, loops: list[Var], exact: bool) -> list[Access]:
        """The result comes first. Sections count as one, with the bits that they store for a column on average."""
        place = self.epilogue.place
        if self.epilogue.section is None:
            return accesses_of(loops, [place, *loads(self.epilogue.value, *place.indices)], place, exact)
        bits = sum(len(each.section or ()) * each.place.dtype.bits for each in self.epilogues)
        moving = (unit_vector(at, len(loops)) for at, var in enumerate(loops) if var not in self.depth.variables)
        return [Access(array_name(place.buffer), tuple(moving), bits / static(self.columns.size), writes=True)]
