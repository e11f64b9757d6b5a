"""Compiled decoders of digits, tables, codebooks, trellises and functions, and rotated weights, on every target."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import bitlathe as bl
import bitlathe.torch
from bitlathe import lang
from bitlathe.decode.packing import unpack
from bitlathe.formats.codec import decode
from bitlathe.formats.format import F32
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.formats.rotation import rotated
from bitlathe.frontends.weight import packed_bytes, weight_over
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.types import i64
from bitlathe.targets.host import describe_target, find_target, host
from tests.support.arrays import normal
from tests.support.cpus import TARGETS
from tests.support.gpus import GPU_TARGETS
from tests.support.lowering import packing_of
from tests.support.packed_products import check_product, compiled, multiplier, packed
from tests.support.sampling import for_all, sweep_over
from tests.support.strategies import CODED, coded_formats, random_codes

OTHER_CPUS = ["emulate:znver5", "emulate:sapphirerapids", "emulate:neoverse-v2", TARGETS[0]]


def random_matrix(name, shape, **changes):
    return random_codes(weight_format(bl.Format(CODED[name], **changes)), shape, np.random.default_rng(0))


def as_weight(encoded):
    packing = packing_of(encoded.shape, encoded.format, host())
    return weight_over(packed_bytes(packing, encoded.rows), packing)


def assert_near(ours, expected, share):
    assert np.abs(np.asarray(ours) - expected).max() <= share * np.abs(expected).max()


@for_all(coded_formats(), st.sampled_from([*OTHER_CPUS, None, "sm_89"]), st.integers(0, 70), st.integers(0, 600))
def test_packing_loses_nothing(format, target, rows, columns):
    encoded = random_codes(format, (rows, columns), np.random.default_rng(0))
    packing = packing_of((rows, columns), format, describe_target(target))
    np.testing.assert_array_equal(decode(unpack(packed(encoded, packing), packing)), decode(encoded))


@pytest.mark.parametrize(("columns", "most"), [(4096, 1.63), (576, 1.7), (960, 1.7)])
def test_trits_take_little_more_than_their_share_of_a_byte(columns, most):
    planes = packing_of((256, columns), weight_format("trits"), host()).planes
    assert 8 * sum(math.prod(plane.shape) * plane.dtype.nbytes for plane in planes) <= most * 256 * columns


def check_exact_values(encoded, target):
    rows, columns = encoded.shape
    np.testing.assert_array_equal(
        multiplier(encoded, F32, target, columns)(np.eye(columns, dtype="f4")).T, decode(encoded)
    )
    g, w, taken_rows = Graph(), nn.weight("w", encoded.shape, encoded.format), array("rows", i64, rows)
    taken, result = g.output(nn.take_rows(g, w, taken_rows)), np.empty(encoded.shape, np.float32)
    compiled(g, {w: encoded}, target)({taken_rows: np.arange(rows)[::-1].copy(), taken: result}, 1)
    np.testing.assert_array_equal(result[::-1], decode(encoded))


@sweep_over("name", [*CODED])
def test_each_gives_its_exact_values_and_meets_integers(name):
    check_exact_values(encoded := random_matrix(name, (9, 101), group=32), host())
    check_product(encoded, activation_format("int8_g32"), host())


@pytest.mark.parametrize("name", ["trits", "two tables", "trellis of 3", "mirrored trellis", "even eights"])
def test_the_usual_kinds_meet_integers(name):
    check_product(random_matrix(name, (9, 320), group=64), activation_format("int8_g32"), host(), rows=(1, 9))


@pytest.mark.sweep
@for_all(coded_formats(), st.sampled_from(OTHER_CPUS), st.sampled_from([7, 96, 300]), examples=14)
def test_any_of_them_meets_integers_on_other_cpus(format, target, columns):
    encoded = random_codes(replace(format, rotation=None), (19, columns), np.random.default_rng(0))
    check_product(encoded, activation_format("int8_g32"), find_target(target), rows=(1, 18))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mirrored trellis", {"rotation": 128}),
        *(
            pytest.param(name, {"group": 32}, marks=pytest.mark.sweep)
            for name in ("trits", "two tables", "computed trellis", "function of 4", "real fours", "even eights")
        ),
    ],
)
def test_a_gpu_multiplies_them(name, changes):
    encoded, x = random_matrix(name, (40, 320), **changes), normal(3, 320)
    target = GPU_TARGETS[len(name) % len(GPU_TARGETS)]
    for activations, share in (("f32", 1e-5), ("bf16", 1e-2)):
        ours = bl.linear(x, as_weight(encoded), activations=activations, target=target)
        assert_near(ours, x.astype(float) @ decode(encoded).T, share)


@pytest.mark.parametrize(("columns", "block"), [(576, 64), (256, 128), (100, 4), (33, 1)])
def test_activations_are_rotated_and_then_rounded(columns, block):
    weight, x = bl.quantize(normal(20, columns), "int5_h128"), normal(5, columns, seed=1)
    x[:, 3] *= 100
    exact = weight.dequantize().astype(float)
    assert_near(bl.linear(x, weight), x @ exact.T, 1e-5)
    groups = np.pad(rotated(x, block), ((0, 0), (0, -columns % 32))).reshape(5, -1, 32)
    steps = np.abs(groups).max(axis=2, keepdims=True) / 63
    seen = rotated((np.rint(groups / steps) * steps).reshape(5, -1)[:, :columns], block, inverse=True)
    assert_near(bl.linear(x, weight, activations="int7_g32"), seen @ exact.T, 1e-5)


def test_a_product_rotates_its_results_for_the_next():
    up, down, x = bl.quantize(normal(384, 64), "int4_h64"), bl.quantize(normal(24, 384), "int4_h128"), normal(37, 64)

    @lang.function
    def both(x):
        return bl.linear(np.maximum(bl.linear(x, up), 0), down, activations="int8_g32")

    hidden = np.maximum(bl.linear(x, up), 0)
    np.testing.assert_array_equal(both(x), bl.linear(hidden, down, activations="int8_g32"))
    assert "epilogue" in (text := str(bl.explain(both, example_inputs=[x]))) and "rotates blocks of 128" in text


def test_any_other_reader_gets_a_rotated_weights_true_values():
    weight, x = bl.quantize(normal(24, 96), "int4_g32_h32"), normal(5, 24)
    assert_near(bl.einsum("mn,nk->mk", x, weight), x @ weight.dequantize(), 1e-5)
    assert_near(bl.einsum("nk->k", weight), weight.dequantize().sum(axis=0), 1e-5)

    @lang.kernel
    def copy(w, y):
        for row in lang.parallel(24):
            y[row, :] = w[row, :]

    copy(weight, result := np.empty((24, 96), np.float32))
    assert_near(result, weight.dequantize(), 1e-6)


@torch.no_grad()
def test_pytorchs_layers_take_them_and_their_state_dicts_load():
    def model():
        return bitlathe.torch.quantize(torch.nn.Sequential(torch.nn.Linear(64, 24)), "trellis3w4_h64")

    first, second, x = model(), model(), torch.randn(3, 64)
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(x), second(x))
    assert_near(first(x), (x @ first[0].weight.clone().T + first[0].bias).numpy(), 1e-5)
    convolution = bitlathe.torch.quantize(torch.nn.Sequential(torch.nn.Conv1d(32, 8, 3)), "int4_h32")
    x = torch.randn(1, 32, 9)
    assert_near(convolution(x), torch.conv1d(x, convolution[0].weight.clone(), convolution[0].bias).numpy(), 1e-5)


def by_pytorch(x, name):
    """Rounded by PyTorch's own fake quantisation, with a scale for each row unless the name says otherwise."""
    x, bits = torch.from_numpy(x), int(name.split("_")[0][-1])
    rows = x.reshape({"tensor": (1, -1), "g32": (-1, 32)}.get(name.partition("_")[2], x.shape))
    top, bottom, highest = rows.amax(1).clamp(min=0), rows.amin(1).clamp(max=0), (1 << bits - (name[0] == "i")) - 1
    scale = (torch.maximum(top, -bottom) if name[0] == "i" else top - bottom) / highest
    zero = (-bottom / scale).round().int() * (name[0] == "u")
    lowest = -highest if name[0] == "i" else 0
    return torch.fake_quantize_per_channel_affine(rows, scale, zero, 0, lowest, highest).reshape(x.shape).numpy()


@pytest.mark.parametrize("name", ["int4_g32", "int4", "uint8", "uint4_g32", "int8_tensor", "uint8_tensor"])
@pytest.mark.parametrize("target", [None, pytest.param(GPU_TARGETS[0], marks=pytest.mark.sweep)])
def test_narrow_asymmetric_and_per_tensor_activations(name, target):
    weight, x = bl.quantize(normal(20, 96), "int4_g32"), normal(7, 96, seed=1) + 1
    assert_near(
        bl.linear(x, weight, activations=name, target=target), by_pytorch(x, name) @ weight.dequantize().T, 1e-5
    )
    x[2, 5] = np.nan
    assert np.isnan(bl.linear(x, weight, activations=name, target=target)[2]).all()
