"""One matrix product, beside ONNX Runtime, OpenBLAS and PyTorch. Every result is checked before it is timed."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from method import in_turn, rate_of

import bitlathe as bl
from bitlathe.formats.codec import Array
from bitlathe.formats.encoder import encode
from bitlathe.formats.names import weight_format

# M, N and K. The first has far more weights than any last-level cache holds.
SHAPES = ((1, 28672, 8192), (16, 14336, 4096), (512, 4096, 4096), (1021, 1021, 1021))
_GROUP = 32
_INT4, _INT8 = f"int4_g{_GROUP}", f"int8_g{_GROUP}"


def compare_matmuls(target: str | None, threads: int, rounds: int) -> dict[str, dict[str, float]]:
    from threadpoolctl import threadpool_limits

    results = {}
    for m, n, k in SHAPES:
        random = np.random.default_rng(0)
        x, w = random.standard_normal((m, k), np.float32), random.standard_normal((n, k), np.float32)
        narrow = bl.quantize(w, _INT4)
        # Both sides round the activations inside the timed call.
        int4: dict[str, Callable[[], Any]] = {
            "Bitlathe": partial(bl.linear, x, narrow, activations=_INT8, target=target)
        }
        if k % _GROUP == 0:
            int4["ONNX Runtime"] = _matmul_n_bits(x, w, threads)
        f32: dict[str, Callable[[], Any]] = {
            "Bitlathe": partial(bl.linear, x, bl.quantize(w, "f32"), target=target),
            "OpenBLAS": partial(np.matmul, x, w.T),
        }
        if importlib.util.find_spec("torch"):
            f32["PyTorch"] = _torch_linear(x, w, threads)
        # Nothing is packed beforehand, on either side.
        einsum: dict[str, Callable[[], Any]] = {
            "Bitlathe": partial(bl.einsum, "ik,kj", x, by_columns := np.ascontiguousarray(w.T), target=target),
            "OpenBLAS": partial(np.matmul, x, by_columns),
        }
        cases = [("f32 linear", f32, w, 1e-5), ("f32 einsum", einsum, w, 1e-5)]
        cases += [("int4 linear", int4, narrow.dequantize(), 1e-2)] if len(int4) > 1 else []
        with threadpool_limits(threads):
            for name, sides, exact, tolerance in cases:
                expected = x @ exact.T
                for side, run in sides.items():
                    if not np.linalg.norm(np.asarray(run()) - expected) < tolerance * np.linalg.norm(expected):
                        raise SystemExit(f"{side} is wrong for {name} at {m} x {n} x {k}")
                rates = {side: rate_of(run, 2 * m * n * k) for side, run in sides.items()}
                results[f"{name} {m} x {n} x {k}, GOP/s"] = in_turn(rates, rounds)
    return results


def _torch_linear(x: Array, w: Array, threads: int) -> Callable[[], Any]:
    import torch

    torch.set_num_threads(threads)
    return partial(torch.nn.functional.linear, torch.from_numpy(x), torch.from_numpy(w))


def _matmul_n_bits(x: Array, w: Array, threads: int) -> Callable[[], Any]:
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
