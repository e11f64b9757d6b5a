"""Which operators share tiles, and the kernels that run them so."""

import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe.analysis.accelerator.hierarchy import plan
from bitlathe.analysis.fusion import Chain
from bitlathe.backends.compiled import compile_graph
from bitlathe.formats.codec import decode
from bitlathe.formats.names import activation_format
from bitlathe.frontends.expressions.graph import expression_graph
from bitlathe.frontends.expressions.statements import Statements
from bitlathe.frontends.trace import constant_arrays
from bitlathe.frontends.weight import packed_planes
from bitlathe.graph.groups import Fused
from bitlathe.quantisers.encoder import encode
from bitlathe.targets.host import find_target
from tests.support.arrays import guarded, normal
from tests.support.lowering import groups_of
from tests.support.nests import ATTENTION, MATMUL, MLP, nest_of, scratchpad


def chain_of(text, **sizes):
    program = Statements.parse(text, sizes, {})
    return Chain([*map(program.nest, program.statements)], program.results)


def groups(chain, nbytes):
    return [[*group.operators] for group in chain.partition(8 * nbytes)]


@pytest.mark.parametrize("nbytes", [1 << 10, 1 << 14, 1 << 18])
def test_one_operator_alone_moves_about_what_its_own_schedule_does(nbytes):
    alone = chain_of(MATMUL, i=512, j=512, k=512).traffic([range(1)], 8 * nbytes)
    assert alone == pytest.approx(plan(nest_of(MATMUL, 512, [32] * 3), scratchpad(nbytes)).traffic(1), rel=0.1)


def test_an_mlp_is_fused_only_where_that_leaves_room_for_reuse():
    chain = chain_of(MLP, t=4096, d=1024, f=4096, e=1024)
    assert len(groups(chain, 1 << 14)) == 2  # The activation joins one of the products.
    assert groups(chain, 1 << 25) == [[0, 1, 2]]
    inputs_and_result = 32 * 4 * 4096 * 1024
    assert chain.traffic([range(3)], 1 << 40) == inputs_and_result


def test_fused_attention_never_stores_its_scores():
    chain = chain_of(ATTENTION, i=4096, j=4096, d=64, e=64)
    (group,) = chain.partition(8 << 22)
    assert group.traffic < 32 * 4096 * 4096 < chain.traffic([range(at, at + 1) for at in range(6)], 8 << 22) / 4


def test_a_loop_that_an_inner_array_is_summed_over_is_not_tiled():
    chain = chain_of("M[i] += X[i,j]; Y[i,j] = X[i,j] - M[i]", i=64, j=1024)
    assert chain.fused(range(2), 32 * 1000) is None
    assert chain.fused(range(2), 32 * 1100).tile == {(0, 0): 1}


def test_more_memory_never_costs_traffic():
    chain = chain_of(MLP, t=300, d=96, f=384, e=96)
    moved = [sum(group.traffic for group in chain.partition(1 << power)) for power in range(9, 25)]
    assert moved == sorted(moved, reverse=True) and moved[0] > 10 * moved[-1]


def run(text, sizes, inputs, target):
    """The kinds of the kernels, and the last statement's array."""
    formats = {name: x.format for name, x in inputs.items() if not isinstance(x, np.ndarray)}
    program, cpu = Statements.parse(text, sizes, formats), find_target(target)
    graph, buffers = expression_graph(program)
    compiled, output = compile_graph(graph, "chain", cpu), buffers[program.results[-1]]
    arrays = {output: guarded(np.full(output.extents, np.nan, np.float32))}
    for name, value in inputs.items():
        if decoder := compiled.weights.get(buffers[name]):
            arrays.update(zip(decoder.planes, packed_planes(value, decoder.packing), strict=True))
        else:
            arrays[buffers[name]] = guarded(value)
    compiled.program(arrays, 2)
    return [type(group) for group in groups_of(graph, cpu)], arrays[output]


@pytest.mark.parametrize("format", [None, "int4_g32"])
def test_a_fused_mlp_matches_torch(format, target):
    x, up, down = normal(1021, 40), normal(200, 40, seed=1), normal(24, 200, seed=2)
    weights = {name: bl.quantize(w, format) if format else w for name, w in (("U", up), ("V", down))}
    kinds, y = run(MLP, {"t": 1021, "d": 40, "f": 200, "e": 24}, {"X": x, **weights}, target)
    up, down = (w.dequantize() if format else w for w in weights.values())
    assert kinds == [Fused]
    expected = torch.nn.functional.gelu(torch.tensor(x @ up.T), approximate="tanh").numpy() @ down.T
    np.testing.assert_allclose(y, expected, atol=2e-3)


def test_fused_attention_matches_torch(target):
    q, k, v = (normal(length, 24, seed=seed) for seed, length in enumerate((509, 301, 301)))
    kinds, y = run(ATTENTION, {"i": 509, "j": 301, "d": 24, "e": 24}, {"Q": q, "K": k, "V": v}, target)
    assert kinds == [Fused]
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, (q, k, v)), scale=1)
    np.testing.assert_allclose(y, expected, atol=1e-4)


def test_a_product_of_three_is_repeated_along_a_loop_that_none_of_them_has():
    a, b, c = (normal(9, seed=seed) for seed in range(3))
    _, y = run("Y[i,j] += A[i] * B[k] * C[k]", dict.fromkeys("ijk", 9), {"A": a, "B": b, "C": c}, None)
    np.testing.assert_allclose(y, np.outer(a * (b @ c), np.ones(9)), atol=1e-5)


def test_a_product_may_take_only_the_first_columns_of_a_weight():
    a, e, w = normal(5, 32), normal(5, 64, seed=1), bl.quantize(normal(16, 64, seed=2), "int8")
    text = "C[i,j] += A[i,k] * W[j,k]; D[i,j] += E[i,l] * W[j,l]; Y[i,j] = C[i,j] + D[i,j]"
    _, y = run(text, {"i": 5, "j": 16, "k": 32, "l": 64}, {"A": a, "E": e, "W": w}, None)
    np.testing.assert_allclose(y, a @ w.dequantize()[:, :32].T + e @ w.dequantize().T, atol=1e-4)


def test_a_chain_that_mixes_rows_is_not_run_in_blocks_of_them(target):
    a, b, c = (normal(200, 200, seed=seed) for seed in range(3))
    text, sizes = "H[i,j] += A[i,k] * B[k,j]; Y[i,j] += C[i,k] * H[k,j]", dict.fromkeys("ijk", 200)
    kinds, y = run(text, sizes, {"A": a, "B": b, "C": c}, target)
    assert Fused not in kinds
    np.testing.assert_allclose(y, c @ (a @ b), atol=2e-3)


@pytest.mark.parametrize("format", ["int8_g32", "mxfp8", "fp8_e4m3"])
def test_every_statement_rounds_activations_alike(format):
    text = "C[i,j] += A[i,k] * B[j,k]; D[i,j] += A[i,k] * B[j,k]; E[i,k] = 2 * A[i,k]; F[i,j] += A[i,l+8] * G[j,l]"
    formats = {"A": format, "B": "int4_g32", "G": "int4_g32"}
    graph, buffers = expression_graph(Statements.parse(text, {"i": 3, "j": 8, "k": 72, "l": 64}, formats))
    a, compiled = normal(3, 72) ** 5, compile_graph(graph, "readers", find_target(None))
    weights = {buffers[name]: bl.quantize(normal(*buffers[name].extents), "int4_g32") for name in "BG"}
    results = {buffers[name]: np.empty(buffers[name].extents, np.float32) for name in "CDEF"}
    compiled.program({buffers["A"]: a, **results, **constant_arrays(weights, compiled.weights)}, 2)
    rounded, (b, g) = decode(encode(a, activation_format(format))), (w.dequantize() for w in weights.values())
    for actual, expected in zip(
        results.values(), [rounded @ b.T] * 2 + [2 * rounded, rounded[:, 8:] @ g.T], strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)
