"""Activations rounded and stored for a GPU's instruction, as definitions that fuse into their neighbours."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bitlathe.backends.gpu.activations import scales_totals, source_column, warp_instruction
from bitlathe.decode.lanewise import (
    magnitude_bits,
    nearest_code,
    nearest_integer,
    outer_scale_for,
    ratio_to,
    scale_code,
    scale_for,
    value_of,
)
from bitlathe.graph.graph import Graph
from bitlathe.graph.groups import Encode
from bitlathe.graph.ops.rotation import rotated
from bitlathe.ir.compute import Compute, compute, reduce, scatter
from bitlathe.ir.expr import Buffer, Expr, Op, lift, minimum, select
from bitlathe.ir.functions import is_nan
from bitlathe.ir.types import f32, float_type, i32, u32
from bitlathe.ir.walk import applied
from bitlathe.targets.nvidia import Gpu


def encoding_steps(encode: Encode, gpu: Gpu) -> list[Compute]:
    output, layout = encode.output, encode.output.layout
    if layout.rotation > 1:
        g, shape = Graph(), (output.values.shape[0], encode.columns)
        y = rotated(
            g, g.compute("unrotated", shape, lambda *at: applied(encode.value, encode.axes, at)), layout.rotation
        )
        rest = replace(encode, value=y[encode.axes], output=replace(output, layout=replace(layout, rotation=1)))
        return [*g.computes, *encoding_steps(rest, gpu)]
    format, element = layout.format, layout.format.element
    instruction, last = warp_instruction(layout), output.values.shape[0] - 1

    def given(row: Expr, column: Expr) -> Expr:
        if not encode.columns:
            return lift(0, f32)
        if encode.columns == layout.columns and layout.columns % layout.group == 0:
            return applied(encode.value, encode.axes, (row, column))
        value = applied(encode.value, encode.axes, (row, minimum(column, encode.columns - 1)))
        return select(column < encode.columns, value, 0)

    def peak(row: Expr, first: Expr, count: int) -> Expr:
        return reduce(Op.MAX, count, lambda i: magnitude_bits(given(row, first + i)))

    def outer(row: Expr) -> Expr | None:
        return output.outer_scales[row] if format.has_outer_scale else None

    def outer_scale(row: Expr) -> Expr:
        return outer_scale_for(peak(row, lift(0), layout.columns), format)

    def scale(group: Expr, row: Expr) -> Expr:
        """Where the outer scale is left to the totals, it is left out here."""
        largest = peak(row, group * layout.group, layout.group)
        if not instruction.scales and not scales_totals(layout):
            return scale_for(largest, format, outer(row))
        code = scale_code(largest, format, outer(row))
        return code if instruction.scales else inner_scale(code)

    def inner_scale(code: Expr) -> Expr:
        assert format.scale
        return value_of(code.cast(u32), format.scale.element)

    def stored_scale(group: Expr, row: Expr) -> Expr:
        return of_rows.output[row] if of_rows else output.scales[group, row]

    def operand(row: Expr, place: Expr) -> Expr:
        column = source_column(place, instruction, gpu)
        value, group = given(row, column), column // layout.group
        if not format.is_scaled:
            is_tf32 = element.bits > 16 and instruction is not gpu.fma
            return _nearest_tf32(value) if is_tf32 else value.cast(float_type(element))
        own = inner_scale(output.scales[row, group]) if instruction.scales else stored_scale(group, row)
        ratio = ratio_to(own * output.outer_scales[row] if scales_totals(layout) else own, value)
        if instruction.is_integer:
            return nearest_integer(ratio, element)
        code = nearest_code(ratio, element)
        return code if instruction.inputs == element else value_of(code.bitcast(u32), element) * own

    def operands(row: Expr, place: Expr) -> Expr:
        first, *others = (operand(row, place * instruction.fields + at) for at in range(instruction.fields))
        return sum((other << (at + 1) * element.bits for at, other in enumerate(others)), first)

    def total(segment: Expr, row: Expr) -> Expr:
        row = minimum(row, last)
        return reduce(Op.ADD, layout.segment, lambda i: output.values[row, segment * layout.segment + i].cast(i32))

    def padded_scale(group: Expr, row: Expr) -> Expr:
        return stored_scale(group, minimum(row, last)) if of_rows else scale(group, minimum(row, last))

    # A row's only scale is first a plain vector, so that it fuses with a norm before it and with the values.
    has_one = format.is_scaled and not instruction.scales and output.scales.shape[0] is lift(1)
    of_rows = compute("scales", output.values.shape[:1], partial(scale, lift(0))) if has_one else None
    steps = [_filling(output.outer_scales, outer_scale)] if format.has_outer_scale else []
    values = _filling(output.values, operands)
    if instruction.scales:
        steps += _filling(output.scales, lambda row, group: scale(group, row)), values
    elif of_rows:
        steps += of_rows, values, _filling(output.scales, padded_scale)
    else:
        steps += [_filling(output.scales, padded_scale), values] if format.is_scaled else [values]
    return [*steps, _filling(output.totals, total)] if layout.has_totals else steps


def _filling(plane: Buffer, element: Callable[..., Expr]) -> Compute:
    return scatter(plane.shape, lambda *at: plane[at], element)


def _nearest_tf32(value: Expr) -> Expr:
    """`cvt.rna.tf32`, ties away from zero. An epilogue has any number of lanes, which an intrinsic has not."""
    return (select(is_nan(value), 0x7FC00000, value.bitcast(u32) + 0x1000) & 0xFFFFE000).bitcast(f32)
