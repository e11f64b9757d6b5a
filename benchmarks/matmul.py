"""One matrix product, beside ONNX Runtime, OpenBLAS and PyTorch. Every result is checked before it is timed."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from statistics import geometric_mean
from typing import Any, Final, TypeAlias

import numpy as np
from method import OURS, Results, in_turn, rate_of

import bitlathe as bl
from bitlathe.formats.codec import Array
from bitlathe.formats.names import weight_format
from bitlathe.quantisers.encoder import encode

Shape: TypeAlias = tuple[int, int, int]  # M, N and K.

# Those with one row have far more weights than any last-level cache holds.
INT4_SHAPES: Final = ((1, 28672, 8192), (16, 14336, 4096), (512, 4096, 4096))
F32_SHAPES: Final = (
    *((1, 28672, 8192), (4, 4096, 4096), (16, 14336, 4096), (4096, 16, 4096), (2048, 2048, 32)),  # Thin.
    *((97, 1531, 389), (1021, 1021, 1021), (3001, 67, 515)),  # Odd.
    *((256, 256, 256), (128, 3072, 768), (512, 4096, 4096), (2048, 2048, 2048)),
)
BF16_SHAPES: Final = (
    *((1, 4096, 4096), (16, 4096, 1024), (1024, 16, 1024), (97, 1531, 389)),
    *((64, 64, 64), (256, 256, 256), (128, 3072, 768), (1024, 1024, 1024)),
)
_GROUP: Final = 32
_INT4, _INT8 = f"int4_g{_GROUP}", f"int8_g{_GROUP}"


def compare_int4(target: str | None, threads: int, rounds: int) -> Results:
    """Both sides round the activations inside the timed call."""
    results = {}
    for shape in INT4_SHAPES:
        x, w = _operands(shape)
        narrow = bl.quantize(w, _INT4)
        sides: dict[str, Callable[[], Any]] = {
            OURS: partial(bl.linear, x, narrow, activations=_INT8, target=target),
            "ONNX Runtime": matmul_n_bits(x, w, threads),
        }
        results[f"int4 {_label(shape)}"] = _rates(sides, x @ narrow.dequantize().T, 1e-2, shape, rounds)
    return results


def compare_f32(target: str | None, threads: int, rounds: int) -> Results:
    """`einsum` packs nothing beforehand, like OpenBLAS, which is timed on both orders of the weight."""
    from threadpoolctl import threadpool_limits

    einsum, linear = {}, {}
    for shape in F32_SHAPES:
        x, w = _operands(shape)
        by_columns = np.ascontiguousarray(w.T)
        sides: dict[str, Callable[[], Any]] = {
            "einsum": partial(bl.einsum, "ik,kj", x, by_columns, target=target),
            "linear": partial(bl.linear, x, bl.quantize(w, "f32"), target=target),
            "OpenBLAS": partial(np.matmul, x, by_columns),
            "OpenBLAS, transposed": partial(np.matmul, x, w.T),
        }
        with threadpool_limits(threads):
            rates = _rates(sides, x.astype(float) @ w.T, 1e-5, shape, rounds)
        best = max(rates["OpenBLAS"], rates["OpenBLAS, transposed"])
        einsum[f"f32 einsum {_label(shape)}"] = {OURS: rates["einsum"], "OpenBLAS": rates["OpenBLAS"]}
        linear[f"f32 linear {_label(shape)}"] = {OURS: rates["linear"], "OpenBLAS": best}
    return (
        einsum | {"f32 einsum, geometric mean": _mean(einsum)} | linear | {"f32 linear, geometric mean": _mean(linear)}
    )


def compare_bf16(target: str | None, threads: int, rounds: int) -> Results:
    """Two plain tensors, with the weight as a linear layer has it."""
    import torch

    torch.set_num_threads(threads)
    results = {}
    for shape in BF16_SHAPES:
        x, w = (torch.from_numpy(each).bfloat16() for each in _operands(shape))
        sides: dict[str, Callable[[], Any]] = {
            OURS: partial(bl.einsum, "ik,jk", x, w, target=target),
            "PyTorch": partial(torch.matmul, x, w.T),
        }
        expected = (x.float() @ w.float().T).numpy()
        results[f"bf16 {_label(shape)}"] = _rates(sides, expected, 4e-3, shape, rounds, lambda y: y.float().numpy())
    return results


def compare_calls(target: str | None, threads: int, rounds: int) -> Results:
    """Whole calls whose arithmetic is next to nothing, so that they time the overhead."""
    import torch

    (x, w), results = _operands((1, 16, 32)), {}
    narrow, options = bl.quantize(w, _INT4), {"target": target} if target else {}
    for library, (a, b) in {"NumPy": (x, w), "PyTorch": map(torch.from_numpy, (x, w))}.items():
        calls = {
            "linear": partial(bl.linear, a, narrow, **options),
            "einsum": partial(bl.einsum, "ik,jk", a, b, **options),
        }
        for name, call in calls.items():
            sides = {OURS: rate_of(call, 1e6, 0.2), library: rate_of(partial(operator.matmul, a, b.T), 1e6, 0.2)}
            results[f"{name} on {library}'s arrays, calls a millisecond"] = in_turn(sides, rounds)
    return results


def _operands(shape: Shape) -> tuple[Array, Array]:
    (m, n, k), random = shape, np.random.default_rng(0)
    return random.standard_normal((m, k), np.float32), random.standard_normal((n, k), np.float32)


def _label(shape: Shape) -> str:
    return f"{' x '.join(map(str, shape))}, GOP/s"


def _rates(
    sides: Mapping[str, Callable[[], Any]],
    expected: Array,
    tolerance: float,
    shape: Shape,
    rounds: int,
    as_array: Callable[[Any], Array] = np.asarray,
) -> dict[str, float]:
    for side, run in sides.items():
        if not np.linalg.norm(as_array(run()) - expected) < tolerance * np.linalg.norm(expected):
            raise SystemExit(f"{side} is wrong at {shape}")
    return in_turn({side: rate_of(run, 2 * math.prod(shape), 0.3) for side, run in sides.items()}, rounds)


def _mean(results: Results) -> dict[str, float]:
    return {side: geometric_mean(rates[side] for rates in results.values()) for side in (OURS, "OpenBLAS")}


def matmul_n_bits(x: Array, w: Array, threads: int) -> Callable[[], Any]:
    """The same codes and scales as ours, with int8 activations (accuracy level 4)."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    (n, k), encoded = w.shape, encode(w, weight_format(_INT4))
    assert encoded.scale is not None
    nibbles = encoded.codes
    codes = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).reshape(n, k // _GROUP, _GROUP // 2)
    attributes = {"K": k, "N": n, "bits": 4, "block_size": _GROUP, "accuracy_level": 4}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", "codes", "scales"], ["y"], domain="com.microsoft", **attributes)],
        "matmul",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (len(x), n))],
        [numpy_helper.from_array(codes, "codes"), numpy_helper.from_array(encoded.scale.codes.astype("f4"), "scales")],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]
