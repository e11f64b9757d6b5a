"""Queries, keys and values in shared memory. Each is any expression, and comes 16 bytes at a time where it can."""

import math
from dataclasses import dataclass

from bitlathe.graph.attention import Matrix
from bitlathe.ir.affine import run_alignment
from bitlathe.ir.builder import Builder, loop_variable
from bitlathe.ir.expr import Buffer, Expr, Interval, Load, Var, ceil_div, iota, lift, minimum, select
from bitlathe.ir.simplify import recombined, simplify
from bitlathe.ir.types import DType, f32, i32, i64, u32
from bitlathe.ir.walk import loads, substitute
from bitlathe.schedule.loops import shared_out
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu


def is_between(slot: Expr, first: Expr, end: Expr, thread: Expr) -> Expr:
    """`first <= slot < end`, in 32 bits. The thread's own offset goes on the limits, and leaves the slot a constant."""
    constant = simplify(substitute(slot, {thread: lift(0)}))
    offset = simplify(slot - constant)
    is_before_end = constant.cast(i32) < (end - offset).cast(i32)
    return is_before_end if first is lift(0) else is_before_end & (constant.cast(i32) >= (first - offset).cast(i32))


@dataclass(frozen=True, slots=True)
class Staging:
    """How the rows of a matrix get to shared memory, and how they lie there."""

    size: int  # Of a row.
    width: int  # Of a row with the zeros after it.
    dtype: DType
    piece: int  # The elements that a thread moves at once.
    source: Buffer | None  # The array whose bytes are copied, asynchronously. If None, elements pass through registers.

    @staticmethod
    def of(matrix: Matrix, size: int, dtype: DType, decodes: bool = False) -> "Staging":
        """Stage a matrix's rows as `dtype`, or as they are stored if their reader `decodes` them."""
        row, column = Var("row", i64, Interval(0)), loop_variable("column", size)
        element = matrix(row, column)
        read = loads(element)
        for load in read:
            piece = ceil_div(ptx.COPY_BYTES, load.dtype.nbytes)
            is_usable = decodes or (load.dtype == dtype and element is load.cast(f32))
            is_plain = load.mask is None and not loads(*load.indices) and load.dtype.bits >= 8
            if is_usable and is_plain and size % piece == 0 and sum(each.buffer is load.buffer for each in read) == 1:
                run = substitute(load.indices, {column: loop_variable("piece", size // piece) * piece + iota(piece)})
                if run_alignment(load.buffer, simplify(recombined(load.buffer.offset(run)))) == ptx.COPY_BYTES:
                    return Staging(size, size, load.dtype, piece, load.buffer)
        narrowest = min([dtype.nbytes, *(load.dtype.nbytes for load in read)])
        return Staging(size, size, dtype, math.gcd(size, ptx.COPY_BYTES // narrowest), None)

    @property
    def row_bytes(self) -> int:
        """An odd number of pieces, so that the same column of neighbouring rows lies in different banks."""
        return (ceil_div(self.width * self.dtype.nbytes, ptx.COPY_BYTES) | 1) * ptx.COPY_BYTES


@dataclass(frozen=True, slots=True)
class Stage:
    """One matrix in shared memory."""

    staging: Staging
    buffer: Buffer  # [matrices, rows, elements]
    number: Expr  # Among the buffer's matrices.

    @staticmethod
    def allocate(k: Builder, name: str, staging: Staging, rows: int, count: int, number: Expr) -> "Stage":
        buffer = k.shared(name, staging.dtype, count, rows, staging.row_bytes // staging.dtype.nbytes)
        return Stage(staging, buffer, number)

    def __getitem__(self, point: tuple[Expr, Expr]) -> Load:
        return self.buffer[self.number, *point]

    def read(self, matrix: Matrix, row: Expr, columns: Expr) -> Expr:
        """The staged matrix's elements, as f32."""
        if not self.staging.source:
            return self[row, columns].cast(f32)
        elements = matrix(row, columns)
        return substitute(elements, {self._source(elements): self[row, columns]})

    def fill(self, k: Builder, matrix: Matrix, first: Expr, end: Expr, thread: Expr, threads: int, gpu: Gpu) -> None:
        """Stage the rows from `first` up to `end`. The others are zero, since zero times what they hold may not be.

        So many neighbouring `threads` share the work. Those that the banks serve together move neighbouring pieces.
        """
        s = self.staging
        across = gpu.bank_row // (s.piece * s.dtype.nbytes)
        for row in shared_out(k, self.buffer.extents[1], thread % threads // across, threads // across):
            for piece in shared_out(k, s.width // s.piece, thread % across, across):
                column, exists = piece * s.piece, is_between(row, first, end, thread)
                exists = exists & (column < s.size) if s.width > s.size else exists
                if s.source:
                    k.run(ptx.copy_16_bytes(self[row, column], self._source(matrix(row, column)), exists))
                else:
                    elements = matrix(row, minimum(piece, s.size // s.piece - 1) * s.piece + iota(s.piece))
                    words = select(exists, elements.broadcast(s.piece).cast(s.dtype).bitcast(u32), 0)
                    k.store(self[row, column + iota(s.piece)], words.bitcast(s.dtype))
        k.run(ptx.commit_copies())

    def _source(self, elements: Expr) -> Load:
        return next(load for load in loads(elements) if load.buffer is self.staging.source)
