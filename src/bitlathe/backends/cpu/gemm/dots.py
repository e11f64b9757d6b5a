"""A product of plain arrays, or of bytes and a packed weight, put in the terms of a dot-product instruction.

sum(i32(x) * i32(w))  ->  vpdpbusd(x, w + 128) - 128 * sum(x)      for x and w of i8
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from bitlathe.analysis.access_patterns import gathers
from bitlathe.analysis.accesses import Scope
from bitlathe.analysis.bounds_checks import only_if
from bitlathe.backends.cpu.gemm.steps import in_lanes_along
from bitlathe.decode.operands import ArrayOperand, PackedOperand
from bitlathe.decode.packing import Packing
from bitlathe.decode.recipe import BYTES_PER_LANE
from bitlathe.graph.contraction import Contraction, Epilogue
from bitlathe.graph.fusion.contractions import Match
from bitlathe.graph.groups import Fused, Group, Grouped
from bitlathe.ir.builder import array, loop_variable
from bitlathe.ir.compute import Compute, axes_of
from bitlathe.ir.expr import Buffer, Cast, Expr, Load, Memory, Op, Reduce, Var, lift, round_up, select, static
from bitlathe.ir.loops import Loops
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import DType, Kind, f32, i8, i32
from bitlathe.ir.walk import substitute, variables
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

_SHORTEST_SUM: Final = 16  # A shorter one does not repay interleaving its integers. Measured on Zen 5.


class WideBytes(Buffer):
    """Values of i8, stored in a wider type."""


def as_contraction(found: Match, epilogue: Epilogue, cpu: Cpu) -> tuple[Contraction, list[Compute]]:
    """The contraction for a product of two matrices in a kernel, and the sums in scratch that its epilogue reads."""
    plain = Contraction(*found.loops, ArrayOperand(found.x), ArrayOperand(found.w), epilogue)
    return _with_dots(plain, cpu, Memory.SCRATCH) or (plain, [])


def use_dots(grouped: Grouped, cpu: Cpu) -> Grouped:
    """Give a dot-product instruction every product of a graph that it can take."""
    temporaries = set(grouped.temporaries)

    def rewritten(group: Group, memory: Memory) -> list[Group]:
        if isinstance(group, Fused):
            return [
                replace(group, members=tuple(new for each in group.members for new in rewritten(each, Memory.SCRATCH)))
            ]
        if not (isinstance(group, Contraction) and is_long_enough(group) and (found := _with_dots(group, cpu, memory))):
            return [group]
        temporaries.update(each.output for each in found[1])
        return [*found[1], found[0]]

    groups = [new for group in grouped.groups for new in rewritten(group, Memory.GLOBAL)]
    return replace(grouped, groups=groups, temporaries=temporaries)


def is_long_enough(c: Contraction) -> bool:
    return c.depth.is_static and static(c.depth.size) >= _SHORTEST_SUM


def takes_integers(packing: Packing) -> bool:
    """Whether a weight's sums with plain integers can stay in i32 to the end of a row, and then be scaled once."""
    recipe, format = packing.recipe, packing.format
    is_exact = recipe.grid is not None and recipe.grid.exact and recipe.grid.peak * 256 * packing.shape[1] < 1 << 31
    is_by_row = packing.group >= packing.shape[1] and format.parts.keys() == {"scale"} and not format.rotation
    return is_exact and is_by_row and recipe.instruction.sums.element == i32


def _with_dots(c: Contraction, cpu: Cpu, memory: Memory) -> tuple[Contraction, list[Compute]] | None:
    match c.x, c.w:
        case ArrayOperand(x), ArrayOperand(w):
            return _of_arrays(c, x, w, cpu, memory)
        case ArrayOperand(x), PackedOperand() as packed if takes_integers(packed.weight.packing) and not c.ragged:
            return _of_weight(c, _narrow(x), packed, memory)
    return None


def _of_arrays(
    c: Contraction, wide_x: Expr, wide_w: Expr, cpu: Cpu, memory: Memory
) -> tuple[Contraction, list[Compute]] | None:
    x, w, length, step = _narrow(wide_x), _narrow(wide_w), static(c.depth.extents[-1]), c.depth.variables[-1]
    instruction = max(_exact_instructions(c, x, w, cpu), key=lambda each: each.depth, default=None)
    if instruction is None or (len(c.depth.variables) > 1 and length % instruction.depth):
        return None
    x_bias, w_bias = _bias(x.dtype, instruction.activations.element), _bias(w.dtype, instruction.weights.element)
    if c.ragged and (x_bias or w_bias):
        return None
    total, sums = c.epilogue.total, []
    corrected: Expr = total
    for loops, term, bias in ((c.rows, wide_x + x_bias, w_bias), (c.columns, wide_w, x_bias)):
        if bias:  # Integers wrap, so taking a bias away is exact even where a sum overflows.
            sums.append(_sums(c.batch + loops, c.depth, term, memory))
            corrected -= sums[-1].place * bias
    units = (each.depth for each in cpu.instructions if each.elements == instruction.elements and each.depth <= length)
    unit = next(iter(sorted(units)[1:]), instruction.depth)  # That of the least tall one, if any.
    longer = loop_variable(step.name, padded := length if len(c.depth.variables) > 1 else round_up(length, unit))

    def operand(value: Expr, element: DType, bias: int) -> ArrayOperand:
        value = substitute(value.cast(element) + bias if bias else value.cast(element), {step: longer})
        exists = simplify(longer < length)
        return ArrayOperand(simplify(select(exists, only_if(exists, value, Scope()), lift(0, element))))

    return replace(
        c,
        depth=Loops((*c.depth.variables[:-1], longer), (*c.depth.extents[:-1], lift(padded))),
        x=operand(x, instruction.activations.element, x_bias),
        w=operand(w, instruction.weights.element, w_bias),
        epilogue=replace(c.epilogue, value=substitute(c.epilogue.value, {total: corrected})),
    ), sums


def _of_weight(c: Contraction, x: Expr, w: PackedOperand, memory: Memory) -> tuple[Contraction, list[Compute]] | None:
    weight, recipe = w.weight, w.weight.packing.recipe
    element = recipe.instruction.activations.element
    if x.dtype != i8 or static(c.depth.extents[-1]) % BYTES_PER_LANE:
        return None
    total, row = Var("total", i32), w.first_strip * weight.packing.lanes + c.columns.position
    stored = (
        x.source if isinstance(x, Cast) and isinstance(x.source, Load) and isinstance(x.source.buffer, WideBytes) else x
    )
    sums = _window_sums(c.batch + c.rows, c.depth, stored, memory) if recipe.bias else []
    centred = total - sums[-1].place * recipe.bias if sums else total
    scaled = centred.cast(f32) * weight.factors(row, lift(0), recipe.instruction)[0] * weight.unit(recipe.instruction)
    epilogue = replace(c.epilogue, total=total, value=substitute(c.epilogue.value, {c.epilogue.total: scaled}))
    return replace(c, x=ArrayOperand(stored.cast(element)), epilogue=epilogue), sums


def _narrow(factor: Expr) -> Expr:
    return factor.source if isinstance(factor, Cast) else factor


def _sums(loops: Loops, depth: Loops, term: Expr, memory: Memory) -> Compute:
    for var, extent in reversed([*zip(depth.variables, depth.extents, strict=True)]):
        term = Reduce(Op.ADD, var, extent, term)
    return Compute(
        loops.variables, loops.extents, array("sums", term.dtype, *loops.extents, memory=memory)[loops.variables], term
    )


def _window_sums(loops: Loops, depth: Loops, x: Expr, memory: Memory) -> list[Compute]:
    """`_sums` of integers. Where windows overlap, each pixel's channels are summed once, beforehand."""
    (*taps, channel), channels = depth.variables, Loops(depth.variables[-1:], depth.extents[-1:])
    if not (
        taps
        and isinstance(x, Load)
        and x.mask is None
        and x.indices[-1] is channel
        and channel not in variables(*x.indices[:-1])
    ):
        return [_sums(loops, depth, x.cast(i32), memory)]
    pixels = Loops(axes_of(x.buffer.shape[:-1]), x.buffer.shape[:-1])
    own = _sums(pixels, channels, x.buffer[*pixels.variables, channel].cast(i32), memory)
    return [own, _sums(loops, Loops(tuple(taps), depth.extents[:-1]), own.output[x.indices[:-1]], memory)]


def _exact_instructions(c: Contraction, x: Expr, w: Expr, cpu: Cpu) -> Iterator[Instruction]:
    """The dot-product instructions whose operands hold every value of the factors, and that do not saturate."""

    def holds(operand: DType, factor: DType) -> bool:
        return factor.bits <= operand.bits if factor.is_integer and operand.is_integer else factor == operand

    # To gather pairs of floats would cost more than the instruction saves.
    is_worthwhile = x.dtype.is_integer or not all(gathers(in_lanes_along(each, c.depth, cpu)) for each in (x, w))
    for each in cpu.family.instructions:
        sums, weights, activations = each.elements
        is_dot = each.depth > 1 and each.saturation is None and sums == c.dtype
        if is_dot and is_worthwhile and holds(weights, w.dtype) and holds(activations, x.dtype):
            yield each


def _bias(factor: DType, operand: DType) -> int:
    """What moves the range of one type into that of another: half of it, unless it lies there already."""
    if operand.is_float or factor == operand or (factor.bits < operand.bits and operand.kind is Kind.INT):
        return 0
    return 1 << factor.bits - 1 if operand.kind is Kind.UINT else -(1 << factor.bits - 1)
