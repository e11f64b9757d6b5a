"""From packed planes to instructions' operands, a whole vector at a time, in registers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bitlathe.decode.fields import digits_of, field_number, field_of, following_of, windows_of
from bitlathe.decode.grid import xor_halves
from bitlathe.decode.lanewise import function_of, value_of, widened, widening_unit
from bitlathe.decode.packing import Packing
from bitlathe.decode.reader import Reader
from bitlathe.decode.recipe import BYTES_PER_LANE, Route
from bitlathe.decode.scaling import Scaling
from bitlathe.decode.vectors import bytes_at
from bitlathe.formats.codebooks import Radix, Trellis
from bitlathe.formats.elements import Float, Int
from bitlathe.formats.format import F16, Format
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, iota, lift, lookup, minimum, pick, select
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.layout import Axis
from bitlathe.ir.types import DType, bf16, f16, f32, i8, i32, u8, u16, u32
from bitlathe.targets.instruction import Instruction


@dataclass(frozen=True, slots=True)
class Decoder(Composite):
    """Reads a packed weight, given the buffers of its planes.

    Operands, scales and offsets come in multiples of a `unit`, by which a finished total is multiplied once.
    """

    packing: Packing
    planes: tuple[Buffer, ...]

    @staticmethod
    def for_weight(name: str, packing: Packing) -> "Decoder":
        return Decoder(packing, tuple(array(f"{name}.{p.name}", p.dtype, *p.shape) for p in packing.planes))

    def description(self, instruction: Instruction) -> str:
        packing, grid = self.packing, self.packing.recipe.grid
        layout = str(packing.tile.layout).replace("(0:", "(n:").replace("(1:", "(k:")
        how = packing.recipe.route.value
        if grid and instruction.is_integer and packing.recipe.route is not Route.FACTORS:
            how = "shifted and masked" if grid.counts else "shuffled from its table"
            if packing.in_words:
                how = (Route.COMPUTED if function_of(packing.format.element) else Route.TABLE).value
            how += "" if grid.exact else ", which is rounded to int8"
        return f"{packing.format} packed as {layout}, {how}"

    def element(self, row: Expr, column: Expr) -> Expr:
        return self.reader.element(row, column)

    def scaling(self, rows: Expr, column: Expr) -> Scaling:
        return self.reader.scaling(rows, column)

    def unit(self, instruction: Instruction) -> float:
        recipe, element = self.packing.recipe, self.packing.format.element
        if recipe.grid and (instruction.is_integer or recipe.route in (Route.INTEGERS, Route.FACTORS)):
            return recipe.grid.unit
        return widening_unit(element, f16) if isinstance(element, Float) and recipe.route is Route.HALVES else 1

    def operand(self, instruction: Instruction, strip: Expr, column: Expr, is_scaled: bool) -> Expr:
        """The weight operand of the step at `column`. If it is not scaled here, its sums must be, by `factors`."""
        if self.packing.recipe.route is Route.STORED:
            return self._stored(instruction, strip, column)
        if instruction.is_integer and self.packing.recipe.route is Route.FACTORS:
            return self._products(strip, column)
        if instruction.is_integer:
            return self._slots(self._integers(strip, column), instruction.weights.element, column)
        if not is_scaled:
            return self._level(strip, column)
        recipe, scaling = self.packing.recipe, self.scaling(self.rows(strip), column).in_units(self.unit(instruction))
        bias = self._byte_bias - recipe.grid.centre if recipe.grid and recipe.route is Route.INTEGERS else 0
        is_exact = 0 < bias < 256 and significant_bits(self.packing.format) + 8 <= 24
        return scaling.value(self._level(strip, column), bias, is_exact)

    def factors(self, rows: Expr, column: Expr, instruction: Instruction) -> tuple[Expr, ...]:
        """What multiplies the sums of unscaled operands, and what, if anything, multiplies the activations' sum."""
        grid = self.packing.recipe.grid
        return self.scaling(rows, column).in_units(self.unit(instruction)).factors(grid.centre if grid else 0)

    def rows(self, strip: Expr) -> Expr:
        """The rows of a strip, one to a lane."""
        return strip * self.packing.lanes + iota(self.packing.lanes)

    @property
    def reader(self) -> Reader:
        return Reader.of(self.packing, iter(self.planes))

    @property
    def _byte_bias(self) -> int:
        """What makes a grid's integers unsigned bytes."""
        assert self.packing.recipe.grid
        return -self.packing.recipe.grid.lowest

    def _stored(self, instruction: Instruction, strip: Expr, column: Expr) -> Expr:
        """Floats of 16 bits or more. Where they lie in pairs, they are bf16, and each is the upper half of an f32."""
        packing, plane = self.packing, self.planes[0]
        if packing.span == 1:
            return self.element(self.rows(strip), column)
        pairs = plane[strip, column // 2, 0, iota(plane.extents[3])]
        if instruction is packing.recipe.instruction:
            return pairs.bitcast(bf16)
        return (pairs.bitcast(u32) >> (column % 2 * 16).cast(u32) << 16).bitcast(f32)

    def _fields(self, take: Callable[..., Expr], strip: Expr, column: Expr) -> Expr:
        """What one of the functions of `fields` takes from the block that holds a column."""
        packing, plane, word = self.packing, self.planes[0], self.packing.recipe.word

        def words(vector: Expr) -> Expr:
            return plane[strip, column // packing.span, vector, iota(plane.extents[3])].bitcast(word)

        if isinstance(element := packing.format.element, Radix):
            return digits_of(element, field_number(packing, column), lambda vector: words(vector).bitcast(u8))
        return take(packing, column, words, word, 0x01010101 >> 32 - word.bits).bitcast(u8)

    def _codes(self, strip: Expr, column: Expr) -> Expr:
        """The vector that holds a column, with an index in each byte."""
        take = windows_of if isinstance(self.packing.format.element, Trellis) else field_of
        codes, table = self._fields(take, strip, column), self.reader.table(self.rows(strip), column)
        return codes if table is None else codes | (table.broadcast(self.packing.lanes) * 0x01010101).bitcast(u8)

    def _integers(self, strip: Expr, column: Expr, bias: int | None = None) -> Expr:
        """The vector that holds a column, as the grid's integers plus a bias, by default the instruction's."""
        recipe, bias = self.packing.recipe, self.packing.recipe.bias if bias is None else bias
        assert recipe.grid
        if recipe.in_words:
            first, code_at = column // BYTES_PER_LANE * BYTES_PER_LANE, partial(self.reader.code, self.rows(strip))
            rows, columns = recipe.layout.contents()
            in_order = bytes_at(code_at, self.packing.format.element, recipe.grid, bias, first)
            return pick(in_order, rows * BYTES_PER_LANE + columns)
        if halves := xor_halves(self.packing.format.element, recipe.grid, bias):
            own, following = (self._fields(take, strip, column) for take in (field_of, following_of))
            return lookup(halves[0], own) ^ lookup(halves[1], following)
        codes, integers = self._codes(strip, column), (np.array(recipe.grid.integers) + bias).astype(np.uint8)
        return codes + int(integers[0]) if recipe.grid.counts else lookup(integers, codes)

    def _slots(self, vector: Expr, slot: DType, column: Expr) -> Expr:
        """The column's bytes of a vector, each widened with zeros to fill its slot."""
        if slot.bits == 8:
            return vector.bitcast(slot)
        unsigned = u16 if slot.bits == 16 else u32
        start = lift(self.packing.recipe.layout.offset((lift(0), column))) % slot.nbytes * 8
        return (vector.bitcast(unsigned) >> start.cast(unsigned) & 0xFF).bitcast(slot)

    def _products(self, strip: Expr, column: Expr) -> Expr:
        """Small floats as integers of 16 bits, for the step that holds a column."""
        element, multiply, codes = self.packing.format.element, self.packing.recipe.helper, self._codes(strip, column)
        assert isinstance(element, Float) and multiply
        one, exponents = 1 << element.mantissa, 1 << element.exponent
        # A subnormal's magnitude is below `one`, and is its significand as it stands.
        significands = minimum(codes & exponents * one - 1, codes & one - 1 | one)
        powers = 1 << np.maximum(np.arange(exponents) - 1, 0)
        upper_bits = (codes.bitcast(u32) >> element.mantissa & (2 * exponents - 1) * 0x01010101).bitcast(u8)
        signed_powers = lookup(np.concatenate([powers, -powers]).astype(np.uint8), upper_bits).bitcast(i8)
        byte = lift(self.packing.tile.layout.locate((lift(0), column))[Axis.BYTE])
        return multiply((significands.bitcast(u16) & (0xFF * (1 + 0xFF * byte)).cast(u16)).bitcast(u8), signed_powers)

    def _level(self, strip: Expr, column: Expr) -> Expr:
        """The column's elements as f32, in units, and with the bias of their bytes if they come from integers."""
        route, element = self.packing.recipe.route, self.packing.format.element
        if route is Route.INTEGERS:
            return self._slots(self._integers(strip, column, self._byte_bias), i32, column).cast(f32)
        if self.packing.in_words:
            return self.reader.level(self.rows(strip), column)
        position, lanes = self.packing.tile.layout.locate((lift(0), column)), self.packing.lanes
        if route is Route.FACTORS:
            pairs = self._products(strip, column).bitcast(i32)
            return (pairs << (16 - 16 * position[Axis.SLOT]).cast(i32) >> 16).cast(f32)
        if route is not Route.HALVES:
            return value_of(self._slots(self._codes(strip, column), u32, column), element)
        assert isinstance(element, Float)
        widen = self.packing.recipe.helper
        assert widen
        both = widen(widened(self._codes(strip, column).bitcast(u16), element, position[Axis.BYTE] * 8))
        return select(position[Axis.STEP].equals(0), pick(both, range(lanes)), pick(both, range(lanes, 2 * lanes)))


def significant_bits(format: Format) -> int:
    """How many significant bits a scale can have. It is all 24 unless scales stay far from f32's limits."""
    scale = format.scale
    if scale and isinstance(scale.element, Int) and scale.parts == {"scale": F16}:
        return 11 + scale.element.bits
    return 11 if scale == F16 else 24
