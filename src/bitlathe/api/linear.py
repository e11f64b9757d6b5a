"""`linear`: a graph of one contraction, compiled once for each shape of weight."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from bitlathe.api.arrays import NATIVE_TYPES, as_numpy, like
from bitlathe.api.trace import StandIn, stand_in_among
from bitlathe.api.weight import Weight, packed_planes
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.recipe import derive_recipe
from bitlathe.dsl.builder import array
from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.formats.codec import Array
from bitlathe.formats.format import BF16, F32, Format
from bitlathe.formats.names import activation_format
from bitlathe.graph import ops
from bitlathe.graph.arrays import reshape
from bitlathe.graph.compile import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer, Size, lift
from bitlathe.ir.types import DType, bf16, f32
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
    format = activation_format(activations)
    if (stand_in := stand_in_among((x, bias))) is not None:
        return _recorded(stand_in, x, weight, bias, format)
    inputs, outputs = as_numpy(x, "x"), weight.shape[0]
    offsets = None if bias is None else np.require(as_numpy(bias, "bias"), np.float32, ("C", "A"))
    _check_shapes(inputs.shape, weight.shape, None if offsets is None else offsets.shape)

    rows = _as_rows(inputs)
    dtype = NATIVE_TYPES[rows.dtype.name]
    layer = _compile(weight.shape, weight.format, dtype, format, offsets is not None, find_target(target))
    result = np.empty((len(rows), outputs), rows.dtype)
    arrays = {layer.x: rows, layer.y: result}
    arrays.update(zip(layer.weight.planes, packed_planes(weight, layer.weight.packing), strict=True))
    if layer.bias is not None and offsets is not None:
        arrays[layer.bias] = offsets
    layer.program(arrays, thread_count(None))
    return like(x, result.reshape(*inputs.shape[:-1], outputs))


def _check_shapes(x: tuple[int, ...], weight: tuple[int, int], bias: tuple[int, ...] | None) -> None:
    if x[-1:] != weight[1:]:
        raise ShapeError(
            f"x has shape {x}, but the weight {weight} takes {weight[1]} features. "
            "Weights are [outputs, inputs]; if yours is [inputs, outputs], transpose it before quantizing."
        )
    if bias not in (None, weight[:1]):
        raise ShapeError(f"bias has shape {bias}, but the weight {weight} needs ({weight[0]},).")


def _add_layer(g: Graph, x: Buffer, weight: Buffer, bias: Buffer | None, activations: Format, target: Cpu) -> Buffer:
    assert weight.format
    if activations == F32 and x.dtype == derive_recipe(weight.format, target).instruction.activations.element == bf16:
        activations = BF16  # They are that already, and the target multiplies it as it is.
    product = ops.linear(g, ops.convert(g, x, activations), weight, bias)
    return ops.elementwise(g, "y", lambda value: value.cast(x.dtype), product)


def _recorded(stand_in: StandIn, x: Any, weight: Weight, bias: Any, activations: Format) -> StandIn:
    trace, g = stand_in.trace, stand_in.trace.graph
    inputs, offsets = trace.buffer(x, "x"), None if bias is None else trace.buffer(bias, "bias")
    _check_shapes(inputs.extents, weight.shape, offsets.extents if offsets else None)
    *leading, width = inputs.extents
    offsets = offsets and ops.elementwise(g, "bias", lambda value: value.cast(f32), offsets)
    rows = reshape(g, inputs, (math.prod(leading), width))
    y = _add_layer(g, rows, trace.buffer(weight), offsets, activations, trace.target)
    return type(stand_in)(trace, reshape(g, y, (*leading, weight.shape[0])))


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
    y = g.output(_add_layer(g, x, weight, bias, activations, target))
    compiled = compile_graph(g, "linear", target)
    return _Layer(compiled.program, x, compiled.weights[weight], bias, y)
