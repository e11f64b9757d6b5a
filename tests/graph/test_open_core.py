"""Operations, operands, layouts and granules are data that the pipeline follows, on both back ends."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.listing import listing
from bitlathe.backends.registry import backend_for
from bitlathe.formats.codec import decode
from bitlathe.formats.names import activation_format
from bitlathe.frontends.weight import planes_of
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.compute import axes_of, reduce, scatter
from bitlathe.ir.expr import Buffer, Expr, Op, Var, lift
from bitlathe.ir.layout import Axis, spatial
from bitlathe.ir.operation import Operation
from bitlathe.ir.types import f32, i32, i64
from bitlathe.ir.walk import applied
from bitlathe.quantisers.encoder import encode
from bitlathe.targets.host import describe_target, find_target
from tests.support.arrays import normal
from tests.support.gpus import MIDDLE
from tests.support.lowering import groups_of

INT8 = activation_format("int8_g32")


@dataclass(frozen=True)
class RunningSum(Operation):
    """A scan along each row, of which the compiler has never heard."""

    axes: tuple[Var, ...]
    term: Expr
    result: Buffer

    writes = property(lambda self: (self.result,))
    expressions = property(lambda self: (self.term,))
    domain = property(lambda self: dict(zip(self.axes, self.result.shape, strict=True)))

    def with_expressions(self, expressions):
        return replace(self, term=expressions[0])

    def loops(self):
        k = Builder()
        for row in k.parallel(self.result.shape[0]):
            total = k.variable("total", lift(0, f32))
            for column in k.serial(self.result.shape[1]):
                k.store(total, applied(self.term, self.axes, (row, column)), Op.ADD)
                k.store(self.result[row, column], total)
        return k.block()


@pytest.mark.parametrize("is_prologue", [True, False])
def test_nothing_fuses_into_a_kernel_past_an_access_to_the_same_array(is_prologue):
    g, k, x, y = Graph(), Builder(), array("x", f32, 8), array("y", f32, 8)
    source = nn.elementwise(g, "doubled", lambda value: value * 2, x) if is_prologue else x
    result = x if is_prologue else y
    for i in k.serial(8):
        k.store(result[i], source[7 - i])
    (g.update if is_prologue else g.create)(KernelCall("reverse", k.block()))
    if not is_prologue:
        g.update(scatter([8], lambda i: x[i], lambda i: y[i] * 2))
    compile_graph(g, "reverse", find_target(None)).program({x: (values := np.arange(8, dtype=np.float32))})
    assert values.tolist() == [14, 12, 10, 8, 6, 4, 2, 0]


@pytest.mark.parametrize("target", [None, MIDDLE])
def test_a_new_operation_runs_and_takes_its_producer_as_a_prologue(target):
    g, x = Graph(), array("x", f32, 5, 40)

    def scanned(source):
        return g.create(RunningSum(axes := axes_of(source.shape), source[axes], replace(source, name="sums")))

    scanned(x)  # Nothing reads it.
    y = g.output(scanned(nn.elementwise(g, "squares", lambda value: value * value, x)))
    assert len(groups_of(g, target)) == 1
    arrays = {x: normal(5, 40), y: np.empty((5, 40), np.float32)}
    compile_graph(g, "scan", find_target(target)).program(arrays)
    np.testing.assert_allclose(arrays[y], np.cumsum(arrays[x] ** 2, axis=1), rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("emulate:znver5", "vpdpbusd"), ("emulate:sm_89", "mma.s32.s8.s8"), ("emulate:sm_90a", "wgmma.s32.s8.s8")],
)
@pytest.mark.parametrize("shares_rows", [False, True])
def test_a_weight_that_a_loaded_index_picks_keeps_its_decoder_and_integer_instruction(target, instruction, shares_rows):
    experts, chosen, m, n, k = 4, np.array([3, 0, 3], np.int32), 5, 64, 128
    g, x, ids = Graph(), array("x", f32, 3 * m, k), array("ids", i32, 3)
    w, rounded = (
        nn.weight("w", (experts * n, k), (weight := bl.quantize(normal(experts * n, k), "int4_g32")).format),
        nn.convert(g, x, INT8),
    )

    def element(e, row, column):
        first = 0 if shares_rows else e * m
        return reduce(Op.ADD, k, lambda i: rounded[first + row, i] * w[ids[e].cast(i64) * n + column, i])

    y, machine = g.output(g.compute("y", (3, m, n), element)), find_target(target)
    (found,) = backend_for(machine).findings(groups_of(g, target)[-1], 1, {})
    assert found.instruction == instruction and found.decoder.startswith("int4_g32 packed as")

    compiled, arrays = compile_graph(g, "experts", machine), {x: normal(3 * m, k, seed=1), ids: chosen}
    arrays[y] = np.empty(y.extents, np.float32)
    compiled.program(arrays | planes_of(weight, compiled.weights[w], machine, 0))
    rows = decode(encode(arrays[x], INT8)).reshape(3, m, k)
    expected = (rows[0] if shares_rows else rows) @ weight.dequantize().reshape(experts, n, k)[chosen].swapaxes(1, 2)
    np.testing.assert_allclose(arrays[y], expected, atol=1e-4)


def layer_on(cpu):
    """The IR of a quantised product, and its result."""
    g, x, w = (
        Graph(),
        array("x", f32, 9, 320),
        nn.weight("w", (48, 320), (weight := bl.quantize(normal(48, 320), "int8_g32")).format),
    )
    y = g.output(nn.linear(g, nn.convert(g, x, INT8), w))
    compiled, arrays = compile_graph(g, "layer", cpu), {x: normal(9, 320, seed=1), y: np.empty((9, 48), np.float32)}
    compiled.program(arrays | planes_of(weight, compiled.weights[w], cpu, 0))
    (product,) = (group for group in groups_of(g, cpu) if isinstance(group, Contraction))
    return listing([product], {}, backend_for(cpu), "ir"), compiled.weights[w].packing.tile.layout, arrays[y]


def test_a_cpus_granule_and_instruction_layout_change_its_code_and_not_its_results():
    cpu = describe_target("emulate:znver5")
    code, packed, result = layer_on(cpu)

    wide_lines = replace(cpu, levels=[replace(level, granule=128) for level in cpu.levels])
    other_code, _, other_result = layer_on(wide_lines)
    assert other_code != code and np.array_equal(other_result, result)

    fma, dot, *_ = cpu.family.instructions
    slots_first = spatial(1, 4, axis=Axis.STEP).spatial(16, 1)
    transposed = replace(dot, name="transposed", weights=replace(dot.weights, layout=slots_first))
    other_code, other_packed, other_result = layer_on(
        replace(cpu, name="emulate:other", family=replace(cpu.family, instructions=(fma, transposed)))
    )
    assert other_code != code and other_packed != packed and np.array_equal(other_result, result)


def test_explain_prints_the_moves_of_each_operand():
    sizes, formats = {"i": 512, "j": 512, "k": 512}, {"A": "int8_g32", "B": "q4_k"}
    report = bl.explain("C[i,j] += A[i,k] * B[j,k]", sizes=sizes, formats=formats, target="graniterapids")
    choices = report.to_dict()["kernels"][-1]["choices"]
    assert choices["moves, w"].startswith("512x512 of q4_k, map to memory")
    assert "convert to u8" in choices["moves, w"] and choices["moves, w"].endswith("map to registers")
    assert "map to scratch" in choices["moves, x"] and choices["moves, x"] in str(report)
