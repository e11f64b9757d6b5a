"""A graph that is recorded while a Python function runs on stand-ins for its arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bitlathe.api.arrays import NATIVE_TYPES, as_numpy
from bitlathe.api.weight import Weight, packed_planes
from bitlathe.decode.decoder import Decoder
from bitlathe.dsl.builder import array
from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.formats.codec import Array
from bitlathe.graph import ops
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer
from bitlathe.ir.types import f32


class StandIn:
    """An array whose elements a graph will compute."""

    def __init__(self, trace: "Trace", buffer: Buffer) -> None:
        if 0 in buffer.extents:
            raise ShapeError(f"an array of shape {buffer.extents} is empty, so there is nothing to export. Drop it.")
        self.trace, self.buffer = trace, buffer


class Trace:
    def __init__(self) -> None:
        self.graph = Graph()
        self._constants: dict[Buffer, Array | Weight] = {}

    def buffer(self, value: Any, name: str = "a constant") -> Buffer:
        """Whatever is no stand-in is a constant, with the values that it has now."""
        if isinstance(value, StandIn):
            if value.trace is not self:
                raise BitlatheError("the function uses an array from another export. Pass it in as an input.")
            return value.buffer
        if not isinstance(value, Weight):
            values = as_numpy(value, name)
            value = np.array(values, NATIVE_TYPES.get(values.dtype.name, f32).numpy, order="C")
        known = next((buffer for buffer, held in self._constants.items() if _are_same(held, value)), None)
        buffer = known or (
            ops.weight("weight", value.shape, value.format)
            if isinstance(value, Weight)
            else array("constant", NATIVE_TYPES[value.dtype.name], *value.shape)
        )
        self._constants.setdefault(buffer, value)
        return buffer

    def constants(self, decoders: Mapping[Buffer, Decoder]) -> dict[Buffer, Array]:
        return constant_arrays(self._constants, decoders)


def constant_arrays(
    constants: Mapping[Buffer, Array | Weight], decoders: Mapping[Buffer, Decoder]
) -> dict[Buffer, Array]:
    """With the planes of each weight that is read in its place."""
    arrays = {}
    for buffer, value in constants.items():
        if not isinstance(value, Weight):
            arrays[buffer] = value
        elif decoder := decoders.get(buffer):
            arrays.update(zip(decoder.planes, packed_planes(value, decoder.packing), strict=True))
    return arrays


def stand_in_among(values: Iterable[Any]) -> StandIn | None:
    return next((value for value in values if isinstance(value, StandIn)), None)


def _are_same(a: Array | Weight, b: Array | Weight) -> bool:
    if isinstance(a, Weight) or isinstance(b, Weight):
        return a is b
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
