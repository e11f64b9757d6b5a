"""A contraction as a GPU sees it: its instruction, its operands' moves, and the pieces that a block takes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final

from bitlathe.backends.gpu.activations import instruction_for, warp_instruction
from bitlathe.backends.gpu.gemm.cost import Problem, Tiling
from bitlathe.backends.gpu.launch import MOST_BLOCKS
from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.operands import ArrayOperand, EncodedOperand, Operand, PackedOperand
from bitlathe.formats.format import BF16, F16, F32, Format
from bitlathe.graph.contraction import Contraction
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, Memory, Size, ceil_div, lift, maximum, minimum, round_up, select, static
from bitlathe.ir.layout import Axis, Layout, repeat, spatial
from bitlathe.ir.simplify import simplify
from bitlathe.ir.tile import Tile
from bitlathe.ir.types import DType, bf16, f16
from bitlathe.locks import cached_property
from bitlathe.targets.nvidia import Gpu, WarpInstruction
from bitlathe.targets.ptx import COPY_BYTES

SHARE: Final = Size("share")
_LONGEST_STAGED: Final = 128  # The columns of a block of scales.
_HALVES: Final[dict[Format | DType, Format]] = {f16: F16, bf16: BF16}


@dataclass(frozen=True)
class Product:
    view: Contraction
    gpu: Gpu

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Each step of a new size looks its products up, and a contraction is a deep tree."""
        return hash((self.view, self.gpu))

    @staticmethod
    @lru_cache(maxsize=256)  # With it stays all that does not depend on a call's sizes.
    def of(view: Contraction, gpu: Gpu) -> "Product":
        """If w has too few columns to fill a strip, x may do better in its place."""
        if view.can_transpose and view.rows.is_static:
            columns, rows = static(view.columns.size), static(view.rows.size)
            if columns < min(rows, gpu.fma.rows):
                view = view.transposed()
        return Product(view, gpu)

    @property
    def layout(self) -> ActivationLayout | None:
        return self.view.x.layout

    @cached_property
    def instruction(self) -> WarpInstruction:
        """Arrays of 16-bit floats are multiplied as they are."""
        if self.layout:
            return warp_instruction(self.layout)
        x, w = (_HALVES.get(each.tile(1, 1).format, F32) for each in (self.view.x, self.view.w))
        return instruction_for(x, w, self.gpu)

    @property
    def by_warp_groups(self) -> bool:
        return bool(self.gpu.warp_group and self.instruction.types and self.view.w.decoder)

    @cached_property
    def slab(self) -> Layout:
        """One row of activations across shared memory's banks. A lane is a piece that a swizzle keeps together."""
        operand, row, granule = self.instruction.activations, self.gpu.bank_row, self.gpu.levels[0].granule
        if self.by_warp_groups:  # The copy engine and `wgmma` agree on theirs.
            row, granule = self.gpu.swizzle_bytes, COPY_BYTES
        nbytes, loaded = operand.element.nbytes, operand.layout.only(Axis.THREAD, Axis.SLOT).shape[1]
        piece = math.lcm(granule, COPY_BYTES, loaded * nbytes if self.instruction.types else 1)
        pieces = spatial(1, math.lcm(row, piece) // piece).spatial(1, piece // nbytes, axis=Axis.SLOT)
        return pieces * operand.layout.only(Axis.FIELD)

    @property
    def span(self) -> int:
        """The columns that are decoded at once: whole runs, and whole steps of the instruction."""
        return math.lcm(self.gpu.fma.depth, self.instruction.depth)

    @property
    def strips(self) -> int:
        return max(ceil_div(static(self.view.columns.size), self.gpu.fma.rows), 1)

    @property
    def unit(self) -> int:
        """The columns of the least step."""
        return math.lcm(self.slab.shape[1], self.span)

    @property
    def columns(self) -> int:
        return self.layout.columns if self.layout else round_up(static(self.view.length), self.unit)

    def x_tile(self, tiling: Tiling, rows: int) -> Tile:
        """The activations' moves. Rows that are read together are swizzled, to lie in different banks."""
        operand, height = self.instruction.activations, self.instruction.height
        layout = repeat(1, tiling.depth // self.slab.shape[1]).repeat(tiling.rows, 1) * self.slab
        tile = self.view.x.tile(rows, static(self.view.length))
        tile = (tile if self.instruction.scales else tile.convert(operand.element)).pad(*layout.shape)
        tile = tile.slice(*layout.shape).map(replace(layout, is_swizzled=height > 1), Memory.SHARED)
        if self.by_warp_groups:
            return tile
        # One load gives as many operands as the threads can name the rows of.
        operands = self.gpu.warp // (height * operand.layout.extent(Axis.LANE)) if self.instruction.types else 1
        loaded = spatial(min(operands, tiling.rows // height), 1) * operand.layout
        return tile.slice(*loaded.shape).map(loaded, Memory.REGISTER)

    def w_tile(self, tiling: Tiling) -> Tile:
        """The weight's moves. It is decoded in the multiply-add's layout, and then taken as the instruction's."""
        fma, operand = self.gpu.fma, self.instruction.weights
        step = tiling.warps * fma.rows, tiling.depth
        tile = self.view.w.tile(static(self.view.columns.size), static(self.view.length)).pad(*step).slice(*step)
        if self.view.w.decoder:  # No other thread needs a plain array's elements, so those come straight from memory.
            tile = tile.map(tile.layout, Memory.SHARED)
        tile = tile.slice(fma.rows, self.span).map(fma.weights.layout, Memory.REGISTER)
        return (tile if self.instruction.scales else tile.convert(operand.element)).map(operand.layout)

    def problem(self, size: Callable[[Expr], int]) -> Problem:
        """The solver's problem at a call's sizes. A grouped product's batches are uneven, so it gets spare rows."""
        ragged = self.view.ragged
        batches, rows = ragged.evenly(size) if ragged else (static(self.view.batch.size), size(self.view.rows.size))
        return replace(self._one_row, batches=batches, rows=min(rows + rows // 2, size(self.view.rows.size)))

    @cached_property
    def _one_row(self) -> Problem:
        w, instruction, unit = self.view.w.decoder, self.instruction, self.unit
        bits, decode = float(instruction.weights.element.bits), 4.0
        if w:
            packing, recipe = w.packing, w.packing.recipe
            bits = sum(8 * math.prod(plane.shape) * plane.dtype.nbytes for plane in packing.planes)
            bits /= math.prod(packing.tile.shape)
            decode = recipe.integer_operations if instruction.weights.element.bits == 8 else recipe.float_operations
            # A step takes whole blocks of the scales too, so that they are copied with it.
            blocks = (plane.covers[1] for plane in packing.planes if plane.covers[1] < self.columns)
            unit = math.lcm(unit, packing.span, *(math.gcd(each, self.columns, _LONGEST_STAGED) for each in blocks))
        factors = self.layout.scales_sums + self.layout.has_totals if self.layout else 0
        return Problem(
            1, 1, self.strips, self.gpu.fma.rows, self.columns, instruction,
            unit, bits, decode, factors, bool(w), self.by_warp_groups,
        )  # fmt: skip


@dataclass(frozen=True, slots=True)
class Piece:
    """The steps of one tile that fall to a block."""

    tile: Expr
    first: Expr
    count: Expr
    batch: Expr
    row: Expr  # The tile's first, as is its strip.
    strip: Expr
    end: Expr  # The rows of its batch.


class Work:
    """What the parts of the template share while it is built."""

    def __init__(self, k: Builder, product: Product, tiling: Tiling) -> None:
        self.k, self.product, self.tiling, self.view = k, product, tiling, product.view
        self.instruction, self.down = product.instruction, ceil_div(product.view.rows.size, tiling.rows)
        self.x, self.w = product.x_tile(tiling, tiling.rows), product.w_tile(tiling)
        self.steps, self.across = product.columns // tiling.depth, ceil_div(product.strips, tiling.warps)
        self.total = self.view.batch.size * self.across * self.down * self.steps
        self.blocks = (self.total + SHARE - 1) // SHARE

    def pieces(self, block: Expr) -> Iterator[Piece]:
        """Tiles that follow each other share their strips, so the blocks that run together read a weight once."""
        k, steps = self.k, self.steps
        start, end = self.small("start", block * SHARE), self.small("end", minimum((block + 1) * SHARE, self.total))
        down = self.small("down", self.down)
        for later in k.serial(self.small("tiles", end + steps - 1) // steps - start // steps, "piece"):
            tile = self.small("tile", start // steps + later)
            first, rest = self.small("first", maximum(start - tile * steps, 0)), self.small("rest", tile // down)
            count = self.small("count", minimum(end - tile * steps, steps) - first)
            batch = k.let("batch", rest // self.across) if self.view.batch.variables else lift(0)
            row = self.small("row", (tile - rest * down) * self.tiling.rows)
            strip, last = k.let("strip", rest % self.across * self.tiling.warps), self.view.rows_in(batch)
            if self.view.ragged:
                with k.when(row < (last := self.small("rows", last))):
                    yield Piece(tile, first, count, batch, row, strip, last)
            else:
                yield Piece(tile, first, count, batch, row, strip, last)

    def small(self, name: str, value: Expr) -> Expr:
        """An index that is known to be small, so that its divisions take 32 bits."""
        return self.k.let(name, value, below=MOST_BLOCKS)

    def gathered(self, factor: Operand, piece: Piece, row: Expr, columns: Expr, step: Expr) -> Expr:
        """A plain factor, through its index map. It is zero past the end of the sum."""
        assert isinstance(factor, ArrayOperand)
        length = static(self.view.length)
        inside = self.k.let("step", minimum(step, length - 1), below=length)
        return select(step < length, self.view.bind(factor.value, piece.batch, row, columns, inside), 0)

    def strip(self, piece: Piece, warp: Expr) -> Expr:
        """A warp past the last strip repeats it, and stores nothing."""
        is_ragged = self.product.strips % self.tiling.warps
        own = minimum(piece.strip + warp, self.product.strips - 1) if is_ragged else piece.strip + warp
        own = self.k.let("own_strip", own, below=self.product.strips)
        if not isinstance(self.view.w, PackedOperand):
            return own
        return self.k.let("stored_strip", self.view.bind(self.view.w.first_strip, piece.batch) + own)

    def stored_row(self, piece: Piece, row: Expr) -> Expr:
        """Where a row of the product lies among the encoded activations."""
        assert isinstance(self.view.x, EncodedOperand)
        return simplify(self.view.bind(self.view.x.row, piece.batch)) + row

    @property
    def activations(self) -> Activations:
        assert isinstance(self.view.x, EncodedOperand)
        return self.view.x.activations
