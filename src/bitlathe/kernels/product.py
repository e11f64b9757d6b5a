"""A contraction's loops as those of batched matrix products, in each of the ways that the solver may choose."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate, pairwise
from typing import Final

from bitlathe.decode.activations import Activations, Feed
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.recipe import BYTES_PER_LANE
from bitlathe.dsl.builder import loop_variable
from bitlathe.ir.expr import Expr, Load, Var, ceil_div, iota, lift, minimum, static, unflatten
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.types import boolean
from bitlathe.ir.walk import Tree, loads, substitute
from bitlathe.kernels.encode import rounding_cycles
from bitlathe.kernels.nests import Sizes, accesses_of, at_sizes, gathers, needed_once, operations, vector_cycles
from bitlathe.solver.caches import shared_cache_cycles
from bitlathe.solver.contraction import Product, W
from bitlathe.solver.nest import Access, Nest
from bitlathe.solver.registers import cycles
from bitlathe.solver.subspaces import unit_vector
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

_LONGEST_STEPS: Final = 32  # That are unrolled. More would overflow a core's cache of decoded instructions.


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

    def at(self, index: Expr) -> dict[Var, Expr]:
        return dict(zip(self.variables, unflatten(index, self.shape), strict=True))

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


class Reading(Enum):
    """How the lanes of an operand come from memory."""

    DECODED = "decoded from its packed layout"
    CONTIGUOUS = "read a vector at a time"
    TRANSPOSED = "transposed in registers"
    GATHERED = "gathered"


@dataclass(frozen=True, slots=True)
class View(Composite):
    """`epilogue(sum(x * w))`. Either both are stored for the instruction, or both are f32 functions of the loops."""

    batch: Loops
    rows: Loops
    columns: Loops
    depth: Loops
    x: Activations | Expr
    w: Decoder | Expr
    epilogue: Epilogue
    tall: Instruction | None = None  # One that takes several rows and steps, in the place of the activations' own.

    @property
    def groups(self) -> tuple[Loops, Loops, Loops, Loops]:
        return self.batch, self.rows, self.columns, self.depth

    def alternatives(self, cpu: Cpu) -> Iterator["View"]:
        """Either factor in the lanes, along a loop that walks it or the result in order; padded to vectors, or not."""
        if isinstance(self.x, Activations):
            yield from (replace(self, tall=tall) for tall in self.x.feed.choices(cpu))
            return
        assert isinstance(self.w, Expr)
        for view in (self, replace(self, rows=self.columns, columns=self.rows, x=self.w, w=self.x)):
            assert isinstance(view.w, Expr)
            loops = view.columns.variables
            in_order = [var for var in loops[:-1] if not gathers(substitute(view.w, {var: iota(cpu.lanes)}))]
            for last in (*loops[-1:], *in_order[-1:]):
                columns = view.columns.ending_with(last)
                yield replace(view, columns=columns)
                if len(loops) > 1 and (padding := -static(columns.extents[-1]) % cpu.lanes):
                    yield replace(view, columns=replace(columns, padding=padding))

    def bind(self, tree: Tree, batch: Expr, row: Expr, column: Expr, step: Expr) -> Tree:
        return substitute(
            tree, self.batch.at(batch) | self.rows.at(row) | self.columns.at(column) | self.depth.at(step)
        )

    def instruction(self, cpu: Cpu) -> Instruction:
        return self.tall or self.stepper(cpu)

    def stepper(self, cpu: Cpu) -> Instruction:
        """The instruction of one row, whose operands are what a step decodes."""
        return self.x.feed.instruction if isinstance(self.x, Activations) else cpu.fma

    def strips(self, cpu: Cpu) -> int:
        if isinstance(self.w, Decoder):
            return self.w.packing.tile.blocks[0]
        return ceil_div(static(self.columns.size), cpu.lanes)

    def has_partial_strips(self, cpu: Cpu) -> bool:
        return bool(self.columns.padding or static(self.columns.size) % cpu.lanes)

    @property
    def steps(self) -> int:
        """The length of a sum, with any padding."""
        return self.x.feed.columns if isinstance(self.x, Activations) else static(self.depth.size)

    @property
    def segment(self) -> int | None:
        """The length of the sums that are scaled, if any are."""
        return self.x.feed.segment if isinstance(self.x, Activations) and self.x.feed.scales_sums else None

    def trip(self, cpu: Cpu) -> int:
        """The columns in one trip of the inner loop. Whole runs of the inner loops make their subscripts constants."""
        most = cpu.family.unrolled_steps
        if isinstance(self.x, Activations) and isinstance(self.w, Decoder):
            steps = math.gcd(self.x.feed.segment, most * self._step_columns(cpu))
            return math.lcm(steps, self.instruction(cpu).depth)
        covered = 1
        for extent in map(static, reversed(self.depth.extents[1:])):
            if covered * extent > 2 * most:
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
        is_long = self.steps >= cpu.lanes
        return Reading.TRANSPOSED if is_long and not gathers(self.spread(self.w, self.depth, cpu)) else Reading.GATHERED

    def nest(self, sizes: Sizes, exact: bool = False) -> Nest:
        """The result, x and w come first. If `exact`, nothing in it may overstate a lower bound."""
        loops = [var for group in self.groups for var in group.variables]
        extents = [at_sizes(extent, sizes) for group in self.groups for extent in group.extents]
        names = tuple(var.name for var in loops)
        place, others = self.epilogue.place, loads(self.epilogue.value, *self.epilogue.place.indices)
        if isinstance(self.x, Activations) and isinstance(self.w, Decoder):
            row, column, step = (unit_vector(loop, 3) for loop in range(3))
            output, *rest = accesses_of(loops, [place, *others], place, exact)
            x = Access("activations", (row, step), 8 * self.x.feed.bytes_per_column)
            w = Access("weight", (column, step), self.w.packing.format.bits_per_element(self.w.packing.shape))
            extents = extents if exact else [extents[0], *self.w.packing.tile.shape]
            return Nest(names, tuple(extents), (output, x, w, *needed_once(rest)))
        assert isinstance(self.x, Expr) and isinstance(self.w, Expr)
        (x_place, *more_x), (w_place, *more_w) = loads(self.x), loads(self.w)
        accesses = accesses_of(loops, [place, x_place, w_place, *more_x, *more_w, *others], place, exact)
        return Nest(names, tuple(extents), (*accesses[:3], *needed_once(accesses[3:])))

    def product(self, sizes: Sizes, cpu: Cpu) -> Product:
        instruction, reading, unit, nest = self.instruction(cpu), self.reading(cpu), self.trip(cpu), self.nest(sizes)
        ends = accumulate((len(group.variables) for group in self.groups), initial=0)
        batch, rows, columns, depth = (tuple(range(start, end)) for start, end in pairwise(ends))
        decode: float | None = None
        if isinstance(self.x, Activations) and isinstance(self.w, Decoder):
            feed, decode, row_stage = self.x.feed, self._decode_operations(self.w, self.x.feed), None
            unit = math.lcm(self.period(cpu), self.segment or 1)
            vectors = instruction.weights.vectors
            decode = vectors * (decode + (self.tall is not None and not instruction.tiles))  # Each is interleaved.
            stage = cycles(decode + vectors, 2 * vectors, 0, cpu)
            if self.tall:
                row_stage = cycles(0, 2, 0, cpu) * cpu.lanes / instruction.depth
            elif not feed.is_ready:
                row_stage = cycles(operations(self.x.element(lift(0), iota(cpu.lanes))), 3, 0, cpu)
        else:
            assert isinstance(self.x, Expr) and isinstance(self.w, Expr)
            # While x is packed, no arithmetic hides the wait for it.
            row_stage = vector_cycles(cpu, self.spread(self.x, self.depth, cpu))
            row_stage += shared_cache_cycles(cpu.family.vector_bytes, cpu)
            feed, stage = None, vector_cycles(cpu, self.spread(self.w, self.columns, cpu))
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
            nest, batch, rows, columns, depth, instruction, self.strips(cpu),
            unit, decode, stage, row_stage, finish, feed, self.epilogue.granule, self.segment,
        )  # fmt: skip

    @staticmethod
    def _decode_operations(w: Decoder, feed: Feed) -> float:
        """For one operand, with its share of those for its scale and offset, beyond one that converts a plain scale."""
        packing, instruction = w.packing, feed.instruction
        shared = operations(*w.shared(lift(0), lift(0)).values()) - 1 if packing.parts else 0
        serves = feed.segment if feed.scales_sums else min(packing.group, _LONGEST_STEPS)
        applying = 0 if feed.scales_sums else len(packing.parts)
        return packing.recipe.operations(instruction) + applying + shared * instruction.depth / serves

    @staticmethod
    def spread(tree: Tree, loops: Loops, cpu: Cpu) -> Tree:
        """With the lanes of a vector along `loops`."""
        vectors = ceil_div(static(loops.size), cpu.lanes)
        return substitute(tree, loops.at(loop_variable("vector", vectors) * cpu.lanes + iota(cpu.lanes)))
