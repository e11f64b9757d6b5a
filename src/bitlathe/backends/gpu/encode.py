"""Activations rounded and stored for a GPU's instruction, as definitions that the rules schedule."""

from collections.abc import Callable
from functools import lru_cache

from bitlathe.backends.gpu.activations import source_column
from bitlathe.decode.lanewise import magnitude_bits, nearest_code, nearest_integer, ratio_to, scale_for, value_of
from bitlathe.graph.groups import Encode
from bitlathe.ir.compute import Compute, reduce, scatter
from bitlathe.ir.expr import Buffer, Expr, Op, lift, minimum, select
from bitlathe.ir.types import f32, float_type, i32, u32
from bitlathe.ir.walk import applied
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu


@lru_cache(maxsize=256)  # The same definitions each time, and so the same kernels.
def encoding_steps(encode: Encode, gpu: Gpu) -> list[Compute]:
    output, layout = encode.output, encode.output.layout
    element, instruction, last = layout.format.element, layout.instruction, output.values.shape[0] - 1

    def given(row: Expr, column: Expr) -> Expr:
        if not encode.columns:
            return lift(0, f32)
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
            is_tf32 = instruction.activations.element == f32 and instruction is not gpu.fma
            return ptx.to_tf32(value).bitcast(f32) if is_tf32 else value.cast(float_type(element))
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
