"""`linear`: a graph of one contraction, compiled once for each shape of weight."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Final
from weakref import WeakKeyDictionary

import numpy as np

from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.registry import backend_for
from bitlathe.decode.decoder import Decoder
from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.formats.codec import Array
from bitlathe.formats.format import Format
from bitlathe.formats.names import activation_format
from bitlathe.frontends.arrays import NATIVE_TYPES, type_name
from bitlathe.frontends.gpu_libraries import GpuLibrary
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.trace import StandIn, stand_in_among
from bitlathe.frontends.under_torch import opaque
from bitlathe.frontends.weight import Weight
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.arrays import reshape
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Size, lift
from bitlathe.ir.types import DType, f32
from bitlathe.runtime.program import Program, Replay
from bitlathe.runtime.sizes import Strided
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

_REMEMBERED: Final = 64  # Forms of call, for each weight.


@opaque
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
    if (stand_in := stand_in_among((x, bias))) is not None:
        return _recorded(stand_in, x, weight, bias, format)
    return run_linear(x, weight, bias, format, target, None)


def run_linear(x: Any, weight: Weight, bias: Any, activations: Format, target: str | None, threads: int | None) -> Any:
    if (earlier := _earlier_calls.get(weight)) and (result := earlier.repeat(x, bias, activations, target)) is not None:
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
    layer = _compile(weight.shape, weight.format, *types, activations, place.target_for([weight]))
    result = place.new((shape[0], weight.shape[0]), rows.dtype)
    arrays = {layer.x: rows, layer.y: place.read(result, "the result")} | ({layer.bias: offsets} if layer.bias else {})
    given = place.run(layer.program, arrays, {layer.weight: weight}, threads)
    result = result.reshape(*inputs.shape[:-1], weight.shape[0])
    if place.gpu is not None and place.library and (replay := layer.program.replay(given)):
        call = _GpuCall(replay, place.gpu, tuple(result.shape), [array.address for array in given.values()])
        _earlier_calls.setdefault(weight, _GpuCalls(place.library)).add(call, x, bias, activations, target)
    return place.returned(result)


@dataclass(frozen=True, slots=True)
class _GpuCall:
    replay: Replay
    gpu: int
    shape: tuple[int, ...]  # Of the result.
    addresses: list[int]  # Of x, the result, any bias, and the weight's planes.


class _GpuCalls:
    """The calls that one weight has had on a GPU. One with arrays of the same forms needs only their addresses."""

    def __init__(self, library: GpuLibrary) -> None:
        self._library, self._calls = library, dict[Hashable, _GpuCall]()

    def add(self, call: _GpuCall, x: Any, bias: Any, activations: Format, target: str | None) -> None:
        """Unless an array was copied before it was read."""
        key, address = self._key(x, bias, activations, target), self._library.address
        if key and call.addresses[0] == address(x) and (bias is None or call.addresses[2] == address(bias)):
            if len(self._calls) >= _REMEMBERED:
                self._calls.clear()
            self._calls[key] = call

    def repeat(self, x: Any, bias: Any, activations: Format, target: str | None) -> Any:
        """The result, or None if no such call is remembered."""
        if not (call := self._calls.get(self._key(x, bias, activations, target))):
            return None
        library = self._library
        result = library.new_like(x, call.shape)
        own = [*map(library.address, (x, result) if bias is None else (x, result, bias))]
        return result if call.replay(own + call.addresses[len(own) :], library.stream(call.gpu)) else None

    def _key(self, x: Any, bias: Any, activations: Format, target: str | None) -> Hashable | None:
        forms = self._library.form(x), () if bias is None else self._library.form(bias)
        return None if None in forms else (forms, activations, target)


_earlier_calls: Final = WeakKeyDictionary[Weight, _GpuCalls]()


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
    check_shapes(inputs.extents, weight.shape, offsets.extents if offsets else None)
    *leading, width = inputs.extents
    rows = reshape(g, inputs, (math.prod(leading), width))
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
