"""A product of two arrays, put in the terms of a dot-product instruction if one takes its factors without loss.

sum(i32(x) * i32(w))  ->  vpdpbusd(x, w + 128) - 128 * sum(x)      for x and w of i8
"""

from collections.abc import Iterator
from dataclasses import replace

from bitlathe.analysis.access_patterns import gathers
from bitlathe.analysis.accesses import Scope
from bitlathe.analysis.bounds_checks import only_if
from bitlathe.backends.cpu.gemm.steps import in_lanes_along
from bitlathe.decode.operands import ArrayOperand
from bitlathe.graph.contraction import Contraction, Epilogue
from bitlathe.graph.fusion.contractions import Match
from bitlathe.ir.builder import array, loop_variable
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Cast, Expr, Memory, Op, Reduce, lift, round_up, select, static
from bitlathe.ir.loops import Loops
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import DType, Kind
from bitlathe.ir.walk import substitute
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction


def as_contraction(found: Match, epilogue: Epilogue, cpu: Cpu) -> tuple[Contraction, list[Compute]]:
    """The contraction for a product of two matrices, and the sums in scratch that its epilogue reads."""
    x, w = (factor.source if isinstance(factor, Cast) else factor for factor in (found.x, found.w))
    instruction = max(_exact_instructions(found, x, w, cpu), key=lambda each: each.depth, default=None)
    if instruction is None:
        return Contraction(*found.loops, ArrayOperand(found.x), ArrayOperand(found.w), epilogue), []

    total, sums, (step,), length = epilogue.total, [], found.depth.variables, static(found.depth.size)
    x_bias, w_bias = _bias(x.dtype, instruction.activations.element), _bias(w.dtype, instruction.weights.element)
    corrected: Expr = total
    for loops, term, bias in ((found.rows, found.x + x_bias, w_bias), (found.columns, found.w, x_bias)):
        if bias:  # Integers wrap, so taking a bias away is exact even where a sum overflows.
            place = array("sums", total.dtype, loops.size, memory=Memory.SCRATCH)[loops.variables]
            sums.append(Compute(loops.variables, loops.extents, place, Reduce(Op.ADD, step, lift(length), term)))
            corrected -= place * bias

    units = (each.depth for each in cpu.instructions if each.elements == instruction.elements and each.depth <= length)
    padded = round_up(length, next(iter(sorted(units)[1:]), instruction.depth))  # For the least tall one, if any.
    longer = loop_variable(step.name, padded)

    def operand(value: Expr, element: DType, bias: int) -> ArrayOperand:
        value = substitute(value.cast(element) + bias if bias else value.cast(element), {step: longer})
        exists = simplify(longer < length)
        return ArrayOperand(simplify(select(exists, only_if(exists, value, Scope()), lift(0, element))))

    factors = operand(x, instruction.activations.element, x_bias), operand(w, instruction.weights.element, w_bias)
    epilogue = replace(epilogue, value=substitute(epilogue.value, {total: corrected}))
    return Contraction(*found.loops[:3], Loops((longer,), (lift(padded),)), *factors, epilogue), sums


def _exact_instructions(found: Match, x: Expr, w: Expr, cpu: Cpu) -> Iterator[Instruction]:
    """Those whose operands hold every value of the factors, and that do not saturate."""

    def holds(operand: DType, factor: DType) -> bool:
        return factor.bits <= operand.bits if factor.is_integer and operand.is_integer else factor == operand

    # To gather pairs of floats would cost more than the instruction saves.
    is_worthwhile = x.dtype.is_integer or not all(gathers(in_lanes_along(each, found.depth, cpu)) for each in (x, w))
    for each in cpu.family.instructions:
        sums, weights, activations = each.elements
        is_dot = each.depth > 1 and each.saturation is None and sums == found.x.dtype
        if is_dot and is_worthwhile and holds(weights, w.dtype) and holds(activations, x.dtype):
            yield each


def _bias(factor: DType, operand: DType) -> int:
    """What moves the range of one type into that of another: half of it, unless it lies there already."""
    if operand.is_float or factor == operand or (factor.bits < operand.bits and operand.kind is Kind.INT):
        return 0
    return 1 << factor.bits - 1 if operand.kind is Kind.UINT else -(1 << factor.bits - 1)
