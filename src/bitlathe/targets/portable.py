"""Plain LLVM vectors, for any CPU."""

from bitlathe.ir.types import f32, i16, i32
from bitlathe.targets.cpu import Architecture, Family
from bitlathe.targets.instruction import Instruction, lanewise


def float_multiply_add(lanes: int) -> Instruction:
    v = f"<{lanes} x float>"
    llvm = f"{{out}} = call {v} @llvm.fmuladd.v{lanes}f32({v} {{1}}, {v} {{2}}, {v} {{0}})"
    return Instruction("fma", *lanewise(lanes, 1, f32, f32, f32), llvm)


def _pair_multiply_add(lanes: int) -> Instruction:
    """Written in the shape that LLVM's back ends recognise as a widening multiply-add."""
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
        instructions=(float_multiply_add(4), _pair_multiply_add(4)),
        converts_f16=False,
        fuses_multiply_add=False,
    )
