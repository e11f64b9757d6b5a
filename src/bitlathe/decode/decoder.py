"""From packed words to values and to instructions' operands, in registers."""

from dataclasses import dataclass

from bitlathe.decode.packing import Packing
from bitlathe.dsl.builder import array
from bitlathe.formats.format import Float
from bitlathe.ir.expr import Buffer, Expr, fma, iota, lift
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.layout import Axis
from bitlathe.ir.types import f32, float_type, i32, u32
from bitlathe.targets.cpu import Instruction


@dataclass(frozen=True, slots=True)
class Decoder(Composite):
    """Reads a packed weight, given the buffers of its planes."""

    packing: Packing
    planes: tuple[Buffer, ...]

    @staticmethod
    def for_weight(name: str, packing: Packing) -> "Decoder":
        return Decoder(packing, tuple(array(f"{name}.{p.name}", p.dtype, *p.shape) for p in packing.planes))

    @property
    def description(self) -> str:
        packing = self.packing
        layout = str(packing.tile.layout).replace("(0:", "(n:").replace("(1:", "(k:")
        return f"{packing.format} packed as {layout}"

    def element(self, row: Expr, column: Expr) -> Expr:
        """The weight's value, exactly as the reference decoder gives it."""
        packing = self.packing
        position = packing.tile.layout.locate((row, column))
        word = self.planes[0][row // packing.lanes, column // packing.span, position[Axis.LANE]]
        if isinstance(packing.format.element, Float):
            return word.bitcast(float_type(packing.format.element)).cast(f32)
        bits, scale = packing.format.element.bits, self.scale(row, column)
        start = lift(position[Axis.SLOT] * packing.instruction.weights.element.bits + position[Axis.FIELD] * bits)
        if not packing.bias:
            return (word.bitcast(i32) << (32 - bits - start).cast(i32) >> 32 - bits).cast(f32) * scale
        code = (word >> start.cast(u32) & (1 << bits) - 1).bitcast(i32).cast(f32)
        if packing.format.scale_element.bits < 32:  # Both products are exact, so this is right even if not fused.
            return fma(code, scale, scale * -packing.bias)
        return (code - packing.bias) * scale

    def scale(self, row: Expr, column: Expr) -> Expr:
        packing = self.packing
        lane = packing.tile.layout.without(1).locate((row, column))[Axis.LANE]
        return self.planes[1][row // packing.lanes, column // packing.group, lane].cast(f32)

    def strip_rows(self, strip: Expr) -> Expr:
        return strip * self.packing.lanes + iota(self.packing.lanes)

    def operand(self, instruction: Instruction, strip: Expr, column: Expr) -> Expr:
        """The weight operand of the step at `column`: whole values for floats, biased codes for integers."""
        if not instruction.is_integer:
            return self.element(self.strip_rows(strip), column)
        packing, slot = self.packing, instruction.weights.element
        word: Expr = self.planes[0][strip, column // packing.span, iota(packing.lanes)]
        bits = packing.format.element.bits
        if bits < slot.bits:
            field = packing.tile.layout.locate((lift(0), column))[Axis.FIELD]
            every_slot = sum((1 << bits) - 1 << start for start in range(0, word.dtype.bits, slot.bits))
            word = word >> (field * bits).cast(u32) & every_slot
        return word.bitcast(slot)


def decode_operations(packing: Packing, instruction: Instruction) -> float:
    """Vector operations that `Decoder.operand` takes, on average."""
    bits = packing.format.element.bits
    if not packing.format.is_scaled:
        return 0 if bits == 32 else 1.5
    if not instruction.is_integer:
        return 4  # Shift, mask, convert, scale.
    fields = instruction.weights.element.bits // bits
    return 0 if fields == 1 else 2 - 1 / fields
