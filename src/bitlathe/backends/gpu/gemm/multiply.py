"""One warp's arithmetic for a step: on plain f32 units, with `mma`, or as a quarter of a `wgmma`.

The weight is the operand that comes from registers, so the decoder feeds all three alike. A thread ends with the sums
of four neighbouring columns, as a vector, for each of some rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from bitlathe.backends.gpu.gemm.fragments import Fragments, as_operands
from bitlathe.backends.gpu.gemm.product import Piece, Work
from bitlathe.backends.gpu.gemm.stages import Stages
from bitlathe.decode.grid import grid_of
from bitlathe.ir.expr import Expr, ceil_div, fma, iota, lift, minimum, pick, select
from bitlathe.ir.types import boolean, f32, u32
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import RUN, STRIP

_PAIR_OF_RUNS: Final = 2 * RUN  # Whole steps of every instruction.


@dataclass(frozen=True, slots=True)
class PipelineStep:
    number: Expr
    stage: Expr


class Multiplier(ABC):
    """For one piece."""

    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr) -> None:
        self.k, self.work, self.stages, self.piece = work.k, work, stages, piece
        self.warp, self.lane, self.strip = (
            thread // work.instruction.warp,
            thread % work.instruction.warp,
            work.strip(piece, thread // work.instruction.warp),
        )
        w, self.rows, self.instruction = work.view.w.decoder, work.tiling.rows, work.instruction
        self.fragments = Fragments(w, work.instruction, self.strip, self.lane) if w else None

    @abstractmethod
    def multiply(self, step: PipelineStep) -> None: ...

    @abstractmethod
    def totals(self) -> list[Expr]:
        """Once every step is done."""

    @abstractmethod
    def row_of(self, total: Expr) -> Expr:
        """Within the tile."""

    def last_factor(self) -> Expr:
        layout = self.work.product.layout
        own = grid_of(layout.format.element) if layout and self.instruction.is_integer else None
        factor = self.fragments.last_factor() if self.fragments else lift(1, f32)
        return factor * own.unit if own and own.unit != 1 else factor

    def weights(self, step: PipelineStep, offset: Expr, as_words: bool) -> list[Expr]:
        """This thread's share of a run."""
        run = step.number * self.work.tiling.depth + offset
        if self.fragments:
            decoded = self.fragments.operands(run) if as_words else self.fragments.values(run)
            return [self.k.let("weights", each) for each in self.staged(decoded, step)]
        values = [self.k.let("weights", self._gathered(run + self.lane % 4 * 4 + column)) for column in range(4)]
        return as_operands(values, self.instruction) if as_words else values

    def staged(self, values: Sequence[Expr], step: PipelineStep) -> tuple[Expr, ...]:
        return self.stages.reading(tuple(values), step.stage, self.warp, step.number)

    def _gathered(self, column: Expr) -> Expr:
        """No other thread needs these elements, so they come straight from memory."""
        view = self.work.view
        rows = minimum(self.strip * STRIP + self.lane // 4 * 4 + iota(4), view.columns.size - 1)
        return self.work.gathered(view.w, self.piece, lift(0), rows, column).broadcast(4)


class PlainMultiplier(Multiplier):
    """With one row, this is a matrix-vector product. Four threads each sum a quarter of the columns."""

    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr) -> None:
        super().__init__(work, stages, piece, thread)
        self.sums = self.k.registers("sums", f32.vector(4), self.rows)
        for row in self.k.unrolled(self.rows):
            self.k.store(self.sums[row], 0)

    def multiply(self, step: PipelineStep) -> None:
        k = self.k
        for run in k.unrolled(self.work.tiling.depth // RUN, "run"):
            weights = self.weights(step, run * RUN, as_words=False)
            for row in k.unrolled(self.rows, "row"):
                x = self.stages.activation(step.stage, row, run * RUN + self.lane % 4 * 4 + iota(4))
                total: Expr = self.sums[row]
                for column, weight in enumerate(weights):
                    total = fma(weight, pick(x, [column]), total)
                k.store(self.sums[row], total)

    def totals(self) -> list[Expr]:
        """Each exchange halves the rows that a thread keeps."""
        sums: list[Expr] = [self.sums[row] for row in range(self.rows)]
        for distance in (1, 2):
            is_second, pairs = (self.lane & distance).differs(0), range(ceil_div(len(sums), 2))
            both = [(sums[2 * pair], sums[min(2 * pair + 1, len(sums) - 1)]) for pair in pairs]
            sums = [
                self.k.let("sum", select(is_second, b, a) + ptx.exchange(select(is_second, a, b), distance))
                for a, b in both
            ]
        return sums

    def row_of(self, total: Expr) -> Expr:
        return total * 4 + self.lane % 4


class TensorMultiplier(Multiplier):
    """A strip is two operands of 16 rows. Operands of a byte each are summed for a segment, and then scaled."""

    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr, together: int) -> None:
        """One instruction takes so many rows `together`."""
        super().__init__(work, stages, piece, thread)
        k, layout = self.k, work.product.layout
        self.together, self.segment = together, layout.segment if layout and layout.scales_sums else None
        self.sums = k.registers("sums", self.instruction.sums.element.vector(together // 2), 2, self.rows // together)
        if self.segment:
            self.scaled = k.registers("scaled", f32.vector(4), self.rows // 4)
            for total in k.unrolled(self.rows // 4):
                k.store(self.scaled[total], 0)
        self.clear()

    @abstractmethod
    def products(self, step: PipelineStep, offset: Expr, halves: tuple[Expr, Expr]) -> None:
        """One instruction's depth, for both halves of the strip."""

    def settle(self) -> None:
        """Make the sums readable."""

    def adds(self, offset: Expr) -> Expr:
        """Whether a product there goes on with the sums that there are."""
        return (offset % self.segment).differs(0) if self.segment else lift(1, boolean)

    def clear(self) -> None:
        for place in self.k.unrolled(2 * self.rows // self.together):
            self.k.store(self.sums[place % 2, place // 2], 0)

    def multiply(self, step: PipelineStep) -> None:
        k, depth = self.k, self.work.tiling.depth
        length = self.segment or depth
        for segment in k.unrolled(depth // length, "segment"):
            for pair in k.unrolled(length // _PAIR_OF_RUNS, "pair"):
                start = segment * length + pair * _PAIR_OF_RUNS
                words = [word for run in (0, RUN) for word in self.weights(step, start + run, as_words=True)]
                for at in range(0, len(words), 2):
                    halves = pick(words[at : at + 2], (0, 1, 4, 5)), pick(words[at : at + 2], (2, 3, 6, 7))
                    self.products(step, start + at // 2 * self.instruction.depth, halves)
            self.settle()
            if self.segment:
                self._scale(step, step.number * depth + segment * length)

    def totals(self) -> list[Expr]:
        return [self.scaled[total] for total in range(self.rows // 4)] if self.segment else self._by_row()

    def row_of(self, total: Expr) -> Expr:
        return total // 2 * 8 + self.lane % 4 * 2 + total % 2

    def _by_row(self) -> list[Expr]:
        """Of each 8 rows, a thread has two for its first column, and then the same two for its second."""
        lanes = self.together // 2
        firsts = [group + row for group in range(0, lanes, 4) for row in (0, 1)]
        return [
            pick((self.sums[0, part], self.sums[1, part]), (first, first + 2, lanes + first, lanes + first + 2))
            for part in range(self.rows // self.together)
            for first in firsts
        ]

    def _scale(self, step: PipelineStep, column: Expr) -> None:
        k, work, x = self.k, self.work, self.work.activations
        assert self.fragments
        scale, *offset = (k.let("factor", each) for each in self.staged(self.fragments.factors(column), step))
        for total, sums in enumerate(self._by_row()):
            row = self.piece.row + self.row_of(lift(total))
            if work.stored_row(self.piece, lift(0)) is not lift(0):  # Only whole tiles from the first row are padded.
                row = work.stored_row(self.piece, minimum(row, work.m - 1))
            own = x.scales[column // x.layout.group, row]  # Scales meet first: a sum times a huge one could overflow.
            value = fma(sums.cast(f32), scale * own, self.scaled[total])
            if offset:
                value = fma(offset[0], x.totals[column // x.layout.segment, row] * own, value)
            k.store(self.scaled[total], value)


class MmaMultiplier(TensorMultiplier):
    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr) -> None:
        super().__init__(work, stages, piece, thread, together=8)

    def products(self, step: PipelineStep, offset: Expr, halves: tuple[Expr, Expr]) -> None:
        k, instruction, groups = self.k, self.instruction, min(self.rows // 8, 2)
        column = offset + self.lane // 8 % 2 * self.stages.per_piece
        for load in k.unrolled(self.rows // 8 // groups, "load"):
            row = (load * groups + self.lane // 16 % groups) * 8 + self.lane % 8
            words = k.let("x", ptx.load_matrices(self.stages.activation(step.stage, row, column), 2 * groups))
            for group in range(groups):
                for half, a in enumerate(halves):
                    sums, b = self.sums[half, load * groups + group], pick(words, (2 * group, 2 * group + 1))
                    k.store(
                        sums, ptx.mma(instruction.depth, instruction.types, select(self.adds(offset), sums, 0), a, b)
                    )


class WgmmaMultiplier(TensorMultiplier):
    """Products run while the next weights are decoded."""

    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr) -> None:
        super().__init__(work, stages, piece, thread, together=work.tiling.rows)

    def clear(self) -> None:
        super().clear()
        self._pin()

    def products(self, step: PipelineStep, offset: Expr, halves: tuple[Expr, Expr]) -> None:
        k, instruction, stages = self.k, self.instruction, self.stages
        pieces = (offset // stages.slab * self.rows * stages.slab + offset % stages.slab) // stages.per_piece
        b = ptx.describe_tile(stages.rows[step.stage, 0, 0, 0]) + pieces.cast(u32)
        operands = [k.let("a", ptx.pinned(a)) for a in halves]
        k.run(ptx.begin_products())
        for half, a in enumerate(operands):
            sums = self.sums[half, 0]
            k.store(sums, ptx.wgmma(instruction.depth, instruction.types, sums, a, b, self.adds(offset)))
        k.run(ptx.commit_products())
        k.run(ptx.wait_for_products(2))  # Or the operands of a whole step would hold their registers.

    def settle(self) -> None:
        self.k.run(ptx.wait_for_products(0))
        self._pin()

    def _pin(self) -> None:
        for half in self.k.unrolled(2):
            self.k.store(self.sums[half, 0], ptx.pinned(self.sums[half, 0]))
