"""Each record of an instruction against the real one, and the assembly that the template makes with it."""

import re
from dataclasses import replace

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.codegen import machine
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.expand_lookups import expand_lookups
from bitlathe.codegen.pipeline import llvm_module
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import iota, lookup
from bitlathe.ir.types import DType, Kind
from bitlathe.targets.host import describe_target
from tests.support.contractions import contraction_case
from tests.support.cpus import EVERY_FAMILY
from tests.support.kernels import run_interpreted, run_native
from tests.support.sampling import sweep_over
from tests.support.toolchains import run_real

TRIALS = 40


def intrinsics(cpu):
    family = cpu.family
    instructions = (*family.instructions, *family.tall_instructions)
    helpers = (*(each.widen for each in instructions), family.widen_halves, family.multiply_bytes)
    return [*(each.apply for each in instructions), *filter(None, helpers)]


def random_values(buffer, random):
    """Integers take their whole range. Floats are small and whole, so that no order of rounding matters."""
    limit = 1 << 31 if buffer.dtype.is_integer else 100
    return random.integers(-limit, limit, buffer.extents).astype(buffer.dtype.numpy)


def add_trials(k, intrinsic):
    """The operands pass through registers, as the template's do. Returns the buffers, that of the result first."""
    types = (intrinsic.result, *intrinsic.operands)
    result, *sources = buffers = [array(intrinsic.name, dtype.scalar, TRIALS, dtype.lanes) for dtype in types]
    for i in k.serial(TRIALS):
        operands = [k.variable("operand", source[i, iota(source.extents[1])]) for source in sources]
        place = operands[0] if len(operands) == 3 else k.registers("result", intrinsic.result)[()]
        k.store(place, intrinsic(*operands))
        k.store(result[i, iota(place.lanes)], place)
    return buffers


def every_intrinsic(cpu):
    k, random = Builder(), np.random.default_rng(0)
    arrays = {b: random_values(b, random) for intrinsic in intrinsics(cpu) for b in add_trials(k, intrinsic)}
    for shuffle in cpu.family.shuffles:
        for entries in (2, shuffle.entries, 4 * shuffle.entries):
            lanes, table = cpu.family.vector_bytes // shuffle.element.nbytes, array("table", shuffle.element, entries)
            indices = array("indices", DType(Kind.UINT, shuffle.element.bits), TRIALS, lanes)
            found = array(f"{shuffle.name} of {entries}", shuffle.element, TRIALS, lanes)
            arrays[indices] = random.integers(entries, size=indices.extents).astype(indices.dtype.numpy)
            arrays[found] = random_values(found, random)
            for i in k.serial(TRIALS):
                k.store(found[i, iota(lanes)], lookup(random_values(table, random), indices[i, iota(lanes)]))
    return k.kernel("instructions"), arrays


def assert_same_arrays(actual, expected):
    for buffer, values in expected.items():
        np.testing.assert_array_equal(actual[buffer], values, err_msg=buffer.name)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_each_real_instruction_does_what_its_record_says(name, tmp_path):
    kernel, arrays = every_intrinsic(describe_target(name))
    assert_same_arrays(run_real(kernel, arrays, name, tmp_path), run_interpreted(kernel, arrays))


@sweep_over("name", EVERY_FAMILY)
def test_each_emulated_instruction_does_what_its_record_says(name):
    cpu = describe_target(name)
    kernel, arrays = every_intrinsic(cpu)
    expected = run_interpreted(kernel, arrays)
    assert_same_arrays(run_interpreted(expand_lookups(kernel, cpu), arrays), expected)
    assert_same_arrays(run_native(kernel, arrays, f"emulate:{name}"), expected)


def bf16_instructions(name):
    family = describe_target(name).family
    return [each for each in (*family.instructions, *family.tall_instructions) if str(each.elements[1]) == "bf16"]


@pytest.mark.parametrize("is_real", [False, True], ids=["emulated", "real"])
@pytest.mark.parametrize(("name", "instruction"), [("znver4", 0), ("sapphirerapids", 1)])
def test_the_bf16_instructions_take_subnormals_as_zero(name, instruction, is_real, tmp_path):
    k = Builder()
    result, *operands = buffers = add_trials(k, bf16_instructions(name)[instruction].apply)
    kernel, arrays = k.kernel("subnormals"), {b: np.zeros(b.extents, b.dtype.numpy) for b in buffers}
    cases = [(2**-130, 0, 0), (0, 2**-130, 2**100), (0, 2**100, 2**-130), (0, 2**-70, 2**-70), (0, 2**-60, 2**-60)]
    for trial, values in enumerate(cases):
        for buffer, value in zip(operands, values, strict=True):
            arrays[buffer][trial] = float(value)
    after = run_real(kernel, arrays, name, tmp_path) if is_real else run_native(kernel, arrays, f"emulate:{name}")
    assert after[result][:5].any(axis=1).tolist() == [False, False, False, False, True]


def with_its_table_in_int8(weight):
    """What an integer instruction multiplies by, for a table whose largest entry is 1."""
    table = bl.Table(np.rint(127 * np.array(weight.format.element.values)) / 127)
    return replace(weight, format=replace(weight.format, element=table))


def inner_loops(name, weights, activations):
    cpu = describe_target(name)
    kernel = contraction_case(1, 960, 960, weights, activations, cpu).contraction.build(cpu)
    text = machine.assembly(llvm_module(kernel, cpu, Dump("unused"))[0], cpu)
    # From a label to the last branch back to it, with no label between. AMX's segments hold a loop over rows, too.
    blocks = re.split(r"^(?=\.LBB\w+:)", text, flags=re.MULTILINE)[1:]
    loops = [re.match(r"(\.LBB\w+):.*\t\1$", block, re.MULTILINE | re.DOTALL) for block in blocks]
    return [loop[0] for loop in loops if loop] + [block for block in blocks if "\ttdpb" in block]


@sweep_over(
    ("name", "weights", "activations", "opcodes"),
    [
        ("znver3", "int4_g32", "int8_g32", ["vpmaddubsw"]),
        ("alderlake", "int4_g32", "int8_g32", [r"\{vex\}\s+vpdpbusd"]),
        ("skylake-avx512", "int4_g32", "int8_g32", [r"vpmaddubsw.*%zmm"]),
        ("icelake-server", "int4_g32", "int8_g32", [r"vpdpbusd.*%zmm"]),
        ("icelake-server", "nf4", "int8_g32", ["vpdpbusd", "vpshufb"]),
        ("znver4", "bf16", "bf16", ["vdpbf16ps"]),
        ("sapphirerapids", "bf16", "bf16", ["tdpbf16ps"]),
        ("sapphirerapids", "int8", "int8", ["tdpbsud", "vpdpbusd"]),  # The second is for a few rows.
        ("sapphirerapids", "int3_g32", "int8_g32", ["tdpbsud", "vpdpbusd"]),
        ("neoverse-n1", "int4_g32", "int8_g32", [r"sdot.*\.4b\[0\]"]),
        ("neoverse-n1", "f32", "f32", [r"fmla.*\.s\[0\]"]),
        ("neoverse-v1", "mxfp4", "int8_g32", ["smmla", "sdot", "tbl"]),
    ],
)
def test_the_inner_loops_have_the_intended_instructions(name, weights, activations, opcodes):
    loops = inner_loops(name, weights, activations)
    for opcode in opcodes:
        assert any(re.search(rf"\t{opcode}", loop) for loop in loops), opcode
    if weights in ("int4_g32", "f32", "bf16"):
        spill = r"vmov\w+\s+%[yz]mm\d+, -?\d*\(%rsp\)|st[rp]\s+q\d+, .*\[sp"
        allowed = name == "alderlake"  # To scale its 12 sums, it puts one aside. A tile of 10 would wait on latency.
        assert all(len(re.findall(spill, loop)) <= allowed for loop in loops if re.search(opcodes[0], loop))


@sweep_over(
    ("name", "weights", "activations", "opcode"),
    [
        ("skylake-avx512", "nf4", "int8_g32", "vpshufb"),
        ("skylake-avx512", "mxfp6_e3m2", "f32", "vpmaddubsw"),
        ("skylake-avx512", "mxfp8", "mxfp8", "vcvtph2ps"),
        ("skylake-avx512", "int7_g32", "int8_g32", "vpmaddubsw"),
        ("icelake-server", "nf4", "f32", "vpermps"),
        ("icelake-server", "mxfp6_e3m2", "f32", "vcvtph2ps"),  # Its table has no instruction for 16-bit integers.
        ("icelake-server", "int7_g32", "int8_g32", "vpdpbusd"),
        ("neoverse-n1", "mxfp8", "f32", "fcvtl"),
        ("neoverse-n1", "mxfp6_e2m3", "int8_g32", "tbl"),
    ],
)
def test_other_decoders_mean_what_they_should_and_compile(weights, activations, opcode, name):
    cpu = describe_target(name)
    case = contraction_case(1, 19, 43, weights, activations, cpu)
    encoded, schedule = run_interpreted(case.encode.build(cpu), case.arrays), case.contraction.schedules(cpu)[0]
    kernel = expand_lookups(case.contraction.instantiate((schedule,), cpu), cpu)
    if (weights, activations) == ("nf4", "int8_g32"):
        case = replace(case, weight=with_its_table_in_int8(case.weight))
    np.testing.assert_allclose(run_interpreted(kernel, encoded)[case.y], case.expected, atol=1e-4)
    text, _ = llvm_module(kernel, cpu, Dump("unused"))
    assert opcode in machine.assembly(text, cpu) and machine.object_code(text, cpu)


def test_x86_code_needs_no_assembly_parser_on_another_host(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "host_architecture", lambda: "aarch64")
    cpu = describe_target("znver3")
    kernel, arrays = every_intrinsic(cpu)
    assert set(re.findall(r'asm \w* ?"(.*?)"', llvm_module(kernel, cpu, Dump("unused"))[0])) == {""}
    assert_same_arrays(run_real(kernel, arrays, "znver3", tmp_path), run_interpreted(kernel, arrays))
