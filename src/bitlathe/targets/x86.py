"""x86-64, from the baseline to AVX-512 with VNNI, BF16 and AMX."""

from dataclasses import replace
from typing import Final

from bitlathe.ir.expr import Expr, Intrinsic, pick
from bitlathe.ir.types import bf16, f16, f32, i8, i16, i32, u8
from bitlathe.targets import amx
from bitlathe.targets.cpu import Architecture, Caches, Family
from bitlathe.targets.instruction import Instruction, Shuffle, lanewise, saturated
from bitlathe.targets.portable import lanewise_multiply_add, portable

X86: Final = Architecture("x86_64", "x86-64", "call void @llvm.x86.sse2.pause()")


def _pinned(vector: str) -> str:
    """Empty assembly that stops LLVM from reassociating integer sums across an unrolled body, which spills."""
    return f'{{out}} = call {vector} asm sideeffect "", "=v,0"({vector} {{out}}.sum) memory(none) nounwind'


def _fma(lanes: int) -> Instruction:
    """An fma pinned in order. In a convolution, LLVM would otherwise hoist a whole trip's loads, and spill."""
    plain = lanewise_multiply_add(lanes)
    return replace(plain, assembly=plain.llvm.replace("{out}", "{out}.sum") + "\n" + _pinned(f"<{lanes} x float>"))


def _vpmaddubsw(lanes: int, intrinsic: str, widening: str) -> Instruction:
    """Bytes into 16-bit accumulators. It is one piece of assembly, or LLVM would hoist the products and spill."""
    ints, shorts, bytes_ = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    both = f"{{{{{shorts}, {shorts}}}}}"
    code = 'asm sideeffect "vpmaddubsw $4, $3, $1; vpaddw $1, $0, $0", "=v,=&v,0,v,v"'
    return Instruction(
        "vpmaddubsw",
        *lanewise(lanes, 4, i16, u8, i8, slots=2),
        llvm=f"""
            {{out}}.pairs = call {shorts} @llvm.x86.{intrinsic}({bytes_} {{1}}, {bytes_} {{2}})
            {{out}}.sum = add {shorts} {{0}}, {{out}}.pairs
            {_pinned(shorts)}
        """,
        assembly=f"""
            {{out}}.both = call {both} {code}({shorts} {{0}}, {bytes_} {{1}}, {bytes_} {{2}}) memory(none)
            {{out}} = extractvalue {both} {{out}}.both, 0
        """,
        operations=2,
        latency=1,
        temporaries=1,
        saturation=32767,
        widen_llvm=f"{{out}} = call {ints} @llvm.x86.{widening}({shorts} {{0}}, {shorts} splat (i16 1))",
    )


def _vpmaddubsw_widened(lanes: int, intrinsic: str, widening: str) -> Instruction:
    """Bytes into 32-bit accumulators, for codes so large that 16-bit ones would fill after a step or two."""
    ints, shorts, bytes_ = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    return Instruction(
        "vpmaddubsw+vpmaddwd",
        *lanewise(lanes, 4, i32, u8, i8),
        llvm=f"""
            {{out}}.pairs = call {shorts} @llvm.x86.{intrinsic}({bytes_} {{1}}, {bytes_} {{2}})
            {{out}}.fours = call {ints} @llvm.x86.{widening}({shorts} {{out}}.pairs, {shorts} splat (i16 1))
            {{out}}.sum = add {ints} {{0}}, {{out}}.fours
            {_pinned(ints)}
        """,
        operations=3,
        per_cycle=1,
        latency=1,
        temporaries=2,
        saturation=32767,
    )


def _vpmaddwd(lanes: int, intrinsic: str) -> Instruction:
    ints, shorts = f"<{lanes} x i32>", f"<{2 * lanes} x i16>"
    return Instruction(
        "vpmaddwd",
        *lanewise(lanes, 2, i32, i16, i16),
        llvm=f"""
            {{out}}.pairs = call {ints} @llvm.x86.{intrinsic}({shorts} {{1}}, {shorts} {{2}})
            {{out}}.sum = add {ints} {{0}}, {{out}}.pairs
            {_pinned(ints)}
        """,
        operations=2,
        latency=1,
        odd_drag=1.1,  # Its two operations then share the ports badly. Measured on Zen 3.
        temporaries=2,  # With one, LLVM spills.
    )


def _shuffles(lanes: int, bytes_: str, floats: str, float_operations: int) -> tuple[Shuffle, ...]:
    b, f = f"<{4 * lanes} x i8>", f"<{lanes} x float>"
    permute = f"{{out}} = call {f} @llvm.x86.{floats}({f} {{table}}, <{lanes} x i32> {{0}})"
    return (
        Shuffle("vpshufb", u8, 16, f"{{out}} = call {b} @llvm.x86.{bytes_}({b} {{table}}, {b} {{0}})"),
        Shuffle("vpermps", f32, lanes, permute, float_operations),
    )


def _multiply_bytes(lanes: int, intrinsic: str) -> Intrinsic:
    shorts, bytes_ = f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    return Intrinsic(
        "multiply_bytes",
        (u8.vector(4 * lanes), i8.vector(4 * lanes)),
        i16.vector(2 * lanes),
        f"{{out}} = call {shorts} @llvm.x86.{intrinsic}({bytes_} {{0}}, {bytes_} {{1}})",
        _pairs_of_products,
    )


def _pairs_of_products(a: Expr, b: Expr) -> Expr:
    even, odd = (pick(a.cast(i32) * b.cast(i32), range(first, a.lanes, 2)) for first in (0, 1))
    return saturated(even + odd, 32767).cast(i16)


def _widen_halves(lanes: int) -> Intrinsic:
    """f16 to f32 by way of the stack: from memory `vcvtph2ps` is twice as fast, and no half needs extracting."""
    halves, floats = f"<{lanes} x half>", f"<{lanes} x float>"
    both = ", ".join(f"i32 {lane}" for lane in range(2 * lanes))
    llvm = f"""
        store volatile <{2 * lanes} x i16> {{0}}, ptr {{slot}}
        {{out}}.upper = getelementptr {halves}, ptr {{slot}}, i64 1
        {{out}}.0 = load volatile {halves}, ptr {{slot}}
        {{out}}.1 = load volatile {halves}, ptr {{out}}.upper
        {{out}}.low = fpext {halves} {{out}}.0 to {floats}
        {{out}}.high = fpext {halves} {{out}}.1 to {floats}
        {{out}} = shufflevector {floats} {{out}}.low, {floats} {{out}}.high, <{2 * lanes} x i32> <{both}>
    """
    return Intrinsic("widen_halves", (f16.vector(2 * lanes),), f32.vector(2 * lanes), llvm, lambda x: x.cast(f32))


def _vpdpbusd(lanes: int) -> Instruction:
    ints, bytes_ = f"<{lanes} x i32>", f"<{4 * lanes} x i8>"
    llvm = f"""
        {{out}}.sum = call {ints} @llvm.x86.avx512.vpdpbusd.{32 * lanes}({ints} {{0}}, {bytes_} {{1}}, {bytes_} {{2}})
        {_pinned(ints)}
    """
    return Instruction("vpdpbusd", *lanewise(lanes, 4, i32, u8, i8), llvm)


_VDPBF16PS: Final = Instruction(
    "vdpbf16ps",
    *lanewise(16, 2, f32, bf16, bf16),
    llvm="""
        {out}.w = bitcast <32 x i16> {1} to <32 x bfloat>
        {out}.a = bitcast <32 x i16> {2} to <32 x bfloat>
        {out} = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> {0}, <32 x bfloat> {out}.w, \
            <32 x bfloat> {out}.a)
    """,
    per_cycle=1,
    latency=8,
    temporaries=2,  # With fewer, LLVM spills.
    rounding=lambda sums, factors: amx.flushing_multiply_add(sums, factors[::-1]),  # The odd product comes first.
)

BASELINE: Final = portable(X86)

AVX2: Final = Family(
    name="avx2",
    architecture=X86,
    features=("avx2", "fma", "f16c", "bmi2"),
    vector_bytes=32,
    registers=16,
    instructions=(
        _fma(8),
        _vpmaddubsw(8, "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        _vpmaddubsw_widened(8, "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        _vpmaddwd(8, "avx2.pmadd.wd"),
    ),
    converts_f16=True,
    fuses_multiply_add=True,
    shuffles=_shuffles(8, "avx2.pshuf.b", "avx2.permps", 2),
    widen_halves=_widen_halves(8),
    multiply_bytes=_multiply_bytes(8, "avx2.pmadd.ub.sw"),
    extracts_lanes=True,  # A Zen 3 takes twice as long to forward a vector's store to eight loads.
    vector_ports=3,
    segment_cycles=7,  # Measured on Zen 3, like the next.
    streams=2,
)

AVX_VNNI: Final = replace(
    AVX2,
    name="avx-vnni",
    features=(*AVX2.features, "avxvnni"),
    instructions=(_fma(8), _vpdpbusd(8), _vpmaddwd(8, "avx2.pmadd.wd")),
)

AVX512: Final = Family(
    name="avx512",
    architecture=X86,
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    vector_bytes=64,
    registers=32,
    instructions=(
        _fma(16),
        _vpmaddubsw(16, "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
        _vpmaddubsw_widened(16, "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
        _vpmaddwd(16, "avx512.pmaddw.d.512"),
    ),
    converts_f16=True,
    fuses_multiply_add=True,
    shuffles=_shuffles(16, "avx512.pshuf.b.512", "avx512.permvar.sf.512", 1),
    widen_halves=_widen_halves(16),
    multiply_bytes=_multiply_bytes(16, "avx512.pmaddubs.w.512"),
    loads_per_cycle=1.3,  # Measured on Ice Lake, for whole vectors and broadcasts alike.
)

AVX512_VNNI: Final = replace(
    AVX512,
    name="avx512-vnni",
    features=(*AVX512.features, "avx512vnni"),
    instructions=(_fma(16), _vpdpbusd(16)),
)

AVX512_BF16: Final = replace(
    AVX512_VNNI,
    name="avx512-bf16",
    features=(*AVX512_VNNI.features, "avx512bf16"),
    instructions=(*AVX512_VNNI.instructions, _VDPBF16PS),
)

AMX: Final = replace(
    AVX512_BF16,
    name="amx",
    features=(*AVX512_BF16.features, *amx.FEATURES),
    tall_instructions=amx.INSTRUCTIONS,
    loads_per_cycle=2,
)

FAMILIES: Final = (AMX, AVX512_BF16, AVX512_VNNI, AVX512, AVX_VNNI, AVX2, BASELINE)  # Best first.

# LLVM's name for a CPU: its family and its caches.
CPUS: Final = {
    "x86-64": (BASELINE, Caches((32, 256, 8192))),
    "haswell": (AVX2, Caches((32, 256, 8192))),
    "skylake": (AVX2, Caches((32, 256, 8192), (8, 4, 16))),
    "znver2": (AVX2, Caches((32, 512, 16384))),
    "znver3": (AVX2, Caches((32, 512, 32768))),
    "alderlake": (AVX_VNNI, Caches((48, 1280, 30720), (12, 10, 12))),
    "skylake-avx512": (AVX512, Caches((32, 1024, 28160), (8, 16, 11))),
    "cascadelake": (AVX512_VNNI, Caches((32, 1024, 28160), (8, 16, 11))),
    "icelake-server": (AVX512_VNNI, Caches((48, 1280, 49152), (12, 20, 12))),
    "znver4": (AVX512_BF16, Caches((32, 1024, 32768))),
    "znver5": (AVX512_BF16, Caches((48, 1024, 32768), (12, 16, 16))),
    "sapphirerapids": (AMX, Caches((48, 2048, 107520), (12, 16, 15))),
    "graniterapids": (AMX, Caches((48, 2048, 491520), (12, 16, 16))),
}
