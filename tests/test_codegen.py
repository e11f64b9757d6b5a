import platform
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from support import TARGETS, normal, python, run_interpreted, run_native
from test_contraction import contraction_case
from test_ir import FREE, SMALL, indices

from bitlathe.codegen import machine
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.emit import emit
from bitlathe.codegen.expand_lookups import expand_lookups
from bitlathe.codegen.pipeline import lower
from bitlathe.dsl.builder import Builder, array
from bitlathe.ir.expr import exp, iota, nearest
from bitlathe.ir.stmt import Store
from bitlathe.ir.types import bf16, f16, f32, i64
from bitlathe.ir.walk import masked, substitute
from bitlathe.targets import x86
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import find_target

INSTRUCTIONS = [(name, instruction) for name in TARGETS for instruction in find_target(name).family.instructions]


def mapped(function, values, source, result, target):
    k, count = Builder(), len(values) // 16
    x, y = array("x", source, len(values)), array("y", result, len(values))
    for i in k.serial(count):
        k.store(y[i * 16 + iota(16)], function(x[i * 16 + iota(16)]))
    return run_native(k.kernel("map"), {x: values, y: np.zeros(len(values), result.numpy)}, target)[y]


def assert_same_bits(actual, expected):
    nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), nan)
    np.testing.assert_array_equal(actual[~nan].view(np.uint8), expected[~nan].view(np.uint8))


@pytest.mark.parametrize(("dtype", "numpy"), [(f16, np.float16), (bf16, ml_dtypes.bfloat16)], ids=str)
@np.errstate(all="ignore")
def test_16_bit_floats_convert_as_numpy_does(dtype, numpy, target):
    every = np.arange(1 << 16, dtype=np.uint16).view(numpy)
    wide = every.astype(np.float32)
    assert_same_bits(mapped(lambda x: x.cast(f32), every, dtype, f32, target), wide)
    ties = ((wide.astype(float) + np.roll(wide, -1)) / 2).astype(np.float32)
    random = np.random.default_rng(0).integers(1 << 32, size=1 << 16, dtype=np.uint32).view(np.float32)
    edge = np.linspace(65500, 65540, 80, dtype=np.float32)
    values = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), random, edge])
    assert_same_bits(mapped(lambda x: x.cast(dtype), values, f32, dtype, target), values.astype(numpy))


def test_exp_is_within_two_units_in_the_last_place(target):
    x = np.linspace(-86.5, 88.7, 1 << 18, dtype=np.float32)
    np.testing.assert_array_max_ulp(mapped(exp, x, f32, f32, target), np.exp(x.astype(float)).astype(np.float32), 2)
    edges = np.array([0, -np.inf, -1e30, -200, 89, 1e30, np.inf, np.nan] * 2, np.float32)
    np.testing.assert_array_equal(
        mapped(exp, edges, f32, f32, target)[:8], [1, 0, 0, 0, np.inf, np.inf, np.inf, np.nan]
    )


def test_rounding_takes_ties_to_even(target):
    x = np.arange(-512, 512, dtype=np.float32) / 4
    np.testing.assert_array_equal(mapped(nearest, x, f32, f32, target), np.rint(x))


@settings(max_examples=60)
@given(indices)
def test_compiled_indices_agree_with_the_interpreter(index):
    k, y, table = Builder(), array("y", i64, 40, 4, 4), array("table", i64, 37)
    for free in k.serial(40):
        for small in k.unrolled(4):
            value = substitute(index, {FREE: free - 20, SMALL: small})
            k.store(y[free, small, iota(4)], value + table[value % 37])
    kernel, arrays = k.kernel("index"), {y: np.zeros((40, 4, 4), np.int64), table: np.arange(37) * 1000}
    np.testing.assert_array_equal(run_native(kernel, arrays)[y], run_interpreted(kernel, arrays)[y])


def test_a_masked_lane_does_not_divide_by_zero():
    k, x, valid = Builder(), array("x", i64, 3), iota(4) < 3
    k.add(masked(Store(x[iota(4)], -20 // x[iota(4)]), valid))
    assert run_native(k.kernel("divide"), {x: np.array([3, -7, 20])})[x].tolist() == [-7, 2, -1]


def test_a_load_after_a_store_sees_it():
    k, x = Builder(), array("x", f32, 8)
    for i in k.unrolled(7):
        k.store(x[i + 1], x[i] + x[0])
        k.store(x[0], x[0] * 2)
    kernel, arrays = k.kernel("chain"), {x: normal(8)}
    np.testing.assert_array_equal(run_native(kernel, arrays)[x], run_interpreted(kernel, arrays)[x])


@pytest.mark.parametrize(("name", "instruction"), INSTRUCTIONS, ids=lambda item: getattr(item, "name", item))
def test_each_instruction_does_what_its_record_says(name, instruction):
    for intrinsic in filter(None, (instruction.apply, instruction.widen)):
        k, random = Builder(), np.random.default_rng(0)
        buffers = [
            array("operand", dtype.scalar, 500, dtype.lanes) for dtype in (intrinsic.result, *intrinsic.operands)
        ]
        for i in k.serial(500):
            result, *operands = (buffer[i, iota(buffer.extents[1])] for buffer in buffers)
            k.store(result, intrinsic(*operands))
        # Small whole floats make every rounding exact; integers take their whole range.
        limit = 1 << 31 if instruction.is_integer else 1000
        arrays = {b: random.integers(-limit, limit, b.extents).astype(b.dtype.numpy) for b in buffers}
        kernel = k.kernel("instruction")
        native, meant = run_native(kernel, arrays, name), run_interpreted(kernel, arrays)
        np.testing.assert_array_equal(native[buffers[0]], meant[buffers[0]])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only the host's back end is loaded")
@pytest.mark.parametrize("name", ["znver3", "skylake-avx512", "icelake-server"])
def test_the_inner_loops_use_the_chosen_instruction_and_spill_no_vector(name):
    target = Cpu.of(name, find_target(None).triple, *x86.CPUS[name], cores=2)  # This machine need not have it.
    case = contraction_case(1, 960, 960, "int4_g32", "int8_g32", target)
    text, _ = emit(lower(case.contraction.build(target), target, Dump("unused")), target)
    innermost = re.compile(r"^(\.LBB\w+):$((?:(?!^\.LBB).)*?)\tj\w+\t\1$", re.MULTILINE | re.DOTALL)
    blocks = [body for _, body in innermost.findall(machine.assembly(text, target))]
    loops = [block for block in blocks if case.contraction.view.x.feed.instruction.name in block]
    assert loops and not any(re.search(r"vmov\w+\s+%[yz]mm\d+, -?\d*\(%rsp\)", loop) for loop in loops)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only the host's back end is loaded")
@pytest.mark.parametrize(
    ("name", "weights", "activations", "opcode"),
    [
        ("skylake-avx512", "nf4", "int8_g32", "vpshufb"),
        ("skylake-avx512", "mxfp6_e3m2", "f32", "vpmaddubsw"),
        ("skylake-avx512", "mxfp8", "mxfp8", "vcvtph2ps"),
        ("skylake-avx512", "int7_g32", "int8_g32", "vpmaddubsw"),
        ("icelake-server", "nf4", "int8_g32", "vpshufb"),
        ("icelake-server", "nf4", "f32", "vpermps"),
        ("icelake-server", "mxfp6_e3m2", "f32", "vcvtph2ps"),  # Its table has no instruction for 16-bit integers.
        ("icelake-server", "int7_g32", "int8_g32", "vpdpbusd"),
    ],
)
def test_wide_decoders_mean_what_they_should_and_compile(weights, activations, opcode, name):
    target = Cpu.of(name, find_target(None).triple, *x86.CPUS[name], cores=2)  # This machine need not have it.
    case = contraction_case(1, 19, 43, weights, activations, target)
    encoded, schedule = run_interpreted(case.encode.build(target), case.arrays), case.contraction.schedules(target)[0]
    kernel = expand_lookups(case.contraction.instantiate((schedule,), target), target)
    is_rounded = (weights, activations) == ("nf4", "int8_g32")
    np.testing.assert_allclose(
        run_interpreted(kernel, encoded)[case.y], case.expected, atol=0.15 if is_rounded else 1e-4
    )
    text, _ = emit(lower(kernel, target, Dump("unused")), target)
    assert opcode in machine.assembly(text, target) and machine.object_code(text, target)


def test_every_pass_can_be_dumped(tmp_path):
    code = "import bitlathe as bl; bl.linear([[1.0] * 32], bl.quantize([[1.0] * 32], 'int4_g32'))"
    assert python(code, BITLATHE_DUMP=str(tmp_path)).returncode == 0
    (kernel,) = tmp_path.glob("contraction-*")
    stages = ["built", "expand-math", "expand-casts", "expand-lookups", "flatten", "simplify", "llvm", "assembly"]
    assert [path.stem[3:] for path in sorted(kernel.iterdir())] == stages
    assert "in unrolled(" in (kernel / "05-simplify.txt").read_text()
    assert "reduce_add(" in (tmp_path / "graph-linear" / "01-inline.txt").read_text()
