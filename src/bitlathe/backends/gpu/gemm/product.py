"""A contraction as a GPU sees it: its instruction, its problem for the solver, and the pieces that a block takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from bitlathe.backends.gpu.activations import tensor_cores_for
from bitlathe.backends.gpu.gemm.cost import Problem, Tiling
from bitlathe.backends.gpu.launch import MOST_BLOCKS
from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.operands import ArrayOperand, EncodedOperand, Operand, PackedOperand
from bitlathe.formats.format import BF16, F16
from bitlathe.graph.contraction import Contraction
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, Size, ceil_div, lift, maximum, minimum, round_up, select, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import bf16, f16
from bitlathe.locks import cached_property
from bitlathe.targets.nvidia import STRIP, Gpu, WarpInstruction
from bitlathe.targets.ptx import SWIZZLE_BYTES

SHARE: Final = Size("share")
_LONGEST_STAGED_GROUP: Final = 128


@dataclass(frozen=True)
class Product:
    view: Contraction
    gpu: Gpu

    @staticmethod
    def of(view: Contraction, gpu: Gpu) -> "Product":
        """If w has too few columns to fill a strip, x may do better in its place."""
        if view.can_transpose and view.rows.is_static:
            columns, rows = static(view.columns.size), static(view.rows.size)
            if columns < min(rows, STRIP):
                view = view.transposed()
        return Product(view, gpu)

    @property
    def layout(self) -> ActivationLayout | None:
        return self.view.x.layout

    @cached_property
    def instruction(self) -> WarpInstruction:
        """Arrays of 16-bit floats are multiplied as they are, if both have one type."""
        if self.layout:
            assert isinstance(self.layout.instruction, WarpInstruction)
            return self.layout.instruction
        types = {factor.tile(1, 1).format for factor in (self.view.x, self.view.w)}
        format = F16 if types == {f16} else BF16 if types == {bf16} else None
        return (format and tensor_cores_for(format.element, self.gpu)) or self.gpu.fma

    @property
    def slab(self) -> int:
        """The columns in a row of a tile of activations."""
        return SWIZZLE_BYTES // self.instruction.activations.element.nbytes

    @property
    def strips(self) -> int:
        return max(ceil_div(static(self.view.columns.size), STRIP), 1)

    @property
    def columns(self) -> int:
        return self.layout.columns if self.layout else round_up(static(self.view.length), self.slab)

    def problem(self, rows: int) -> Problem:
        w, instruction, unit = self.view.w.decoder, self.instruction, self.slab
        bits, decode = float(instruction.weights.element.bits), 4.0
        if w:
            packing, recipe = w.packing, w.packing.recipe
            bits = sum(8 * math.prod(plane.shape) * plane.dtype.nbytes for plane in packing.planes)
            bits /= math.prod(packing.tile.shape)
            decode = recipe.integer_operations if instruction.weights.element.bits == 8 else recipe.float_operations
            group = packing.group if packing.group < self.columns else 1
            unit = math.lcm(unit, packing.span, math.gcd(group, _LONGEST_STAGED_GROUP))
        factors = self.layout.scales_sums + self.layout.has_totals if self.layout else 0
        return Problem(
            static(self.view.batch.size), rows, self.strips, self.columns, instruction,
            unit, bits, decode, factors, bool(w),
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


class Work:
    """What the parts of the template share while it is built."""

    def __init__(self, k: Builder, product: Product, tiling: Tiling) -> None:
        self.k, self.product, self.tiling, self.view = k, product, tiling, product.view
        self.instruction, self.m = product.instruction, product.view.rows.size
        self.steps, self.across = product.columns // tiling.depth, ceil_div(product.strips, tiling.warps)
        self.total = self.view.batch.size * self.across * ceil_div(self.m, tiling.rows) * self.steps
        self.blocks = (self.total + SHARE - 1) // SHARE

    def pieces(self, block: Expr) -> Iterator[Piece]:
        """Tiles that follow each other share their strips, so the blocks that run together read a weight once."""
        k, steps = self.k, self.steps
        start, end = self.small("start", block * SHARE), self.small("end", minimum((block + 1) * SHARE, self.total))
        down = self.small("down", ceil_div(self.m, self.tiling.rows))
        for later in k.serial(self.small("tiles", end + steps - 1) // steps - start // steps, "piece"):
            tile = self.small("tile", start // steps + later)
            first, rest = self.small("first", maximum(start - tile * steps, 0)), self.small("rest", tile // down)
            count = self.small("count", minimum(end - tile * steps, steps) - first)
            batch = k.let("batch", rest // self.across) if self.view.batch.variables else lift(0)
            row = self.small("row", (tile - rest * down) * self.tiling.rows)
            yield Piece(tile, first, count, batch, row, k.let("strip", rest % self.across * self.tiling.warps))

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
        w = self.view.w
        return (
            self.k.let("stored_strip", self.view.bind(w.first_strip, piece.batch) + own)
            if isinstance(w, PackedOperand)
            else own
        )

    def stored_row(self, piece: Piece, row: Expr) -> Expr:
        """Where a row of the product lies among the encoded activations."""
        assert isinstance(self.view.x, EncodedOperand)
        return simplify(self.view.bind(self.view.x.row, piece.batch)) + row

    @property
    def activations(self) -> Activations:
        assert isinstance(self.view.x, EncodedOperand)
        return self.view.x.activations
