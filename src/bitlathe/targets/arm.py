"""64-bit Arm: NEON, with and without the dot-product and int8 matrix extensions."""

from dataclasses import replace
from typing import Final

from bitlathe.ir.expr import Intrinsic
from bitlathe.ir.layout import Axis, repeat, spatial
from bitlathe.ir.types import f16, f32, i8, i32, u8
from bitlathe.targets.cpu import Architecture, Caches, Family
from bitlathe.targets.instruction import Instruction, InstructionOperand, Shuffle, lanewise
from bitlathe.targets.portable import portable

ARM: Final = Architecture("aarch64", "generic", "call void @llvm.aarch64.hint(i32 1)", True, lane_register="w")


def _selector(lanes: range) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _part(whole: str, element: str, lanes: int, number: int, parts: int) -> str:
    """LLVM that extracts register `number` of the `parts` that a long vector fills."""
    type = f"<{parts * lanes} x {element}>"
    return f"shufflevector {type} {whole}, {type} poison, {_selector(range(number * lanes, (number + 1) * lanes))}"


def _product(name: str, result: str, sums: str, first: str, second: str) -> str:
    """LLVM for a dot product. Empty assembly stops LLVM from hoisting later steps, whose operands would spill."""
    operands = f"<4 x i32> {sums}, <16 x i8> {first}, <16 x i8> {second}"
    return f"""
        {result}.sum = call <4 x i32> @llvm.aarch64.neon.{name}.v4i32.v16i8({operands})
        {result} = call <4 x i32> asm sideeffect "", "=w,0"(<4 x i32> {result}.sum) memory(none) nounwind
    """


def _two_columns(half: int) -> str:
    return f"""
        {{out}}.sums{half} = {_part("{0}", "i32", 4, half, 2)}
        {{out}}.weights{half} = {_part("{1}", "i8", 16, half, 2)}
        {_product("smmla", f"{{out}}.{half}", f"{{out}}.sums{half}", "{2}", f"{{out}}.weights{half}")}
    """


def _look_up(table: str, indices: str, registers: int) -> str:
    parts = "".join(f"{{out}}.{n} = {_part(table, 'i8', 16, n, registers)}\n" for n in range(registers))
    operands = "".join(f"<16 x i8> {{out}}.{n}, " for n in range(registers))
    return (
        f"{parts}{{out}}.bytes = call <16 x i8> @llvm.aarch64.neon.tbl{registers}.v16i8({operands}<16 x i8> {indices})"
    )


def _byte_shuffle(registers: int) -> Shuffle:
    llvm = f"""
        {{out}}.index = and <16 x i8> {{0}}, splat (i8 {16 * registers - 1})
        {_look_up("{table}", "{out}.index", registers)}
        {{out}} = bitcast <16 x i8> {{out}}.bytes to <16 x i8>
    """
    return Shuffle("tbl", u8, 16 * registers, llvm, operations=max(registers - 1, 1))


_FLOAT_SHUFFLE: Final = Shuffle(
    "tbl",
    f32,
    16,
    llvm=f"""
        {{out}}.table = bitcast <16 x float> {{table}} to <64 x i8>
        {{out}}.entry = and <4 x i32> {{0}}, splat (i32 15)
        {{out}}.first = mul <4 x i32> {{out}}.entry, splat (i32 {0x04040404})
        {{out}}.four = add <4 x i32> {{out}}.first, splat (i32 {0x03020100})
        {{out}}.index = bitcast <4 x i32> {{out}}.four to <16 x i8>
        {_look_up("{out}.table", "{out}.index", 4)}
        {{out}} = bitcast <16 x i8> {{out}}.bytes to <4 x float>
    """,
    operations=5,
)

_WIDEN_HALVES: Final = Intrinsic(
    "widen_halves",
    (f16.vector(8),),
    f32.vector(8),
    "{out}.halves = bitcast <8 x i16> {0} to <8 x half>\n{out} = fpext <8 x half> {out}.halves to <8 x float>",
    lambda halves: halves.cast(f32),
)

_SDOT: Final = Instruction(
    "sdot",
    *lanewise(4, 4, i32, i8, i8),
    _product("sdot", "{out}", "{0}", "{1}", "{2}"),
    latency=1,
    temporaries=6,  # Scaling the sums needs them.
)

# One takes two rows by two columns, so a strip of the weight takes two of them.
_SMMLA: Final = Instruction(
    "smmla",
    InstructionOperand(i32, repeat(1, 2).spatial(2, 2)),
    InstructionOperand(i8, repeat(2, 1).spatial(2, 2).spatial(1, 4, axis=Axis.SLOT)),
    InstructionOperand(i8, spatial(2, 2).spatial(1, 4, axis=Axis.SLOT)),
    llvm=f"""
        {_two_columns(0)}
        {_two_columns(1)}
        {{out}} = shufflevector <4 x i32> {{out}}.0, <4 x i32> {{out}}.1, {_selector(range(8))}
    """,
    operations=2,
    per_cycle=1,
    latency=1,
    temporaries=2,
)

_FMA, _PAIRS = portable(ARM).instructions

NEON: Final = replace(
    portable(ARM),
    name="neon",
    registers=32,
    instructions=(replace(_FMA, temporaries=6), _PAIRS),  # LLVM loads the operands of two steps at once.
    converts_f16=True,
    fuses_multiply_add=True,
    shuffles=(*map(_byte_shuffle, (1, 2, 4)), _FLOAT_SHUFFLE),
    widen_halves=_WIDEN_HALVES,
)

DOTPROD: Final = replace(NEON, name="neon-dotprod", features=("dotprod",), instructions=(NEON.instructions[0], _SDOT))

I8MM: Final = replace(DOTPROD, name="neon-i8mm", features=("dotprod", "i8mm"), tall_instructions=(_SMMLA,))

FAMILIES: Final[tuple[Family, ...]] = (I8MM, DOTPROD, NEON)  # Best first.

# LLVM's name for a CPU: its family and its caches.
CPUS: Final = {
    "cortex-a72": (NEON, Caches((32, 256, 1024), (2, 16, 16))),
    "cortex-a76": (DOTPROD, Caches((64, 512, 2048), (4, 8, 16))),
    "neoverse-n1": (DOTPROD, Caches((64, 1024, 32768), (4, 8, 16))),
    "neoverse-n2": (I8MM, Caches((64, 1024, 65536), (4, 8, 16))),
    "neoverse-v1": (I8MM, Caches((64, 1024, 32768), (4, 8, 16))),
    "neoverse-v2": (I8MM, Caches((64, 2048, 36864), (4, 8, 12))),
}
