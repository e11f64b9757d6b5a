"""From packed planes to values and to instructions' operands, in registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from bitlathe.decode.lanewise import value_of, widened, widening_unit
from bitlathe.decode.packing import VECTOR_ORDER, Packing, Storage
from bitlathe.decode.recipe import Route
from bitlathe.dsl.builder import array
from bitlathe.formats.elements import Float, Int
from bitlathe.formats.format import F16, Format
from bitlathe.ir.expr import Buffer, Expr, Intrinsic, flatten, fma, iota, lift, lookup, select
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.layout import Axis, Layout
from bitlathe.ir.types import DType, f16, f32, float_type, i32, u8, u16, u32
from bitlathe.targets.cpu import Instruction


@dataclass(frozen=True, slots=True)
class Reader:
    """Reads any elements of a stored matrix, exactly as the reference decoder gives them."""

    storage: Storage
    plane: Buffer
    parts: dict[str, "Reader"]

    @staticmethod
    def of(storage: Storage, planes: Iterator[Buffer]) -> "Reader":
        return Reader(storage, next(planes), {role: Reader.of(part, planes) for role, part in storage.parts})

    def element(self, row: Expr, column: Expr) -> Expr:
        storage, element = self.storage, self.storage.format.element
        block, place = (row // storage.lanes, column // storage.span), _place(storage.tile.layout, row, column)
        if element.bits > 8:
            return self.plane[*block, 0, place].bitcast(float_type(element)).cast(f32)
        code = _field(storage, column, lambda vector: self.plane[*block, vector, place].cast(u32), ones=1)
        value, shared = value_of(code, element), self.shared(row, column)
        value = value - shared["zero"] if "zero" in shared else value
        value = value * shared["scale"] if "scale" in shared else value
        return value + shared["minimum"] if "minimum" in shared else value

    def shared(self, row: Expr, column: Expr) -> dict[str, Expr]:
        """The parts of the block that holds an element."""
        height, width = self.storage.sharing
        return {role: part.element(row // height, column // width) for role, part in self.parts.items()}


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
        if grid and instruction.is_integer:
            how = "shifted and masked" if grid.counts else "shuffled from its table"
            how += "" if grid.exact else ", which is rounded to int8"
        return f"{packing.format} packed as {layout}, {how}"

    def element(self, row: Expr, column: Expr) -> Expr:
        return self._reader.element(row, column)

    def shared(self, strip: Expr, column: Expr) -> dict[str, Expr]:
        """The scales of a strip's rows at a column, and their zero points or minimums."""
        return self._reader.shared(self._rows(strip), column)

    def unit(self, instruction: Instruction) -> float:
        recipe, element = self.packing.recipe, self.packing.format.element
        if recipe.grid and (instruction.is_integer or recipe.route is Route.INTEGERS):
            return recipe.grid.unit
        return widening_unit(element, f16) if isinstance(element, Float) and recipe.route is Route.HALVES else 1

    def operand(self, instruction: Instruction, strip: Expr, column: Expr, is_scaled: bool) -> Expr:
        """The weight operand of the step at `column`. If it is not scaled here, its sums must be, by `factors`."""
        if self.packing.recipe.route is Route.STORED:
            return self.element(self._rows(strip), column)
        if instruction.is_integer:
            return self._slots(self._integers(strip, column), instruction.weights.element, column)
        if not is_scaled:
            return self._level(strip, column)
        level, shared = self._level(strip, column), self.shared(strip, column)
        recipe, scale = self.packing.recipe, shared["scale"]
        bias = self._byte_bias - recipe.grid.centre if recipe.grid and recipe.route is Route.INTEGERS else 0
        if "zero" in shared:
            return (level - bias - shared["zero"] if bias else level - shared["zero"]) * scale
        if 0 < bias < 256 and significant_bits(self.packing.format) + 8 <= 24:
            value = fma(level, scale, scale * -bias)  # Both products are exact, so this is right even if not fused.
        else:
            value = (level - bias if bias else level) * scale
        return value + self._in_units(shared["minimum"], instruction) if "minimum" in shared else value

    def factors(self, strip: Expr, column: Expr) -> tuple[Expr, ...]:
        """What multiplies the sums of unscaled operands, and what, if anything, multiplies the activations' sum."""
        recipe, shared = self.packing.recipe, self.shared(strip, column)
        scale, centre = shared["scale"], recipe.grid.centre if recipe.grid else 0
        if "zero" in shared:
            return scale, (centre - shared["zero"]) * scale
        if "minimum" in shared:
            minimum = self._in_units(shared["minimum"], recipe.instruction)
            return scale, fma(scale, centre, minimum) if centre else minimum
        return (scale,)

    @property
    def _reader(self) -> Reader:
        return Reader.of(self.packing, iter(self.planes))

    @property
    def _byte_bias(self) -> int:
        """What makes a grid's integers unsigned bytes."""
        assert self.packing.recipe.grid
        return -self.packing.recipe.grid.lowest

    def _in_units(self, value: Expr, instruction: Instruction) -> Expr:
        return value if self.unit(instruction) == 1 else value * (1 / self.unit(instruction))

    def _rows(self, strip: Expr) -> Expr:
        return strip * self.packing.lanes + iota(self.packing.lanes)

    def _codes(self, strip: Expr, column: Expr) -> Expr:
        """The vector that holds a column, with a code in each byte."""
        packing, plane = self.packing, self.planes[0]

        def words(vector: Expr) -> Expr:
            return plane[strip, column // packing.span, vector, iota(plane.extents[3])].bitcast(u32)

        return _field(packing, column, words, ones=0x01010101).bitcast(u8)

    def _integers(self, strip: Expr, column: Expr, bias: int | None = None) -> Expr:
        """That vector as the grid's integers plus a bias, by default the instruction's."""
        recipe, codes = self.packing.recipe, self._codes(strip, column)
        assert recipe.grid
        integers = (np.array(recipe.grid.integers) + (recipe.bias if bias is None else bias)).astype(np.uint8)
        return codes + int(integers[0]) if recipe.grid.counts else lookup(integers, codes)

    def _slots(self, vector: Expr, slot: DType, column: Expr) -> Expr:
        """The column's bytes of a vector, each widened with zeros to fill its slot."""
        if slot.bits == 8:
            return vector.bitcast(slot)
        unsigned = u16 if slot.bits == 16 else u32
        start = _place(self.packing.tile.layout, lift(0), column) % slot.nbytes * 8
        return (vector.bitcast(unsigned) >> start.cast(unsigned) & 0xFF).bitcast(slot)

    def _level(self, strip: Expr, column: Expr) -> Expr:
        """The column's elements as f32, in units, and with the bias of their bytes if they come from integers."""
        route, element = self.packing.recipe.route, self.packing.format.element
        if route is Route.INTEGERS:
            return self._slots(self._integers(strip, column, self._byte_bias), i32, column).cast(f32)
        if route is not Route.HALVES:
            return value_of(self._slots(self._codes(strip, column), u32, column), element)
        assert isinstance(element, Float)
        position, lanes = self.packing.tile.layout.locate((lift(0), column)), self.packing.lanes
        widen = self.packing.recipe.widen_halves
        assert widen
        both = widen(widened(self._codes(strip, column).bitcast(u16), element, position[Axis.BYTE] * 8))
        return select(position[Axis.STEP].equals(0), _half(lanes, 0)(both), _half(lanes, 1)(both))


def significant_bits(format: Format) -> int:
    """The most that a scale has, if it is also far from the ends of f32's range. Otherwise all 24."""
    scale = format.scale
    if scale and isinstance(scale.element, Int) and scale.parts == {"scale": F16}:
        return 11 + scale.element.bits
    return 11 if scale == F16 else 24


def _place(layout: Layout, row: Expr, column: Expr) -> Expr:
    """Which element of a vector holds a code."""
    position, axes = layout.locate((row, column)), VECTOR_ORDER
    return flatten(tuple(lift(position[axis]) for axis in axes), tuple(lift(layout.extent(axis)) for axis in axes))


def _field(storage: Storage, column: Expr, words: Callable[[Expr], Expr], ones: int) -> Expr:
    """A column's codes, from the `words` of each vector of its block. `ones` has a bit for each byte that counts."""
    bits = storage.format.element.bits
    start = lift(storage.tile.layout.locate((lift(0), column))[Axis.FIELD] * bits)
    shift, mask = (start % 8).cast(u32), (1 << bits) - 1
    if 8 % bits == 0:
        return words(lift(0)) if bits == 8 else words(lift(0)) >> shift & mask * ones
    # Once the column is a constant, a field that lies in one byte takes nothing of `second`, and it is never loaded.
    first, second = words(start // 8) >> shift, words((start + bits - 1) // 8) << 8 - shift
    low = lift(0xFF, u32) >> shift & mask
    return first & low * ones | second & (low ^ mask) * ones


@cache
def _half(lanes: int, which: int) -> Intrinsic:
    picks, type = range(which * lanes, (which + 1) * lanes), f"<{2 * lanes} x float>"
    llvm = (
        f"{{out}} = shufflevector {type} {{0}}, {type} poison, <{lanes} x i32> <{', '.join(f'i32 {p}' for p in picks)}>"
    )
    return Intrinsic(f"half_{which}", (f32.vector(2 * lanes),), f32.vector(lanes), llvm, lambda whole: whole[picks])
