"""The contraction template below `linear`: in the interpreter, under any schedule, and on other instructions."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

from bitlathe.backends.cpu.gemm.cost import Schedule, candidates, table_of
from bitlathe.backends.cpu.gemm.view import views_of
from bitlathe.backends.cpu.recipes import derive_recipe
from bitlathe.codegen.expand_casts import expand_casts
from bitlathe.codegen.flatten import flatten_buffers
from bitlathe.decode.recipe import Route
from bitlathe.formats.names import weight_format
from bitlathe.graph.graph import Graph
from bitlathe.ir.builder import array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Op, Size
from bitlathe.ir.layout import repeat
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32, i8, i32
from bitlathe.schedule.policy import predict
from bitlathe.targets import x86
from bitlathe.targets.cpu import Caches, Cpu
from bitlathe.targets.host import find_target
from bitlathe.targets.instruction import Instruction, InstructionOperand, lanewise
from tests.support.contractions import contraction_case
from tests.support.cpus import TARGETS
from tests.support.kernels import run_graph, run_interpreted, run_native
from tests.support.sampling import for_all, sweep_over

PAIRS = [("f16", "f32"), ("int4_g32", "f32"), ("int4_g32", "int8_g32"), ("int8", "int8_g32")]
EXOTIC = [("q4_k", "int8_g32"), ("mxfp6", "mxfp4"), ("mxfp8", "fp8_e4m3"), ("nf4", "bf16")]


def interpreted(case, target):
    encoded = run_interpreted(case.encode.build(target), case.arrays)
    return encoded, run_interpreted(case.contraction.build(target), encoded)[case.y]


@sweep_over(
    ("m", "weights", "activations"), [(m, *pair) for m in (1, 19) for pair in PAIRS] + [(2, *pair) for pair in EXOTIC]
)
def test_the_interpreter_agrees_with_numpy(m, weights, activations, target):
    case = contraction_case(m, 11, 43, weights, activations, find_target(target))
    np.testing.assert_allclose(interpreted(case, find_target(target))[1], case.expected, atol=1e-4)


def test_lowering_keeps_a_kernels_meaning(target):
    target = find_target(target)
    case = contraction_case(3, 11, 43, "int4_g32", "int8_g32", target)
    encoded, expected = interpreted(case, target)
    kernel = case.contraction.build(target)
    lowered = simplify(flatten_buffers(expand_casts(kernel, target)))
    flat = dict(zip(kernel.parameters, lowered.parameters, strict=True))
    arrays = {new: encoded[old].ravel() if isinstance(old, Buffer) else encoded[old] for old, new in flat.items()}
    np.testing.assert_array_equal(run_interpreted(lowered, arrays)[flat[case.y]], expected.ravel())


@for_all(st.sampled_from(TARGETS), st.sampled_from(PAIRS + EXOTIC), st.integers(1, 40), st.data(), examples=25)
def test_no_schedule_changes_a_bit(name, pair, m, data):
    target = find_target(name)
    case = contraction_case(m, 120, 150, *pair, target)
    encoded = run_native(case.encode.build(target), case.arrays, name)
    rows, product = data.draw(st.integers(1, 5)), views_of(case.contraction.contraction, target)[0].product({})
    schedule = Schedule(
        rows=rows,
        vectors=data.draw(st.sampled_from([1, 2, 3, 4])),
        task_rows=rows * data.draw(st.integers(1, 3)),
        panels=data.draw(st.sampled_from([1, 2])),
        depth=math.lcm(32, product.unit) * data.draw(st.integers(1, 3)),
        stages_rows=not product.encoding.is_ready,
        staged=data.draw(st.booleans()),
        rows_first=data.draw(st.booleans()),
        holds_totals=not product.segment or data.draw(st.booleans()),
    )
    solved = run_native(case.contraction.build(target), encoded, name)[case.y]
    np.testing.assert_allclose(solved, case.expected, atol=1e-3)
    np.testing.assert_array_equal(
        run_native(case.contraction.instantiate((schedule,), target), encoded, name)[case.y], solved
    )


@pytest.mark.parametrize(("weights", "activations"), [*PAIRS[1:], ("int8", "f32"), ("int3_g32", "int8")])
def test_a_new_instruction_is_only_a_table_entry(weights, activations):
    """Signed by signed, so that 8-bit codes can take no bias, and with a tall one that no real CPU has."""
    generic = find_target("generic")
    sdot = Instruction("sdot", *lanewise(4, 4, i32, i8, i8), llvm="")
    layouts = (i32, repeat(1, 4).spatial(4, 1)), (i8, repeat(4, 1).spatial(1, 16)), (i8, repeat(1, 4).spatial(4, 4))
    tall = Instruction("columns", *(InstructionOperand(*each) for each in layouts), llvm="")
    target = replace(
        generic, family=replace(generic.family, instructions=(generic.fma, sdot), tall_instructions=(tall,))
    )
    case = contraction_case(5, 11, 43, weights, activations, target)
    assert case.contraction.contraction.w.decoder.packing.recipe.instruction is sdot
    encoded, result = interpreted(case, target)
    np.testing.assert_allclose(result, case.expected, atol=1e-4)
    if activations != "f32":  # The solver need not have chosen the tall one.
        kernel = case.contraction.instantiate((Schedule(4, 2, False, False, 8, 1, 64, True, view=1),), target)
        np.testing.assert_array_equal(run_interpreted(kernel, encoded)[case.y], result)


@pytest.mark.parametrize(
    ("name", "instruction", "route"),
    [
        ("int4_g32", "vpmaddubsw", Route.INTEGERS),
        ("mxfp4", "vpmaddubsw", Route.INTEGERS),
        ("int7_g32", "vpmaddubsw+vpmaddwd", Route.INTEGERS),  # Sums of 16 bits would end after two steps.
        ("int8_g32", "vpmaddwd", Route.INTEGERS),  # The others would saturate.
        ("nf4", "vpmaddwd", Route.TABLE),
        ("mxfp6_e3m2", "vpmaddwd", Route.FACTORS),  # Its integers reach 448.
        ("mxfp8", "fma", Route.HALVES),
        ("fp8_e5m2fnuz", "fma", Route.FIELDS),  # Its last exponent is f16's infinity.
    ],
)
def test_the_decoder_follows_from_the_format_and_the_target(name, instruction, route):
    recipe = derive_recipe(weight_format(name), replace(find_target("generic"), family=x86.AVX2))
    assert (recipe.instruction.name, recipe.route) == (instruction, route)


def test_sums_are_as_long_as_their_range_allows():
    recipe = derive_recipe(weight_format("int4_g32"), replace(find_target("generic"), family=x86.AVX2))
    steps = recipe.grid.safe_run(recipe.instruction, 127) // 4
    assert steps * 2 * 8 * 127 <= 32767 < (steps + 1) * 2 * 8 * 127


@pytest.mark.parametrize(
    ("family", "pair"),
    list(itertools.product([x86.AVX512_VNNI, x86.AVX512, x86.AVX2], PAIRS)),
    ids=lambda x: getattr(x, "name", x),
)
def test_tiles_follow_the_registers_and_the_caches(family, pair):
    def cpu(family=family, kib=(16, 64, 8192)):
        return Cpu.of("generic", find_target(None).triple, family, Caches(kib), cores=2)

    def largest(target):
        return contraction.schedules(target)[-1]

    contraction = contraction_case(1, 1024, 4096, *pair, cpu()).contraction
    cramped, roomy = largest(cpu()), largest(cpu(kib=(128, 4096, 8192)))
    assert family.registers / 4 <= roomy.rows * roomy.vectors < family.registers
    few = largest(cpu(replace(family, registers=family.registers // 2)))
    assert few.rows * few.vectors < family.registers // 2
    both = candidates(
        views_of(contraction.contraction, cpu())[0].product({"rows": 256}), table_of([cramped, roomy]), cpu()
    )
    own, others = predict(both, cpu()).traffic[1]
    assert own < others  # Tiles for larger caches overflow these.


@pytest.mark.parametrize("multiple", [0, 4096])
def test_a_sum_of_whole_blocks_may_have_none(multiple):
    g, depth = Graph(), (n := Size("n")) * multiple
    x, w, count = array("x", f32, depth), array("w", f32, depth, 3), array("count", f32, n)
    y = g.output(g.compute("y", (3,), lambda j: reduce(Op.ADD, depth, lambda k: x[k] * w[k, j])))
    arrays = {count: np.ones(0, "f"), x: np.ones(0, "f"), w: np.ones((0, 3), "f")}
    assert (run_graph(g, arrays)[y] == 0).all()
