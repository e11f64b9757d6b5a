"""A contraction's loops as those of batched matrix products, in each of the ways that the solver may choose."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate, pairwise
from typing import Final

from bitlathe.analysis.access_patterns import (
    Sizes,
    accesses_of,
    at_sizes,
    gathers,
    needed_once,
    operations,
    vector_cycles,
)
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import unit_vector
from bitlathe.backends.cpu.cost import cycles
from bitlathe.backends.cpu.encode import rounding_cycles
from bitlathe.backends.cpu.gemm.cost import Product, W
from bitlathe.decode.activations import Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.recipe import BYTES_PER_LANE
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.expr import (
    Const,
    Expr,
    Load,
    Var,
    ceil_div,
    flatten,
    iota,
    lift,
    maximum,
    minimum,
    round_up,
    static,
    unflatten,
)
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.types import DType, boolean, f32
from bitlathe.ir.walk import Tree, loads, substitute, variables
from bitlathe.schedule.caches import shared_cache_cycles
from bitlathe.schedule.loops import is_multiple
from bitlathe.schedule.policy import SAMPLED_ROWS
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction
from bitlathe.targets.portable import lanewise_multiply_add

_LONGEST_STEPS: Final = 32  # That are unrolled. More would overflow a core's cache of decoded instructions.
_CHAIN_ADDITIONS: Final = 1024  # In one f32 accumulator. Its rounding error grows with their number.
_LONGEST_RUN: Final = 3  # Of the usual trip: the longest inner loops of a sum that are unrolled whole.


@dataclass(frozen=True, slots=True)
class Loops(Composite):
    """Loops that run as one index, the last of them fastest."""

    variables: tuple[Var, ...] = ()
    extents: tuple[Expr, ...] = ()
    padding: int = 0  # Indices that follow each run of the last loop, and stand for nothing.

    @property
    def shape(self) -> tuple[Expr, ...]:
        return (*self.extents[:-1], self.extents[-1] + self.padding) if self.extents else ()

    @property
    def size(self) -> Expr:
        return math.prod(self.shape, start=lift(1))

    @property
    def is_static(self) -> bool:
        return isinstance(self.size, Const)

    @property
    def position(self) -> Expr:
        """The one index, from its loops."""
        return flatten(self.variables, self.shape)

    def at(self, index: Expr) -> dict[Var, Expr]:
        return dict(zip(self.variables, unflatten(index, self.shape), strict=True))

    def bound(self, values: Sequence[Expr]) -> dict[Var, Expr]:
        return dict(zip(self.variables, values, strict=True))

    def among(self, some: Collection[Var]) -> "Loops":
        kept = [at for at, var in enumerate(self.variables) if var in some]
        return Loops(tuple(self.variables[at] for at in kept), tuple(self.extents[at] for at in kept))

    def __add__(self, inner: "Loops") -> "Loops":
        return Loops(self.variables + inner.variables, self.extents + inner.extents)

    def holds(self, index: Expr) -> Expr:
        in_run = index % self.shape[-1] < self.extents[-1] if self.padding else lift(1, boolean)
        return (index < self.size) & in_run

    def nearest(self, index: Expr) -> Expr:
        """An index that it holds: this one, if it can."""
        index = minimum(index, self.size - 1)
        return (
            minimum(index, index // self.shape[-1] * self.shape[-1] + self.extents[-1] - 1) if self.padding else index
        )

    def ending_with(self, last: Var) -> "Loops":
        order = sorted(zip(self.variables, self.extents, strict=True), key=lambda loop: loop[0] is last)
        variables, extents = zip(*order, strict=True)
        return Loops(variables, extents)


@dataclass(frozen=True, slots=True)
class Epilogue(Composite):
    """What becomes of a `total`. If it is `encoded` for another contraction, `place` is among those values."""

    total: Var
    place: Load
    value: Expr
    encoded: Activations | None = None

    @property
    def granule(self) -> int:
        """The columns that one task must finish together, to find their scale."""
        return self.encoded.feed.group if self.encoded and self.encoded.feed.format.is_scaled else 1


def is_computed(factor: Expr) -> bool:
    """Whether an element takes more than a plain load."""
    return not isinstance(factor, Load) or factor.mask is not None or bool(loads(*factor.indices))


class Reading(Enum):
    """How the lanes of an operand come from memory."""

    DECODED = "decoded from its packed layout"
    CONTIGUOUS = "read a vector at a time"
    TRANSPOSED = "transposed in registers"
    GATHERED = "gathered"


@dataclass(frozen=True, slots=True)
class View(Composite):
    """`epilogue(sum(x * w))`. Each factor is stored for the instruction, or is a function of the loops.

    A packed w has a row for each column, from a new strip for each batch, and a column for each step of the sum.
    Stored activations meet only such a w. The sum's last loop runs along their rows.
    """

    batch: Loops
    rows: Loops
    columns: Loops
    depth: Loops
    x: Activations | Expr
    w: Decoder | Expr
    epilogue: Epilogue
    x_row: Expr | None = None  # Which row of stored activations the other loops read.
    tall: Instruction | None = None  # One that takes several rows and steps, in the place of the activations' own.

    @property
    def groups(self) -> tuple[Loops, Loops, Loops, Loops]:
        return self.batch, self.rows, self.columns, self.depth

    @property
    def dtype(self) -> DType:
        """The type in which products are summed."""
        return self.epilogue.total.dtype

    def alternatives(self, cpu: Cpu) -> Iterator["View"]:
        """Either factor in the lanes, along a loop that walks it or the result in order; padded to vectors, or not."""
        if isinstance(self.x, Activations):
            yield from (replace(self, tall=tall) for tall in self.x.feed.choices(cpu))
            return
        if isinstance(self.w, Decoder):
            yield self
            return
        both = self, replace(self, rows=self.columns, columns=self.rows, x=self.w, w=self.x)
        views = [view for view in both if view.columns.variables]
        if not (self.rows.is_static and self.columns.is_static):  # Schedules go by ranges of one number of rows.
            views = [max(views, key=lambda view: view.columns.is_static)]
        for view in views:
            assert isinstance(view.w, Expr)
            loops = view.columns.variables
            in_order = [var for var in loops[:-1] if not gathers(substitute(view.w, {var: iota(cpu.lanes)}))]
            for last in (*loops[-1:], *in_order[-1:]):
                columns = view.columns.ending_with(last)
                yield replace(view, columns=columns)
                if len(loops) > 1 and columns.is_static and (padding := -static(columns.extents[-1]) % cpu.lanes):
                    yield replace(view, columns=replace(columns, padding=padding))

    def bind(self, tree: Tree, batch: Expr, row: Expr, column: Expr, step: Expr) -> Tree:
        return substitute(
            tree, self.batch.at(batch) | self.rows.at(row) | self.columns.at(column) | self.depth.at(step)
        )

    def stored_at(self, batch: Expr, row: Expr, step: Expr) -> tuple[Expr, Expr]:
        """The row and the column of stored activations that a row of the product takes at a step."""
        assert self.x_row is not None
        return self.bind((self.x_row, self.depth.variables[-1]), batch, row, lift(0), step)

    def instruction(self, cpu: Cpu) -> Instruction:
        return self.tall or self.stepper(cpu)

    def stepper(self, cpu: Cpu) -> Instruction:
        """The instruction of one row, whose operands are what a step decodes."""
        return (
            self.x.feed.instruction if isinstance(self.x, Activations) else lanewise_multiply_add(cpu.lanes, self.dtype)
        )

    def strips(self, cpu: Cpu) -> Expr:
        strips = ceil_div(self.columns.size, cpu.lanes)
        return maximum(strips, 1) if isinstance(self.w, Decoder) else strips  # An empty weight is packed as one.

    def has_partial_strips(self, cpu: Cpu) -> bool:
        size = self.columns.size
        return bool(self.columns.padding) or size is lift(0) or not is_multiple(size, cpu.lanes)

    @property
    def length(self) -> Expr:
        """Of a sum, with any padding."""
        if isinstance(self.x, Activations):
            return math.prod(self.depth.extents[:-1], start=lift(self.x.feed.columns))
        return self.depth.size

    @property
    def steps(self) -> int:
        """That length, where it is not symbolic."""
        return static(self.length)

    @property
    def segment(self) -> int | None:
        """The length of the sums that are scaled, if any are."""
        return self.x.feed.segment if isinstance(self.x, Activations) and self.x.feed.scales_sums else None

    def chain(self, cpu: Cpu) -> int | None:
        """The steps after which f32 accumulators are added to f64 ones and start afresh. None if no sum is so long.

        It is the same in every alternative view, so that no schedule changes a result's bits.
        """
        views = self.alternatives(cpu) if isinstance(self.x, Activations) else [self]
        steps = round_up(_CHAIN_ADDITIONS * (self.segment or 1), math.lcm(*(view.unit(cpu) for view in views)))
        return steps if self.dtype == f32 and bounds(self.length).high > steps else None

    def unit(self, cpu: Cpu) -> int:
        """A sum can be cut at the multiples of this many steps."""
        return math.lcm(self.period(cpu), self.segment or 1)

    def trip(self, cpu: Cpu) -> int:
        """The columns in one trip of the inner loop. Whole runs of the inner loops make their subscripts constants."""
        most = cpu.family.unrolled_steps
        if isinstance(self.x, Activations) and isinstance(self.w, Decoder):
            steps = math.gcd(self.x.feed.segment, most * self._step_columns(cpu))
            return math.lcm(steps, self.instruction(cpu).depth)
        covered = 1
        for extent in (static(each) if isinstance(each, Const) else 0 for each in reversed(self.depth.extents[1:])):
            if not 0 < covered * extent <= _LONGEST_RUN * most:
                covered *= max(part for part in range(1, max(most // covered, 1) + 1) if extent % part == 0)
                return covered if covered > 2 else most
            covered *= extent
        return covered * max(most // covered, 1)

    def period(self, cpu: Cpu) -> int:
        """The columns to unroll where a packed weight is decoded, so that shifts are by constants."""
        period = self.trip(cpu)
        if isinstance(self.w, Decoder) and self.w.packing.format.is_scaled:
            # Decoding a scale, and prefetching, also cost less the more columns they serve.
            spans = [plane.covers[1] for plane in self.w.packing.planes if plane.covers[0] <= cpu.lanes]
            wanted = [*spans, cpu.family.unrolled_steps * BYTES_PER_LANE]
            longest = _LONGEST_STEPS * self._step_columns(cpu)
            for longer in sorted(wanted):
                if self.steps % longer == 0 and math.lcm(period, longer) <= longest:
                    period = math.lcm(period, longer)
        return period

    def _step_columns(self, cpu: Cpu) -> int:
        """Integer instructions go by whole vectors of codes."""
        return BYTES_PER_LANE if self.stepper(cpu).is_integer else self.stepper(cpu).depth

    def reading(self, cpu: Cpu) -> Reading:
        if isinstance(self.w, Decoder):
            return Reading.DECODED
        if not gathers(self.spread(self.w, self.columns, cpu)):
            return Reading.CONTIGUOUS
        is_long = not self.depth.is_static or self.steps >= cpu.lanes
        return Reading.TRANSPOSED if is_long and not gathers(self.spread(self.w, self.depth, cpu)) else Reading.GATHERED

    def nest(self, sizes: Sizes, exact: bool = False) -> Nest:
        """The result, x and w come first. If `exact`, nothing in it may overstate a lower bound."""
        loops = [var for group in self.groups for var in group.variables]
        extents = [at_sizes(extent, sizes) for group in self.groups for extent in group.extents]
        names = tuple(var.name for var in loops)
        place, others = self.epilogue.place, loads(self.epilogue.value, *self.epilogue.place.indices)
        factors: list[Access] = []
        x_places, w_places = ([] if isinstance(f, Activations | Decoder) else loads(f) for f in (self.x, self.w))
        places = [place, *x_places[:1], *w_places[:1], *x_places[1:], *w_places[1:], *others]
        output, *rest = accesses_of(loops, places, place, exact)
        if isinstance(self.x, Activations):
            assert self.x_row is not None
            (stored,) = accesses_of(loops, [self.x.values[self.x_row, self.depth.variables[-1]]], None, exact)
            factors.append(Access("activations", stored.subscripts, 8 * self.x.feed.bytes_per_column))
            extents[-1] = extents[-1] if exact else self.x.feed.columns
        else:
            factors.append(rest.pop(0))
        if isinstance(self.w, Decoder):
            own = (unit_vector(at, len(loops)) for at, var in enumerate(loops) if var not in self.rows.variables)
            factors.append(Access("weight", tuple(own), self.w.packing.format.bits_per_element(self.w.packing.shape)))
        else:
            factors.append(rest.pop(0))
        return Nest(names, tuple(extents), (output, *factors, *needed_once(rest)))

    def product(self, sizes: Sizes, cpu: Cpu) -> Product:
        """A size that is not given is taken to be large, unless it only counts batches."""
        symbols = variables(self.rows.size, self.columns.size, self.depth.size)
        sizes = {**{symbol.name: SAMPLED_ROWS[0] for symbol in symbols}, **sizes}
        instruction, reading, unit, nest = self.instruction(cpu), self.reading(cpu), self.unit(cpu), self.nest(sizes)
        ends = accumulate((len(group.variables) for group in self.groups), initial=0)
        batch, rows, columns, depth = (tuple(range(start, end)) for start, end in pairwise(ends))
        symbolic = tuple(at for at, extent in zip(rows, self.rows.extents, strict=True) if variables(extent))
        decode: float | None = None
        if isinstance(self.w, Decoder):
            vectors = instruction.weights.vectors
            is_interleaved = self.tall is not None and not instruction.tiles
            decode = vectors * (self._decode_operations(self.w, cpu) + is_interleaved)
            stage = cycles(decode + vectors, 2 * vectors, 0, cpu)
        else:
            stage = vector_cycles(cpu, self.spread(self.w, self.columns, cpu))
            if reading is Reading.CONTIGUOUS:  # A mask takes a register, as a decoder's does.
                decode = operations(self.w) + 0.5 * self.has_partial_strips(cpu)
            elif reading is Reading.TRANSPOSED:
                unit = math.lcm(unit, cpu.lanes)
                stage = cycles(operations(self.w) + 2 * math.log2(cpu.lanes), 2, 0, cpu)
            elif (w := nest.accesses[W]).steps:  # Nothing prefetches for a gather, and each lane may have its own line.
                apart = min(abs(w.steps[columns[-1]]) * w.bits / 8, cpu.family.line_bytes)
                stage += shared_cache_cycles(cpu.lanes * apart, cpu)
        finish = vector_cycles(cpu, *self.spread((self.epilogue.place, self.epilogue.value), self.columns, cpu))
        finish += rounding_cycles(self.epilogue.encoded.feed, cpu) if self.epilogue.encoded else 0
        return Product(
            nest, batch, rows, columns, depth, instruction, at_sizes(self.strips(cpu), sizes),
            unit, decode, stage, self._row_stagings(cpu), self._row_stage_cycles(cpu), finish,
            self.x.feed if isinstance(self.x, Activations) else None, self.epilogue.granule, self.segment,
            isinstance(self.w, Decoder), symbolic,
        )  # fmt: skip

    def _row_stagings(self, cpu: Cpu) -> tuple[bool, ...]:
        """Whether a task may read x in place, and whether it may pack it. Packing would unfold a convolution's taps."""
        if isinstance(self.x, Activations):
            return (not self.x.feed.is_ready or self.instruction(cpu).height > 1,)
        if not isinstance(self.w, Decoder):
            return False, True
        return (True,) if is_computed(self.x) else (False,) if len(self.depth.variables) > 1 else (False, True)

    def _row_stage_cycles(self, cpu: Cpu) -> float:
        if isinstance(self.x, Expr):  # While x is packed, no arithmetic hides the wait for it.
            waiting = shared_cache_cycles(cpu.family.vector_bytes, cpu)
            return vector_cycles(cpu, self.spread(self.x, self.depth, cpu)) + waiting
        if self.tall:
            return cycles(0, 2, 0, cpu) * cpu.lanes / self.tall.depth
        return 0 if self.x.feed.is_ready else cycles(operations(self.x.element(lift(0), iota(cpu.lanes))), 3, 0, cpu)

    def _decode_operations(self, w: Decoder, cpu: Cpu) -> float:
        """For one operand, with its share of those for its scale and offset, beyond one that converts a plain scale."""
        packing, instruction = w.packing, self.stepper(cpu)
        shared = operations(*w.shared(lift(0), lift(0)).values()) - 1 if packing.parts else 0
        serves = self.segment or min(packing.group, _LONGEST_STEPS)
        applying = 0 if self.segment else len(packing.parts)
        return packing.recipe.operations(instruction) + applying + shared * instruction.depth / serves

    @staticmethod
    def spread(tree: Tree, loops: Loops, cpu: Cpu) -> Tree:
        """With the lanes of a vector along `loops`."""
        vectors = ceil_div(loops.size, cpu.lanes)
        return substitute(tree, loops.at(loop_variable("vector", vectors) * cpu.lanes + iota(cpu.lanes)))
