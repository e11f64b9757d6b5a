"""One warp's arithmetic for a step: on plain f32 units, with `mma`, or as a quarter of a `wgmma`.

The weight is the operand that comes from registers, so the decoder feeds all three alike. A thread ends with the sums
of the weight's rows that it decodes, as a vector, for each of some rows of activations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Final

from bitlathe.backends.gpu.activations import scales_totals
from bitlathe.backends.gpu.gemm.fragments import Fragments, as_operands
from bitlathe.backends.gpu.gemm.product import Piece, Work
from bitlathe.backends.gpu.gemm.stages import Stages
from bitlathe.decode.grid import grid_of
from bitlathe.ir.expr import Expr, Memory, ceil_div, fma, iota, lift, minimum, pick, select
from bitlathe.ir.layout import Axis, repeat
from bitlathe.ir.types import DType, Kind, boolean, f32, i64, u32
from bitlathe.targets import ptx

_IN_FLIGHT: Final = 2  # Products. The operands of each hold their registers until it ends.


@dataclass(frozen=True, slots=True)
class PipelineStep:
    number: Expr
    stage: Expr


class Multiplier(ABC):
    """One thread's accumulators for one piece, and the arithmetic that adds each step to them."""

    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr) -> None:
        self.k, self.work, self.stages, self.piece = work.k, work, stages, piece
        w, decoded = work.view.w.decoder, work.w.at(Memory.REGISTER)
        assert decoded
        self.rows, self.instruction, self.layout = work.tiling.rows, work.instruction, decoded.layout
        # Pinned, or every address of the epilogue would leave the loop over the pieces, and hold registers throughout.
        self.thread = thread = self.k.let("thread", ptx.pinned(thread.cast(u32)).cast(i64), below=work.tiling.threads)
        self.warp, self.lane = thread // self.instruction.warp, thread % self.instruction.warp
        self.row, self.column = self.layout.coordinates({Axis.THREAD: self.lane})  # Its fragment's first, in a run.
        self.strip, (self.lanes, self.columns) = work.strip(piece, self.warp), self.layout.fragment.shape
        self.fragments = Fragments(w, work.instruction, self.layout, self.strip, self.lane) if w else None

    @abstractmethod
    def multiply(self, step: PipelineStep) -> None: ...

    @abstractmethod
    def totals(self) -> list[Expr]:
        """This thread's totals, once every step is done: a vector for each of some rows of activations."""

    @abstractmethod
    def row_of(self, total: Expr) -> Expr:
        """The row of the tile that one of the `totals` belongs to, given its number."""

    def stored_row(self, row: Expr) -> Expr:
        """Where a row of the tile lies among the encoded activations. One past the last repeats it."""
        return self.work.stored_row(self.piece, minimum(self.piece.row + row, self.piece.end - 1))

    def last_factor(self) -> Expr:
        layout = self.work.product.layout
        if layout and scales_totals(layout):  # They have taken it already.
            return lift(1, f32)
        own = grid_of(layout.format.element) if layout and self.instruction.is_integer else None
        factor = self.fragments.last_factor() if self.fragments else lift(1, f32)
        return factor * own.unit if own and own.unit != 1 else factor

    def weights(self, step: PipelineStep, offset: Expr, as_words: bool) -> list[Expr]:
        """This thread's share of a run."""
        run = step.number * self.work.tiling.depth + offset
        if self.fragments:
            decoded = self.fragments.operands(run) if as_words else self.fragments.values(run)
            return [self.k.let("weights", each) for each in self.staged(decoded, step)]
        values = [self.k.let("weights", self._gathered(run + self.column + at)) for at in range(self.columns)]
        return as_operands(values, self.instruction) if as_words else values

    def staged(self, values: Sequence[Expr], step: PipelineStep) -> tuple[Expr, ...]:
        return self.stages.reading(tuple(values), step.stage, self.warp, step.number)

    def _gathered(self, column: Expr) -> Expr:
        view = self.work.view
        rows = minimum(self.strip * self.layout.shape[0] + self.row + iota(self.lanes), view.columns.size - 1)
        return self.work.gathered(view.w, self.piece, lift(0), rows, column).broadcast(self.lanes)


class PlainMultiplier(Multiplier):
    """With one row, this is a matrix-vector product. Several threads each sum some of a row's columns."""

    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr) -> None:
        super().__init__(work, stages, piece, thread)
        self.threads = self.layout.only(Axis.THREAD)
        self.sums = self.k.registers("sums", f32.vector(self.lanes), self.rows)
        for row in self.k.unrolled(self.rows):
            self.k.store(self.sums[row], 0)

    def multiply(self, step: PipelineStep) -> None:
        k, length = self.k, self.work.w.shape[1]
        for run in k.unrolled(self.work.tiling.depth // length, "run"):
            weights = self.weights(step, run * length, as_words=False)
            for row in k.unrolled(self.rows, "row"):
                x = self.stages.activation(step.stage, row, run * length + self.column + iota(self.columns))
                total: Expr = self.sums[row]
                for column, weight in enumerate(weights):
                    total = self.instruction.multiply(total, weight, pick(x, [column]))
                k.store(self.sums[row], total)

    def totals(self) -> list[Expr]:
        """Each exchange halves the rows that a thread keeps."""
        sums: list[Expr] = [self.sums[row] for row in range(self.rows)]
        for bit in range(self.threads.shape[1].bit_length() - 1):
            distance = self.threads.offset((0, 1 << bit))
            is_second, pairs = (self.lane & distance).differs(0), range(ceil_div(len(sums), 2))
            both = [(sums[2 * pair], sums[min(2 * pair + 1, len(sums) - 1)]) for pair in pairs]
            sums = [
                self.k.let("sum", select(is_second, b, a) + ptx.exchange(select(is_second, a, b), distance))
                for a, b in both
            ]
        return sums

    def row_of(self, total: Expr) -> Expr:
        return total * self.threads.shape[1] + self.threads.coordinates({Axis.THREAD: self.lane})[1]


class TensorMultiplier(Multiplier):
    """A strip is several operands high. Operands of a byte each are summed for a segment, and then scaled."""

    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr, together: int) -> None:
        """One instruction takes so many rows `together`."""
        super().__init__(work, stages, piece, thread)
        k, layout = self.k, work.product.layout
        self.segment = layout.segment if layout and layout.scales_sums else None
        sums, operands = self.instruction.sums, work.w.blocks[0]
        self.accumulators = repeat(1, operands).repeat(self.rows // self.instruction.height, 1) * sums.layout
        length = sums.layout.fragment.length * together // self.instruction.height
        self.sums = k.registers("sums", sums.element.vector(length), operands, self.rows // together)
        self.parts = [self.sums[at] for at in product(*map(range, self.sums.extents))]
        if self.segment:
            self.scaled = k.registers("scaled", f32.vector(self.lanes), self.accumulators.fragment.shape[0])
            for total in k.unrolled(self.scaled.extents[0]):
                k.store(self.scaled[total], 0)
        self.clear()

    @abstractmethod
    def products(self, step: PipelineStep, offset: Expr, operands: Sequence[Expr]) -> None:
        """One instruction's depth, for each of the strip's operands."""

    def settle(self) -> None:
        """Make the sums readable."""

    def adds(self, offset: Expr) -> Expr:
        """Whether a product there goes on with the sums that there are."""
        return (offset % self.segment).differs(0) if self.segment else lift(1, boolean)

    def clear(self) -> None:
        for part in self.parts:
            self.k.store(part, 0)

    def multiply(self, step: PipelineStep) -> None:
        k, depth, w = self.k, self.work.tiling.depth, self.work.w
        length, span = self.segment or depth, w.shape[1]
        own = w.layout.only(Axis.LANE)  # A thread's words of one operand.
        (height, width), (row, column) = own.shape, own.contents()
        for segment in k.unrolled(depth // length, "segment"):
            for turn in k.unrolled(length // span, "span"):
                start, runs = segment * length + turn * span, range(0, span, self.layout.shape[1])
                words = [word for run in runs for word in self.weights(step, start + run, as_words=True)]
                for at in range(w.blocks[1]):
                    places = (column * self.lanes + block * height + row for block in range(w.blocks[0]))
                    operands = [pick(words[at * width : (at + 1) * width], each) for each in places]
                    self.products(step, start + at * self.instruction.depth, operands)
            if self.segment:
                self.settle()
                self._scale(step, step.number * depth + segment * length)

    def totals(self) -> list[Expr]:
        if self.segment:
            return [self.scaled[total] for total in range(self.scaled.extents[0])]
        if not (self.fragments and scales_totals(self.work.activations.layout)):
            return self._by_row()
        factor, outer = self.k.let("factor", self.fragments.last_factor()), self.work.activations.outer_scales
        return [
            sums * (factor * outer[self.stored_row(self.row_of(lift(at)))]) for at, sums in enumerate(self._by_row())
        ]

    def row_of(self, total: Expr) -> Expr:
        return self.accumulators.held_by(self.lane, (total, lift(0)))[0]

    def _by_row(self) -> list[Expr]:
        own = self.accumulators.fragment
        return [pick(self.parts, (own.offset((m, n)) for n in range(self.lanes))) for m in range(own.shape[0])]

    def _scale(self, step: PipelineStep, column: Expr) -> None:
        k, work, x = self.k, self.work, self.work.activations
        assert self.fragments
        scale, *offset = (k.let("factor", each) for each in self.staged(self.fragments.factors(column), step))
        for total, sums in enumerate(self._by_row()):
            row = self.piece.row + self.row_of(lift(total))
            if work.stored_row(self.piece, lift(0)) is not lift(0):  # Only whole tiles from the first row are padded.
                row = self.stored_row(self.row_of(lift(total)))
            own = x.scales[column // x.layout.group, row]  # Scales meet first: a sum times a huge one could overflow.
            value = fma(sums.cast(f32), scale * own, self.scaled[total])
            if offset:
                value = fma(offset[0], x.totals[column // x.layout.segment, row] * own, value)
            k.store(self.scaled[total], value)


class MmaMultiplier(TensorMultiplier):
    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr) -> None:
        super().__init__(work, stages, piece, thread, together=work.instruction.height)

    def products(self, step: PipelineStep, offset: Expr, operands: Sequence[Expr]) -> None:
        k, instruction, loaded = self.k, self.instruction, self.work.x.layout
        groups, size = loaded.shape[0] // instruction.height, instruction.activations.layout.extent(Axis.LANE)
        # Each word is a matrix, and the threads name the rows of one after another.
        first, column = loaded.coordinates({Axis.LANE: self.lane // instruction.height})
        for load in k.unrolled(self.rows // loaded.shape[0], "load"):
            row = load * loaded.shape[0] + first + self.lane % instruction.height
            place = self.stages.activation(step.stage, row, offset + column)
            words = k.let("x", instruction.load(place, groups * size))
            for group, (block, a) in product(range(groups), enumerate(operands)):
                sums, b = self.sums[block, load * groups + group], pick(words, range(group * size, (group + 1) * size))
                scales = self._block_scales(step, offset, block, (load * groups + group) * instruction.height)
                k.store(sums, instruction.multiply(select(self.adds(offset), sums, 0), a, b, *scales))

    def _block_scales(self, step: PipelineStep, offset: Expr, block: int, first_row: Expr) -> tuple[Expr, ...]:
        """A word of codes for one of the strip's operands, and one for some rows, if the instruction takes them."""
        if not (scales := self.instruction.scales):
            return ()
        assert self.fragments and self.stages.scales
        own = self.fragments.block_scales(step.number * self.work.tiling.depth + offset, block)
        row, groups = scales.activations.coordinates({Axis.THREAD: self.lane})[0], scales.activations.shape[1]
        codes = self.stages.scales[step.stage, first_row + row, offset // scales.group + iota(groups)]
        return *self.staged([own], step), codes.bitcast(DType(Kind.UINT, 8 * groups)).cast(u32)


class WgmmaMultiplier(TensorMultiplier):
    """Products run while the next weights are decoded, those of the next step too, until `settle`."""

    def __init__(self, work: Work, stages: Stages, piece: Piece, thread: Expr, release: Callable[[], None]) -> None:
        """`release` is called in each step, at the point where every product of the step before has ended."""
        super().__init__(work, stages, piece, thread, together=work.tiling.rows)
        self.release, self.in_flight = release, min(_IN_FLIGHT, work.tiling.depth // work.instruction.depth - 1)

    def clear(self) -> None:
        super().clear()
        self._pin()

    def products(self, step: PipelineStep, offset: Expr, operands: Sequence[Expr]) -> None:
        k, instruction, stages = self.k, self.instruction, self.stages
        skipped = stages.layout.offset((lift(0), offset)) * stages.rows.dtype.nbytes
        b = ptx.describe_tile(stages.rows[step.stage, 0], skipped, self.work.product.gpu.swizzle_bytes)
        operands = [k.let("a", ptx.pinned(a)) for a in operands]
        k.run(ptx.begin_products())
        for sums, a in zip(self.parts, operands, strict=True):
            k.store(sums, ptx.wgmma(instruction.depth, instruction.types, sums, a, b, self.adds(offset)))
        k.run(ptx.commit_products())
        k.run(ptx.wait_for_products(self.in_flight))
        with k.when(offset.equals(max(self.in_flight - 1, 0) * instruction.depth)):
            self.release()

    def settle(self) -> None:
        self.k.run(ptx.wait_for_products(0))
        self._pin()

    def _pin(self) -> None:
        for part in self.parts:
            self.k.store(part, ptx.pinned(part))
