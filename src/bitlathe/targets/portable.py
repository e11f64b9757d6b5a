"""Plain LLVM vectors, for any CPU."""

from functools import cache

from bitlathe.ir.layout import Axis, repeat, replicate
from bitlathe.ir.types import DType, f32, i16, i32, llvm_type
from bitlathe.targets.cpu import Architecture, Family
from bitlathe.targets.instruction import Instruction, InstructionOperand, lanewise


@cache
def lanewise_multiply_add(lanes: int, dtype: DType = f32) -> Instruction:
    """A multiply-add in one dtype. A vector holds `lanes` of 32 bits, so each 64-bit operand takes two."""
    v, vectors = llvm_type(dtype.vector(lanes)), dtype.bits // 32
    if dtype.is_float:
        llvm = f"{{out}} = call {v} @llvm.fmuladd.v{lanes}{dtype}({v} {{1}}, {v} {{2}}, {v} {{0}})"
    else:
        llvm = f"{{out}}.products = mul {v} {{1}}, {{2}}\n{{out}} = add {v} {{0}}, {{out}}.products"
    steps = repeat(1, vectors), repeat(vectors, 1), replicate(2, vectors, Axis.STEP)
    parts = zip(steps, lanewise(lanes // vectors, 1, dtype, dtype, dtype), strict=True)
    operands = (InstructionOperand(dtype, step * part.layout) for step, part in parts)
    sums, weights, activations = operands
    name, operations = ("fma", vectors) if dtype.is_float else ("mul+add", 2 * vectors)
    return Instruction(name, sums, weights, activations, llvm, operations, per_cycle=2 / vectors)


def _pair_multiply_add(lanes: int) -> Instruction:
    """A multiply-add of pairs of i16 into i32, in the shape that LLVM's back ends recognise."""
    narrow, wide, sums = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>", f"<{lanes} x i32>"
    even, odd = (", ".join(f"i32 {2 * lane + slot}" for lane in range(lanes)) for slot in range(2))
    llvm = f"""
        {{out}}.w = sext {narrow} {{1}} to {wide}
        {{out}}.a = sext {narrow} {{2}} to {wide}
        {{out}}.products = mul {wide} {{out}}.w, {{out}}.a
        {{out}}.even = shufflevector {wide} {{out}}.products, {wide} poison, {sums} <{even}>
        {{out}}.odd = shufflevector {wide} {{out}}.products, {wide} poison, {sums} <{odd}>
        {{out}}.pairs = add {sums} {{out}}.even, {{out}}.odd
        {{out}} = add {sums} {{0}}, {{out}}.pairs
    """
    return Instruction("madd_i16", *lanewise(lanes, 2, i32, i16, i16), llvm, operations=2, latency=1, temporaries=1)


def portable(architecture: Architecture) -> Family:
    return Family(
        name="portable",
        architecture=architecture,
        features=(),
        vector_bytes=16,
        registers=16,
        instructions=(lanewise_multiply_add(4), _pair_multiply_add(4)),
        converts_f16=False,
        fuses_multiply_add=False,
    )
