"""Activations rounded and stored for a GPU's instruction, as definitions that fuse into their neighbours."""

from collections.abc import Callable

from bitlathe.backends.gpu.activations import source_column
from bitlathe.decode.lanewise import magnitude_bits, nearest_code, nearest_integer, ratio_to, scale_for, value_of
from bitlathe.graph.groups import Encode
from bitlathe.ir.compute import Compute, reduce, scatter
from bitlathe.ir.expr import Buffer, Expr, Op, lift, minimum, select
from bitlathe.ir.functions import is_nan
from bitlathe.ir.types import f32, float_type, i32, u32
from bitlathe.ir.walk import applied
from bitlathe.targets.nvidia import Gpu


def encoding_steps(encode: Encode, gpu: Gpu) -> list[Compute]:
    output, layout = encode.output, encode.output.layout
    element, instruction, last = layout.format.element, layout.instruction, output.values.shape[0] - 1

    def given(row: Expr, column: Expr) -> Expr:
        if not encode.columns:
            return lift(0, f32)
        if encode.columns == layout.columns and layout.columns % layout.group == 0:
            return applied(encode.value, encode.axes, (row, column))
        value = applied(encode.value, encode.axes, (row, minimum(column, encode.columns - 1)))
        return select(column < encode.columns, value, 0)

    def scale(group: Expr, row: Expr) -> Expr:
        row = minimum(row, last)
        peak = reduce(Op.MAX, layout.group, lambda i: magnitude_bits(given(row, group * layout.group + i)))
        return scale_for(peak, layout.format)

    def operand(row: Expr, place: Expr) -> Expr:
        column = source_column(place, instruction, gpu)
        value = given(row, column)
        if not layout.format.is_scaled:
            is_tf32 = element.bits > 16 and instruction is not gpu.fma
            return _nearest_tf32(value) if is_tf32 else value.cast(float_type(element))
        own = output.scales[column // layout.group, row]
        ratio = ratio_to(own, value)
        if instruction.is_integer:
            return nearest_integer(ratio, element)
        code = nearest_code(ratio, element)
        return code if layout.scales_sums else value_of(code.bitcast(u32), element) * own

    def total(segment: Expr, row: Expr) -> Expr:
        row = minimum(row, last)
        return reduce(Op.ADD, layout.segment, lambda i: output.values[row, segment * layout.segment + i].cast(i32))

    planes: list[tuple[Buffer, Callable[..., Expr]]] = [(output.scales, scale)] if layout.format.is_scaled else []
    planes += [(output.values, operand), *([(output.totals, total)] if layout.has_totals else [])]
    return [scatter(plane.shape, lambda *at, plane=plane: plane[at], value) for plane, value in planes]


def _nearest_tf32(value: Expr) -> Expr:
    """`cvt.rna.tf32`, ties away from zero. An epilogue has any number of lanes, which an intrinsic has not."""
    return (select(is_nan(value), 0x7FC00000, value.bitcast(u32) + 0x1000) & 0xFFFFE000).bitcast(f32)
