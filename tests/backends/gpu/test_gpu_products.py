"""The contraction templates on each GPU, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.gpu.activations import derive_warp_layout
from bitlathe.backends.gpu.gemm.cost import Problem, WorkPartition, partitions, solve, tilings
from bitlathe.formats.codec import Encoded, decode
from bitlathe.formats.elements import code_values
from bitlathe.formats.format import F32, TF32
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f32
from bitlathe.quantisers.encoder import encode
from bitlathe.quantisers.packer import pack
from bitlathe.targets.host import find_target
from bitlathe.targets.nvidia import GPUS
from tests.support.arrays import normal
from tests.support.gpus import EVERY_GPU, GPU_TARGETS, NEWEST, linear_launches, scheduled
from tests.support.lowering import packing_of
from tests.support.sampling import for_all, sweep_over
from tests.support.strategies import OWN_3_BITS, formats, random_codes

# Of each product: what rounding a weight to the instruction's type may cost, or an f32 sum.
ROUNDING = {"f32.f16.f16": 2**-11, "f32.bf16.bf16": 2**-8, "f32.tf32.tf32": 2**-10}
ROUNDING |= dict.fromkeys(["f32.e4m3.e4m3", "f32.e5m2.e5m2"], 2**-11)  # Hopper's sums of these are short.


def multiplier(encoded, activations, gpu):
    """With a bias and a residual, so that the epilogue reads by column and by element."""
    g, (n, k), rows = Graph(), encoded.shape, Size("rows")
    x = array("x", f32, rows, k)
    w = nn.weight("w", (n, k), encoded.format)
    bias = array("b", f32, n)
    residual = array("r", f32, rows, n)
    y = g.output(nn.add(g, nn.linear(g, nn.convert(g, x, activations), w, bias), residual))
    compiled = compile_graph(g, "test", gpu)
    decoder = compiled.weights[w]
    planes = tuple(np.zeros(plane.extents, plane.dtype.numpy) for plane in decoder.planes)
    pack(planes, encoded, decoder.packing)
    compiled.program.bind(dict(zip(decoder.planes, planes, strict=True)))

    def multiply(values, offsets=0.0):
        result = np.full((len(values), n), np.nan, np.float32)
        added = {bias: offsets * normal(n, seed=2), residual: offsets * normal(len(values), n, seed=3)}
        compiled.program({x: values, y: result} | added)
        return result.astype(float) - added[bias] - added[residual]

    return multiply


def check(encoded, activations, target, rows, offsets=1.0):
    gpu, format = find_target(target), activation_format(activations)
    multiply, exact = multiplier(encoded, format, gpu), decode(encoded).astype(float)
    packing = packing_of(encoded.shape, encoded.format, gpu)
    instruction = derive_warp_layout(packing, format, gpu).instruction
    errors = (3e-6 + ROUNDING.get(instruction.types, 0)) * np.abs(exact) + 2**-25 * (instruction.types == "f32.f16.f16")
    if encoded.scale:
        extreme = np.abs(np.nan_to_num(code_values(encoded.format.element), posinf=0, neginf=0)).argmax()
        plain = bl.Format(encoded.format.element, encoded.format.group, encoded.format.scale)
        peaks = np.abs(decode(Encoded(plain, np.full_like(encoded.codes, extreme), scale=encoded.scale)))
        errors += 6e-6 * peaks * bool(encoded.zero or encoded.minimum)
        errors += peaks / 254 * (instruction.is_integer and not packing.recipe.grid.exact)
    for m in rows:
        x = normal(m, encoded.shape[1], seed=m)
        rounded = decode(encode(x, F32 if format == TF32 else format, "nearest")).astype(float)
        assert (np.abs(multiply(x, offsets) - rounded @ exact.T) <= np.abs(rounded) @ errors.T + 2e-6 * offsets).all()
    return instruction.name


def weights(format, n=83, k=300):
    return encode(normal(n, k), weight_format(format))


@sweep_over("format", ["f16", "int4_g128", "nf4", "mxfp4", "fp8_e4m3", OWN_3_BITS], ids=lambda f: str(f)[:9])
@pytest.mark.parametrize("target", GPU_TARGETS)
def test_every_template_matches_numpy_at_ragged_sizes(target, format):
    assert check(weights(format), "f32", target, rows=[1]) == "fma"
    assert check(weights(format), "f16", target, rows=[21]) == "mma.f32.f16.f16"


@sweep_over(
    ("format", "activations", "instruction"),
    [
        ("f32", "f32", "fma"),
        ("f32", "bf16", "fma"),  # Rounding these weights was not asked for.
        ("int4_g24", "int8_g32", "fma"),  # A scale changes within the instruction's depth.
        ("bf16", "bf16", "bf16"),
        ("q4_k", "bf16", "bf16"),
        ("uint3_g64", "f16", "f16"),
        ("f32", "tf32", "tf32"),
        ("int8", "int8", "s8"),
        ("q4_k", "int8_g32", "s8"),
        ("mxfp4", "mxfp4", "s8"),
        ("fp8_e4m3_g128x128", "fp8_e4m3_g128", "e4m3"),
        ("mxfp8_e5m2", "mxfp8_e5m2", "e5m2"),
    ],
)
@pytest.mark.parametrize("target", GPU_TARGETS[-2:])
def test_each_input_type_takes_its_instruction(target, format, activations, instruction):
    lacks_fp8 = instruction.startswith("e") and target.endswith("sm_80")
    assert check(weights(format, n=140), activations, target, rows=[7]).endswith("fma" if lacks_fp8 else instruction)


@sweep_over(
    ("format", "activations", "on_blackwell", "elsewhere"),
    [
        ("nvfp4", "nvfp4", "ue4m3", "bf16"),
        ("mxfp4", "mxfp4", "e2m1.f32.ue8m0", "s8"),
        ("mxfp8", "mxfp8", "e4m3.f32.ue8m0", "e4m3"),
        ("mxfp8_e5m2", "mxfp8_e5m2", "e5m2.f32.ue8m0", "e5m2"),
        ("q4_k", "nvfp4", "bf16", "bf16"),
        ("f32", "nvfp4", "fma", "fma"),
    ],
)
@pytest.mark.parametrize("target", [name for name in EVERY_GPU if name.endswith(("sm_90a", "sm_120a"))])
def test_block_scaled_formats_take_the_instruction_that_applies_their_scales(
    target, format, activations, on_blackwell, elsewhere
):
    """With every code: NVFP4's scales are then negative too, which the instruction's own cannot be."""
    encoded = random_codes(weight_format(format), (140, 600), np.random.default_rng(0))
    instruction = check(encoded, activations, target, rows=[21], offsets=0)
    assert instruction.endswith(on_blackwell if target.endswith("sm_120a") else elsewhere)


@sweep_over(
    ("format", "activations", "m"),
    [
        ("q4_k", "bf16", 9),
        ("int4_g32", "f32", 2),
        ("nvfp4", "f16", 33),
        ("uint4_g64", "int8_g32", 5),
        ("fp8_e4m3", "fp8_e4m3", 3),
    ],
)
@pytest.mark.sweep
@pytest.mark.parametrize("target", [name for name in EVERY_GPU if name not in GPU_TARGETS])
def test_the_other_generations_match_numpy_too(target, format, activations, m):
    check(weights(format), activations, target, rows=[m])


@pytest.mark.parametrize(
    ("format", "n", "activations"),
    [("q4_0", 1, "f32"), ("int4_g32x32", 70, "f16"), ("nvfp4", 8, "f16"), ("q8_0", 1, "int8")],
)
@pytest.mark.parametrize("target", GPU_TARGETS[-2:])
def test_one_scale_may_serve_a_whole_strip(target, format, n, activations):
    check(weights(format, n, 128), activations, target, rows=[2])


@sweep_over(("format", "activations", "scale"), [("bf16", "f16", 1e9), ("bf16", "f16", 1e-9), ("f16", "bf16", 1)])
@pytest.mark.parametrize("target", GPU_TARGETS[-2:])
def test_f16_meets_bf16_on_tensor_cores_and_neither_is_rounded_to_the_other(target, format, activations, scale):
    encoded, x = encode(scale * normal(40, 64), weight_format(format)), normal(3, 64, seed=1) / scale**0.25
    rounded, gpu = decode(encode(x, activation_format(activations))).astype(float), find_target(target)
    expected = rounded @ decode(encoded).T
    product = multiplier(encoded, activation_format(activations), gpu)(x)
    np.testing.assert_allclose(product, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert linear_launches(3, 40, 64, format, activations, gpu)[-1].instruction.endswith("tf32")


@pytest.mark.parametrize("x", ["f16", "bf16"])
@sweep_over("w", ["f16", "bf16", "q4_k"])
def test_no_product_of_16_bit_floats_is_left_to_the_multiply_add(x, w):
    report = bl.explain(
        "Y[m,n] += X[m,k] * W[n,k]", sizes=dict.fromkeys("mnk", 256), formats={"X": x, "W": w}, target="sm_80"
    )
    assert report.to_dict()["kernels"][-1]["instruction"].startswith("mma")


def test_huge_weights_meet_tiny_activations():
    w, x = bl.quantize(normal(33, 128) * 1e35, "mxint8"), normal(2, 128, seed=1) * 1e-35
    expected = bl.linear(x, w, activations="int8")
    np.testing.assert_allclose(bl.linear(x, w, activations="int8", target=NEWEST), expected, atol=1e-4)


@for_all(
    formats(),
    st.sampled_from(["f32", "bf16", "tf32", "int8", "int8_g32", "mxfp8"]),
    st.sampled_from(GPU_TARGETS),
    st.tuples(st.integers(1, 70), st.sampled_from([7, 64, 100, 531])),
    st.sampled_from([1, 2, 11]),
    examples=16,
)
def test_any_format_multiplies_as_the_reference_decodes(format, activations, target, shape, m):
    check(random_codes(format, shape, np.random.default_rng(0)), activations, target, [m], offsets=0)


HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
ONE_OF_EACH_DECODER = [
    ("mxfp8_e5m2", "f16"),
    ("uint4_g32", "bf16"),
    ("q4_k", "f16"),
    ("nvfp4", "bf16"),
    ("q4_1", "f16"),
]


@for_all(
    formats(),
    st.sampled_from([*HALVES]),
    st.sampled_from(GPU_TARGETS),
    examples=16,
    including=[(weight_format(format), half, NEWEST) for format, half in ONE_OF_EACH_DECODER],
)
def test_on_tensor_cores_a_weight_is_as_near_as_its_nearest_16_bit_float(format, half, target):
    encoded = encode(normal(40, 64) / 1000 + np.abs(normal(40, 1)) / 1000, format, "nearest")
    product = multiplier(encoded, activation_format(half), find_target(target))(np.eye(64, dtype=np.float32)).T
    exact = decode(encoded)
    assert (np.abs(product - exact) <= np.abs(exact.astype(HALVES[half]) - exact) + 1e-6 * np.abs(exact)).all()


@for_all(
    st.sampled_from(EVERY_GPU),
    st.sampled_from(
        [("int4_g128", "f16"), ("f16", "f16"), ("int3_g32", "f32"), ("uint4_g64", "int8_g64"), ("nvfp4", "nvfp4")]
    ),
    st.sampled_from([3, 20, 150]),
    st.randoms(),
    examples=14,
)
def test_any_tiling_and_any_share_of_the_steps_is_right(target, pair, m, random):
    def choose(problem, gpu):
        tiling = random.choice([each for each in tilings(problem, gpu) if 8 * each.rows > problem.rows])
        whole = next(partitions(problem, tiling, gpu))
        return tiling, WorkPartition(
            whole.tiles, whole.steps, random.randint(1 + whole.tiles // 4, 2 * whole.steps + 1)
        )

    with scheduled(choose):
        check(weights(pair[0], n=300, k=700), pair[1], target, [min(m, 20) if pair[1] == "f32" else m])


@pytest.mark.sweep
@pytest.mark.parametrize("target", GPU_TARGETS[-2:])
def test_the_largest_tile_runs_through_its_ring_and_leaves_its_tickets_at_zero(target):
    def choose(problem, gpu):
        tiling = max(tilings(problem, gpu), key=lambda each: (each.rows, each.warps, each.stages))
        return tiling, WorkPartition(next(partitions(problem, tiling, gpu)).tiles, problem.columns // tiling.depth, 11)

    with scheduled(choose):
        encoded, x = weights("int4_g128", 260, 1000), normal(130, 1000, seed=1).astype(np.float16).astype(np.float32)
        multiply = multiplier(encoded, activation_format("f16"), find_target(target))
        first = multiply(x)
        np.testing.assert_allclose(first, x @ decode(encoded).astype(np.float16).T.astype(float), atol=1e-3)
        np.testing.assert_array_equal(multiply(x), first)


def test_the_solver_splits_the_sum_only_where_tiles_are_too_few():
    def kind(m, n, k):
        found = []
        with scheduled(lambda *given: found.append(solve(*given)) or found[-1]):
            linear_launches(m, n, k, "int4_g128", "f16", GPUS["sm_90a"])
        return found[0][1].kind

    assert [kind(4096, 14336, 8192), kind(16, 14336, 57344), kind(16, 1024, 4096)] == [
        "data-parallel",
        "stream-K",
        "split-K",
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_linear_takes_host_tensors_with_a_bias_and_any_strides(dtype):
    layer, x = torch.nn.Linear(40, 19), torch.from_numpy(normal(2, 3, 80)).to(dtype)[..., ::2]
    w = bl.quantize(layer.weight, "int8")
    expected = torch.nn.functional.linear(x.float(), w.dequantize(), layer.bias).to(dtype)
    torch.testing.assert_close(bl.linear(x, w, layer.bias, target=NEWEST), expected)


@pytest.mark.parametrize("shape", [(0, 5, 7), (3, 0, 7), (3, 5, 0)])
def test_empty_products(shape):
    m, n, k = shape
    result = bl.linear(normal(m, k), bl.quantize(normal(n, k), "int4_g32"), np.ones(n), target=NEWEST)
    np.testing.assert_array_equal(result, np.ones((m, n)))


@pytest.mark.parametrize(
    ("format", "activations", "target"),
    [
        *(("int4_g32", activations, NEWEST) for activations in ("f32", "f16", "int8_g32")),
        *((name, name, EVERY_GPU[-1]) for name in ("nvfp4", "mxfp4")),
    ],
)
def test_a_bad_row_spoils_only_itself(format, activations, target):
    x, w = normal(4, 100), bl.quantize(normal(40, 100), format)
    x[1, 5], x[2, 99] = np.nan, np.inf
    assert np.isfinite(bl.linear(x, w, activations=activations, target=target)).sum(axis=1).tolist() == [40, 0, 0, 40]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16], ids=lambda dtype: dtype.__name__)
@pytest.mark.parametrize(
    ("subscripts", "shapes"), [("bij,bjk->bik", [(3, 19, 70), (3, 70, 45)]), ("ki,k->i", [(100, 37), (100,)])], ids=str
)
def test_einsum_multiplies_arrays_in_place(subscripts, shapes, dtype):
    a, b = (normal(*shape, seed=len(shape)).astype(dtype)[::-1] for shape in shapes)
    result = bl.einsum(subscripts, a, b, target=NEWEST)
    expected = np.einsum(subscripts, a.astype(float), b.astype(float))
    assert result.dtype == dtype
    np.testing.assert_allclose(result.astype(float), expected, rtol=float(ml_dtypes.finfo(dtype).eps), atol=2e-5)


@pytest.mark.parametrize(("target", "dtype"), [(GPU_TARGETS[0], np.float32), (NEWEST, np.float16)])
def test_a_convolution_is_an_implicit_product(target, dtype):
    image, filters = normal(2, 5, 15, 13).astype(dtype), normal(20, 5, 3, 3, seed=1).astype(dtype)
    expected = torch.nn.functional.conv2d(*(torch.from_numpy(x).double() for x in (image, filters)), stride=2)
    result = bl.einsum("bc(2x+r)(2y+s),kcrs->bkxy", image, filters, target=target)
    np.testing.assert_allclose(result, expected, rtol=np.finfo(dtype).eps, atol=1e-5)


def test_einsum_reads_a_packed_weight_either_way():
    w, x = bl.quantize(normal(37, 70), "q4_k"), normal(5, 70)
    y = bl.einsum("mk,nk->mn", x, w, target=NEWEST)
    np.testing.assert_allclose(y, x @ w.dequantize().T, atol=1e-4)
    np.testing.assert_allclose(bl.einsum("mn,nk->mk", y, w, target=NEWEST), y @ w.dequantize(), atol=1e-3)


@pytest.mark.parametrize("rows", [1, 4096])
def test_no_block_sums_so_many_columns_that_it_would_drift(rows):
    gpu = find_target(NEWEST)
    tiling, partition = solve(Problem(1, rows, 512, 32, 1 << 22, gpu.fma, 32, 32, 4, 0, False, False), gpu)
    assert partition.share * tiling.depth <= 1 << 15


@pytest.mark.parametrize(("scale", "inputs"), [(1e6, 1e-4), (1e-9, 1e4)])
def test_a_weight_beyond_the_range_of_f16_is_not_rounded_to_it(scale, inputs):
    x, w = (inputs * normal(9, 128)).astype(np.float16), bl.quantize(scale * normal(32, 128, seed=1), "mxfp8")
    expected = x.astype(float) @ w.dequantize().T
    np.testing.assert_allclose(bl.linear(x, w, target=NEWEST), expected, atol=2e-3 * np.abs(expected).max())
