"""`linear`: a graph of one contraction, compiled once for each shape of weight."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from bitlathe.api.arrays import NATIVE_TYPES, as_numpy, like
from bitlathe.api.weight import Weight, packed_planes
from bitlathe.decode.decoder import Decoder
from bitlathe.dsl.builder import array
from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.formats.codec import Array
from bitlathe.formats.format import Format
from bitlathe.formats.names import activation_format
from bitlathe.graph import ops
from bitlathe.graph.compile import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer, Size, lift
from bitlathe.ir.types import DType, f32
from bitlathe.runtime.pool import thread_count
from bitlathe.runtime.program import Program
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import find_target


def linear(
    x: Any, weight: Weight, bias: Any = None, *, activations: str | Format = "f32", target: str | None = None
) -> Any:
    """`x @ weight.dequantize().T + bias`, for `x` of shape [..., inputs].

    Sums are taken in f32. The result is f16 or bf16 if `x` is, and otherwise f32. With `activations="int8_g32"`, `x` is
    first rounded to that format, which lets integer weights use integer instructions.
    """
    if not isinstance(weight, Weight):
        raise BitlatheError(f"the weight is of type {type(weight).__name__}. Pass it through bitlathe.quantize first.")
    inputs, (outputs, width) = as_numpy(x, "x"), weight.shape
    if inputs.ndim == 0 or inputs.shape[-1] != width:
        raise ShapeError(
            f"x has shape {inputs.shape}, but the weight {weight.shape} takes {width} features. "
            "Weights are [outputs, inputs]; if yours is [inputs, outputs], transpose it before quantizing."
        )
    offsets = None if bias is None else np.require(as_numpy(bias, "bias"), np.float32, ("C", "A"))
    if offsets is not None and offsets.shape != (outputs,):
        raise ShapeError(f"bias has shape {offsets.shape}, but the weight {weight.shape} needs ({outputs},).")

    rows = _as_rows(inputs)
    dtype, format = NATIVE_TYPES[rows.dtype.name], activation_format(activations)
    layer = _compile(weight.shape, weight.format, dtype, format, offsets is not None, find_target(target))
    result = np.empty((len(rows), outputs), rows.dtype)
    arrays = {layer.x: rows, layer.y: result}
    arrays.update(zip(layer.weight.planes, packed_planes(weight, layer.weight.packing), strict=True))
    if layer.bias is not None and offsets is not None:
        arrays[layer.bias] = offsets
    layer.program(arrays, thread_count(None))
    return like(x, result.reshape(*inputs.shape[:-1], outputs))


def _as_rows(inputs: Array) -> Array:
    """A matrix whose rows are contiguous, though they may lie any distance apart."""
    rows = inputs.reshape(math.prod(inputs.shape[:-1]), inputs.shape[-1])
    dtype = NATIVE_TYPES.get(rows.dtype.name, f32).numpy
    if rows.dtype != dtype:
        return rows.astype(dtype, order="C")
    usable = rows.flags.aligned and rows.strides[1] == rows.itemsize and rows.strides[0] >= 0
    return rows if usable else rows.copy(order="C")


@dataclass(frozen=True, slots=True)
class _Layer:
    program: Program
    x: Buffer
    weight: Decoder
    bias: Buffer | None
    y: Buffer


@lru_cache(maxsize=64)
def _compile(
    shape: tuple[int, int], format: Format, dtype: DType, activations: Format, has_bias: bool, target: Cpu
) -> _Layer:
    g = Graph()
    x = replace(array("x", dtype, Size("rows"), shape[1]), strides=(Size("row_stride"), lift(1)))
    weight = ops.weight("weight", shape, format)
    bias = array("bias", f32, shape[0]) if has_bias else None
    product = ops.linear(g, ops.convert(g, x, activations), weight, bias)
    y = g.output(ops.elementwise(g, "y", lambda value: value.cast(dtype), product))
    compiled = compile_graph(g, "linear", target)
    return _Layer(compiled.program, x, compiled.weights[weight], bias, y)
