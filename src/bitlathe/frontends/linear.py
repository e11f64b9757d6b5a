"""`linear`: a graph of one contraction, compiled once for each shape of weight."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from bitlathe.analysis.access_patterns import nominal
from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.registry import backend_for
from bitlathe.decode.decoder import Decoder
from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.formats.codec import Array
from bitlathe.formats.format import Format
from bitlathe.formats.names import activation_format
from bitlathe.frontends.arrays import NATIVE_TYPES, type_name
from bitlathe.frontends.joining import joining
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.repeats import Served, remember, repeated
from bitlathe.frontends.trace import StandIn
from bitlathe.frontends.traced import stand_in_among
from bitlathe.frontends.weight import Weight
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.arrays import reshape
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Size, lift
from bitlathe.ir.types import DType, f32
from bitlathe.runtime.program import Program
from bitlathe.runtime.sizes import Strided
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


def _repeated(
    x: Any = None,
    weight: Any = None,
    bias: Any = None,
    *more: Any,
    activations: Any = "f32",
    target: Any = None,
    **others: Any,
) -> Any:
    if type(weight) is not Weight or more or others:
        return NotImplemented
    return repeated(weight._calls, (activations, target), (x,) if bias is None else (x, bias))


@joining(_repeated, takes_any_rows=True)
def linear(
    x: Any, weight: Weight, bias: Any = None, *, activations: str | Format = "f32", target: str | None = None
) -> Any:
    """`x @ weight.dequantize().T + bias`, for `x` of shape [..., inputs].

    Sums are taken in f32. The result is f16 or bf16 if `x` is, and otherwise f32. With `activations="int8_g32"`, `x` is
    first rounded to that format, which lets integer weights use integer instructions. The default `target` is the
    device that `x` is on. On a GPU, 16-bit floats meet weights that are rounded to their type.
    """
    if not isinstance(weight, Weight):
        raise BitlatheError(f"the weight is of type {type(weight).__name__}. Pass it through bitlathe.quantize first.")
    format = activation_format(activations)
    if (stand_in := stand_in_among((x, weight, bias))) is not None:
        return _recorded(stand_in, x, weight, bias, format)
    return run_linear(x, weight, bias, activations, target, None)


def run_linear(
    x: Any, weight: Weight, bias: Any, activations: str | Format, target: str | None, threads: int | None
) -> Any:
    key, operands = (activations, target), (x,) if bias is None else (x, bias)
    if (result := repeated(weight._calls, key, operands, threads)) is not NotImplemented:
        return result
    place = Placement({"x": x} if bias is None else {"x": x, "bias": bias}, x, target)
    inputs, offsets = place.read(x, "x"), None if bias is None else place.read(bias, "bias")
    check_shapes(inputs.shape, weight.shape, None if offsets is None else offsets.shape)

    shape = math.prod(inputs.shape[:-1]), weight.shape[1]
    if isinstance(inputs, np.ndarray):
        rows: Strided = _as_rows(inputs.reshape(shape))
        offsets = None if offsets is None else np.require(offsets, np.float32, "C")
    else:
        rows = inputs if len(inputs.shape) == 2 else place.read(x.reshape(shape), "x")
    types = NATIVE_TYPES[type_name(rows.dtype)], None if offsets is None else NATIVE_TYPES[type_name(offsets.dtype)]
    layer = _compile(weight.shape, weight.format, *types, activation_format(activations), place.target_for([weight]))
    result = place.new((shape[0], weight.shape[0]), rows.dtype)
    arrays = (
        {layer.x: rows} | ({layer.bias: offsets} if layer.bias else {}) | {layer.y: place.read(result, "the result")}
    )
    given = place.run(layer.program, arrays, {layer.weight: weight}, threads)
    result = place.returned(result.reshape(*inputs.shape[:-1], weight.shape[0]))
    remember(weight._calls, key, operands, [result], Served(place, layer.program, given))
    return result


def check_shapes(x: tuple[int, ...], weight: tuple[int, int], bias: tuple[int, ...] | None) -> None:
    if x[-1:] != weight[1:]:
        raise ShapeError(
            f"x has shape {x}, but the weight {weight} takes {weight[1]} features. "
            "Weights are [outputs, inputs]; if yours is [inputs, outputs], transpose it before quantizing."
        )
    if bias not in (None, weight[:1]):
        raise ShapeError(f"bias has shape {bias}, but the weight {weight} needs ({weight[0]},).")


def add_layer(g: Graph, x: Buffer, weight: Buffer, bias: Buffer | None, activations: Format) -> Buffer:
    product = nn.linear(g, nn.convert(g, x, activations), weight, bias)
    return nn.elementwise(g, "y", lambda value: value.cast(x.dtype), product)


def _recorded(stand_in: StandIn, x: Any, weight: Weight, bias: Any, activations: Format) -> StandIn:
    trace, g = stand_in.trace, stand_in.trace.graph
    inputs, offsets = trace.buffer(x, "x"), None if bias is None else trace.buffer(bias, "bias")
    check_shapes(tuple(map(nominal, inputs.shape)), weight.shape, offsets.extents if offsets else None)
    *leading, width = inputs.shape
    rows = reshape(g, inputs, (math.prod(leading, start=lift(1)), width))
    if rows.dtype not in NATIVE_TYPES.values():
        rows = nn.elementwise(g, "x", lambda value: value.cast(f32), rows)
    y = add_layer(g, rows, trace.buffer(weight), offsets, activations)
    return type(stand_in)(trace, reshape(g, y, (*leading, weight.shape[0])))


def _as_rows(rows: Array) -> Array:
    """A matrix whose rows are contiguous, though they may lie any distance apart."""
    usable = rows.strides[1] == rows.itemsize and rows.strides[0] >= 0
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
    shape: tuple[int, int],
    format: Format,
    dtype: DType,
    bias_type: DType | None,
    activations: Format,
    target: Cpu | Gpu,
) -> _Layer:
    g = Graph()

    def last_stride(name: str) -> Expr:
        return Size(name) if backend_for(target).device else lift(1)  # A device's arrays are never copied.

    x = replace(array("x", dtype, Size("rows"), shape[1]), strides=(Size("row_stride"), last_stride("column_stride")))
    weight = nn.weight("weight", shape, format)
    bias = replace(array("bias", bias_type, shape[0]), strides=(last_stride("bias_stride"),)) if bias_type else None
    y = g.output(add_layer(g, x, weight, bias, activations))
    compiled = compile_graph(g, "linear", target)
    return _Layer(compiled.program, x, compiled.weights[weight], bias, y)
