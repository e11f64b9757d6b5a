"""Scalar instructions, as LLVM emits them or as inline assembly, against NumPy and exact arithmetic."""

import functools
import re
from fractions import Fraction

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from bitlathe.sim.ptx import Memory, launch, parse
from tests.support.ptx import download, run, upload

THREADS = 256
BF16 = ml_dtypes.bfloat16
TYPES = {"half": np.float16, "bfloat": BF16, "float": np.float32, "double": np.float64} | {
    f"i{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@functools.cache
def machine(cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu, "+ptx80", opt=3)


def element(name):
    return np.dtype(TYPES[name.strip("<>").split()[-1]])


def lanes(name):
    return int(name[1]) if name.startswith("<") else 1


def samples(name, seed):
    """Random bits, ordinary values and edge cases, shuffled."""
    random, dtype, count = np.random.default_rng(seed), element(name), THREADS * lanes(name)
    values = random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    values[::2] = random.normal(0, 20, count // 2).astype(dtype)
    if dtype.kind == "i":
        edges = [0, 1, -1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        edges = [0, -0.0, 0.5, 2.5, np.inf, -np.inf, np.nan, ml_dtypes.finfo(dtype).smallest_subnormal]
    values[: 4 * len(edges)] = np.array(edges * 4, dtype)
    return random.permutation(values)


def evaluate(body, source, result, inputs, cpu="sm_90a", preamble=""):
    """`body` makes %r from %a, %b and %c. T stands for their type and R for the result's."""
    loads = [
        f"%p{x} = getelementptr T, ptr addrspace(1) %in{x}, i32 %t\n%{x} = load T, ptr addrspace(1) %p{x}"
        for x in "abc"
    ]
    text = f"""{preamble}
        define ptx_kernel void @f(ptr addrspace(1) %ina, ptr addrspace(1) %inb, ptr addrspace(1) %inc, ptr %out) {{
        entry:
          %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
          {" ".join(loads)}
          {body}
          %to = getelementptr R, ptr %out, i32 %t
          store R %r, ptr %to
          ret void
        }}"""
    module = llvm.parse_assembly(re.sub(r"\b[TR]\b", lambda found: source if found[0] == "T" else result, text))
    module.triple = "nvptx64-nvidia-cuda"
    memory, count = Memory(), THREADS * lanes(result)
    out = memory.allocate(count * element(result).itemsize)
    arguments = [*(upload(memory, values) for values in inputs), out]
    launch(parse(machine(cpu).emit_assembly(module)), "f", memory, 1, THREADS, arguments)
    return download(memory, out, count, element(result))


def three(name):
    return [samples(name, seed) for seed in range(3)]


def assert_same(actual, expected):
    actual, expected = (x.astype(np.float64) if x.dtype == BF16 else x for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


def truncating(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


SAFE_DIVISOR = "%odd = or T %b, 1 %d = and T %odd, -3"
COUNT = "%n = and T %b, MASK"
INTEGER_CASES = {  # In Python's integers. `n` is the width, and `u` reads a value as unsigned.
    "%m = mul T %a, %b %r = add T %m, %c": lambda a, b, c, n, u: a * b + c,
    "%x = xor T %a, -1 %y = and T %x, %b %r = sub T %y, %c": lambda a, b, c, n, u: (~a & b) - c,
    f"{SAFE_DIVISOR} %r = sdiv T %a, %d": lambda a, b, c, n, u: truncating(a, (b | 1) & -3),
    f"{SAFE_DIVISOR} %r = srem T %a, %d": lambda a, b, c, n, u: a - truncating(a, (b | 1) & -3) * ((b | 1) & -3),
    f"{SAFE_DIVISOR} %r = urem T %a, %d": lambda a, b, c, n, u: u(a) % u((b | 1) & -3),
    "%r = udiv T %a, 7": lambda a, b, c, n, u: u(a) // 7,
    "%r = sdiv T %a, 11": lambda a, b, c, n, u: truncating(a, 11),
    f"{COUNT} %r = shl T %a, %n": lambda a, b, c, n, u: a << b % n,
    f"{COUNT} %r = ashr T %a, %n": lambda a, b, c, n, u: a >> b % n,
    f"{COUNT} %r = lshr T %a, %n": lambda a, b, c, n, u: u(a) >> b % n,
    "%s = lshr T %a, 3 %r = and T %s, 15": lambda a, b, c, n, u: a >> 3 & 15,
    "%s = shl T %a, 2 %r = ashr T %s, 5": lambda a, b, c, n, u: ((a + 2 ** (n - 3)) % 2 ** (n - 2) - 2 ** (n - 3)) >> 3,
    "%r = call T @llvm.fshl(T %a, T %b, T %c)": lambda a, b, c, n, u: (u(a) << n | u(b)) << c % n >> n,
    "%r = call T @llvm.fshr(T %a, T %b, T %c)": lambda a, b, c, n, u: (u(a) << n | u(b)) >> c % n,
    "%m = call T @llvm.smin(T %a, T %b) %r = call T @llvm.umax(T %m, T %c)": lambda a, b, c, n, u: max(
        u(min(a, b)), u(c)
    ),
    "%r = call T @llvm.abs(T %a, i1 0)": lambda a, b, c, n, u: abs(a),
    "%r = call T @llvm.ctpop(T %a)": lambda a, b, c, n, u: u(a).bit_count(),
    "%r = call T @llvm.ctlz(T %a, i1 0)": lambda a, b, c, n, u: n - u(a).bit_length(),
    "%r = call T @llvm.bitreverse(T %a)": lambda a, b, c, n, u: int(f"{u(a):0{n}b}"[::-1], 2),
    "%x = icmp slt T %a, %b %y = icmp uge T %a, %c %z = xor i1 %x, %y %r = select i1 %z, T %b, T %c": (
        lambda a, b, c, n, u: b if (a < b) != (u(a) >= u(c)) else c
    ),
    "%x = sext T %a to i128 %y = zext T %b to i128 %m = mul i128 %x, %y %s = add i128 %m, %y "
    "%h = lshr i128 %s, 40 %r = trunc i128 %h to T": lambda a, b, c, n, u: (a + 1) * u(b) >> 40,
}


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("body", INTEGER_CASES)
def test_integers(body, bits):
    name, inputs = f"i{bits}", three(f"i{bits}")
    actual = evaluate(body.replace("MASK", str(bits - 1)), name, name, inputs)
    expected = [INTEGER_CASES[body](*map(int, row), bits, lambda x: x % 2**bits) for row in zip(*inputs, strict=True)]
    assert [int(x) % 2**bits for x in actual] == [x % 2**bits for x in expected]


VECTOR_CASES = {
    "%r = add T %a, %b": lambda a, b, c: a + b,
    "%r = call T @llvm.smax(T %a, T %b)": lambda a, b, c: np.maximum(a, b),
    "%x = icmp slt T %a, %b %r = select <4 x i1> %x, T %b, T %c": lambda a, b, c: np.where(a < b, b, c),
    "%r = shufflevector T %a, T %b, <4 x i32> <i32 3, i32 4, i32 1, i32 6>": lambda a, b, c: np.hstack(
        [a.reshape(-1, 4), b.reshape(-1, 4)]
    )[:, [3, 4, 1, 6]].ravel(),
}


@pytest.mark.parametrize("name", ["<4 x i8>", "<4 x i16>", "<4 x i32>"])
@pytest.mark.parametrize("body", VECTOR_CASES)
def test_integer_vectors(body, name):
    assert_same(evaluate(body, name, name, three(name)), VECTOR_CASES[body](*three(name)))


FLOAT_CASES = {
    "%r = fadd T %a, %b": lambda a, b: a + b,
    "%n = fneg T %a %r = fsub T %n, %b": lambda a, b: -a - b,
    "%m = call T @llvm.fabs(T %a) %r = fmul T %m, %b": lambda a, b: abs(a) * b,
    "%r = fdiv T %a, %b": lambda a, b: a / b,
    "%r = call T @llvm.sqrt(T %a)": lambda a, b: np.sqrt(a),
    "%r = call T @llvm.floor(T %a)": lambda a, b: np.floor(a),
    "%r = call T @llvm.rint(T %a)": lambda a, b: np.rint(a),
    "%r = call T @llvm.copysign(T %a, T %b)": np.copysign,
    "%r = call T @llvm.maxnum(T %a, T %b)": lambda a, b: np.where(
        np.isnan(b) | (a > b), a, np.where(a == b, a + b - a, b)
    ),
    "%x = fcmp ult T %a, %b %r = select BOOL %x, T %a, T %b": lambda a, b: np.where(a >= b, b, a),
}


@pytest.mark.parametrize("cpu", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", ["half", "<2 x half>", "bfloat", "<2 x bfloat>", "float"])
@pytest.mark.parametrize("body", FLOAT_CASES)
def test_floats(body, name, cpu):
    a, b, c = three(name)
    b = np.where(a == b, np.ones_like(b), b)
    actual = evaluate(body.replace("BOOL", "i1" if lanes(name) == 1 else "<2 x i1>"), name, name, [a, b, c], cpu)
    assert_same(actual, FLOAT_CASES[body](a.astype(np.float64), b.astype(np.float64)).astype(a.dtype))


def nearest(exact, dtype):
    """By comparing neighbours exactly. Of two as near, the even one."""
    bits = np.array([float(exact)]).astype(dtype).view(f"i{dtype.itemsize}")
    candidates = [(x.view(dtype)[0], x[0] & 1) for x in (bits - 1, bits, bits + 1) if np.isfinite(x.view(dtype)[0])]
    return min(candidates, key=lambda pair: (abs(Fraction(float(pair[0])) - exact), pair[1]))[0]


@pytest.mark.parametrize("name", ["half", "<2 x bfloat>", "float", "double"])
def test_fma_rounds_once(name):
    dtype = element(name)
    a, b, c = np.random.default_rng(0).normal(size=(3, THREADS * lanes(name))).astype(dtype)
    # A product exactly between two numbers, with an addend too small for float64 to keep beside it.
    a[:2], b[:2] = 1.5, 1 + ml_dtypes.finfo(dtype).eps
    c[:2] = np.array([1, -1], dtype) * ml_dtypes.finfo(dtype).smallest_subnormal
    exact = [Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True)]
    actual = evaluate("%r = call T @llvm.fma(T %a, T %b, T %c)", name, name, [a, b, c])
    assert_same(actual, np.array([nearest(x, dtype) for x in exact], dtype))


@pytest.mark.parametrize("cpu", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    ("cast", "source", "result"),
    [
        ("sext", "i8", "i64"),
        ("sext", "<4 x i8>", "<4 x i32>"),
        ("trunc", "<4 x i32>", "<4 x i8>"),
        ("sitofp", "<4 x i8>", "<4 x half>"),
        ("sitofp", "i16", "bfloat"),
        ("sitofp", "i32", "float"),
        ("sitofp", "i64", "float"),
        ("sitofp", "i64", "double"),
        ("fptrunc", "<2 x float>", "<2 x half>"),
        ("fptrunc", "<2 x float>", "<2 x bfloat>"),
        ("fptrunc", "double", "float"),
        ("fpext", "<2 x bfloat>", "<2 x float>"),
        ("fpext", "half", "double"),
    ],
)
def test_casts(cast, source, result, cpu):
    inputs = three(source)
    assert_same(evaluate(f"%r = {cast} T %a to R", source, result, inputs, cpu), inputs[0].astype(element(result)))


def test_divergent_loops_tables_and_local_arrays():
    preamble = "@table = internal addrspace(4) constant [4 x i32] [i32 5, i32 -7, i32 11, i32 300]"
    body = """
          %stack = alloca [8 x i32]
          %last = and i32 %a, 7
          br label %loop
        loop:
          %i = phi i32 [0, %entry], [%next, %loop]
          %sum = phi i32 [%b, %entry], [%more, %loop]
          %k = and i32 %sum, 3
          %from = getelementptr i32, ptr addrspace(4) @table, i32 %k
          %term = load i32, ptr addrspace(4) %from
          %more = add i32 %sum, %term
          %slot = getelementptr i32, ptr %stack, i32 %i
          store i32 %more, ptr %slot
          %next = add i32 %i, 1
          %again = icmp ult i32 %i, %last
          br i1 %again, label %loop, label %done
        done:
          %half = lshr i32 %last, 1
          %middle = getelementptr i32, ptr %stack, i32 %half
          %r = load i32, ptr %middle"""
    a, b, c = three("i32")
    actual = evaluate(body, "i32", "i32", [a, b, c], preamble=preamble)
    for step in range(4):
        b = np.where(step <= (a & 7) // 2, b + np.int32([5, -7, 11, 300])[b & 3], b)
    assert_same(actual, b)


def assembled(instruction, *operands):
    """%r0 after `instruction`, which finds its operands in %r1 to %r3."""
    data = np.stack([np.asarray(x).view(np.uint32) for x in operands])
    loads = "".join(f"ld.global.b32 %r{i + 1}, [%mine+{i * data[0].nbytes}];" for i in range(len(data)))
    return run(f"{loads} {instruction}; st.global.b32 [%mine], %r0;", data.shape[1], data)[0][0]


def as_bytes(x, dtype=np.uint8):
    return x.view(dtype).reshape(len(x), -1).astype(np.int64)


@pytest.mark.parametrize(
    ("instruction", "reference"),
    [
        ("lop3.b32 %r0, %r1, %r2, %r3, 0xEA", lambda a, b, c: a & b | c),
        ("lop3.b32 %r0, %r1, %r2, %r3, 0x1B", lambda a, b, c: ~(a & c | b & ~c)),
        ("bfi.b32 %r0, %r1, %r2, 28, 8", lambda a, b, c: b & 0x0FFFFFFF | a << 28),
        ("bfe.s32 %r0, %r1, 28, 8", lambda a, b, c: a >> 28),
        ("shr.s32 %r0, %r1, 40", lambda a, b, c: a >> 31),
        ("shl.b32 %r0, %r1, 32", lambda a, b, c: 0 * a),
        ("prmt.b32 %r0, %r1, %r2, 0x0F51", lambda a, b, c: a >> 8 & 255 | b & 0xFF00 | b >> 31 & 0xFF0000 | a << 24),
        ("dp4a.u32.s32 %r0, %r1, %r2, %r3", lambda a, b, c: (as_bytes(a) * as_bytes(b, np.int8)).sum(1) + c),
        ("cvt.sat.s8.s32 %r0, %r1", lambda a, b, c: a.clip(-128, 127)),
        ("setp.lt.and.s32 %p1|%p2, %r1, %r2, 1; selp.b32 %r0, %r1, %r2, %p2", lambda a, b, c: np.maximum(a, b)),
    ],
)
def test_bit_instructions(instruction, reference):
    assert_same(assembled(instruction, *three("i32")), reference(*three("i32")).astype(np.uint32))


@pytest.mark.parametrize(("mode", "whole"), [("rni", np.rint), ("rzi", np.trunc), ("rmi", np.floor), ("rpi", np.ceil)])
def test_floats_to_integers_saturate(mode, whole):
    x = samples("float", 0)
    expected = np.nan_to_num(whole(x.astype(np.float64))).clip(-(2**31), 2**31 - 1).astype(np.int32)
    assert_same(assembled(f"cvt.{mode}.s32.f32 %r0, %r1", x).view(np.int32), expected)


@pytest.mark.parametrize("result", ["s32", "u32"])
def test_a_double_nan_becomes_the_highest_bit(result):
    code = f"{{ .reg .f64 %wide; cvt.f64.f32 %wide, %r1; cvt.rzi.{result}.f64 %r0, %wide; }}"
    assert assembled(code, np.array([np.nan, 2.5], np.float32)).tolist() == [1 << 31, 2]


@pytest.mark.parametrize("mode", ["rz", "rm", "rp"])
def test_directed_rounding(mode):
    x = samples("float", 0)
    near = x.astype(np.float16)
    down = np.where(near > x, np.nextafter(near, np.float16(-np.inf)), near)
    up = np.where(near < x, np.nextafter(near, np.float16(np.inf)), near)
    actual = assembled(f"cvt.{mode}.f16.f32 %h0, %r1; mov.b32 %r0, {{%h0, %h0}}", x).view(np.float16)[::2]
    assert_same(actual, {"rm": down, "rp": up, "rz": np.where(x < 0, up, down)}[mode])


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_fp8_round_trip(name, dtype):
    high, low, largest = samples("float", 0), samples("float", 1), float(ml_dtypes.finfo(dtype).max)
    actual = assembled(f"cvt.rn.satfinite.{name}x2.f32 %h0, %r1, %r2; cvt.rn.f16x2.{name}x2 %r0, %h0", high, low)
    expected = np.column_stack([low, high]).clip(-largest, largest).astype(dtype).astype(np.float16)
    assert_same(actual.view(np.float16), expected.ravel())


def test_tf32_rounds_ties_away():
    x = np.resize(np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, 3]), 32)
    assert_same(
        assembled("cvt.rna.tf32.f32 %r0, %r1", x).view(np.float32)[:4], np.float32([1 + 2**-10, -1 - 2**-10, 1, 3])
    )


@pytest.mark.parametrize(
    ("opcode", "reference"),
    [("ex2.approx", np.exp2), ("rsqrt.approx", lambda x: x**-0.5), ("rcp.rn", np.reciprocal), ("lg2.approx", np.log2)],
)
def test_functions(opcode, reference):
    x = np.linspace(0.1, 9, 64, dtype=np.float32)
    np.testing.assert_allclose(assembled(f"{opcode}.f32 %r0, %r1", x).view(np.float32), reference(x), 1e-6)
