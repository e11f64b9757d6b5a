"""A graph that is recorded while a Python function runs on stand-ins for its arrays."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from hashlib import sha256
from typing import Any, Final

import numpy as np

from bitlathe.analysis.bounds_checks import Check
from bitlathe.decode.decoder import Decoder
from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.formats.codec import Array
from bitlathe.formats.format import Format
from bitlathe.frontends.arrays import NATIVE_TYPES, as_numpy
from bitlathe.frontends.kernels.tile import Tile
from bitlathe.frontends.kernels.values import Values
from bitlathe.frontends.kernels.writer import Promotion, Writer
from bitlathe.frontends.weight import Weight, packed_planes
from bitlathe.graph.gradients import Adjoint
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, lift
from bitlathe.ir.operation import Operation
from bitlathe.ir.stmt import Source
from bitlathe.ir.types import DType, boolean, f32
from bitlathe.runtime.pool import getenv

_EXPORTED: Final = NATIVE_TYPES | {"bool": boolean}
_current: Final = ContextVar["Trace"]("trace")


class StandIn:
    """An array whose elements a graph will compute."""

    def __init__(self, trace: "Trace", buffer: Buffer) -> None:
        if lift(0) in buffer.shape:
            raise ShapeError(f"an array of shape {buffer.extents} is empty, so there is nothing to compile. Drop it.")
        self.trace, self.buffer = trace, buffer


class WeightStandIn(Weight):
    """The stand-in for a weight that is an argument, of which only the shape and format are known."""

    def __init__(self, trace: "Trace", buffer: Buffer) -> None:
        self.trace, self.buffer = trace, buffer

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.buffer.extents
        return rows, columns

    @property
    def format(self) -> Format:
        assert self.buffer.format is not None
        return self.buffer.format

    def __getitem__(self, key: Any) -> Tile:
        return Tile(Values.of(self.buffer))[key]

    def dequantize(self) -> Any:
        raise BitlatheError("a weight's values are unknown while a function is traced. Index it in a lang.compute.")


class Trace:
    """The graph of a function so far. If it `is_guarded`, accesses that may be out of bounds get run-time checks."""

    def __init__(
        self, is_guarded: bool = True, types: Mapping[str, DType] = _EXPORTED, float_type: DType = f32
    ) -> None:
        self.graph, self.is_guarded = Graph(), is_guarded
        self.types = types  # The types that arrays keep. Any other becomes f32.
        self.float_type = float_type  # Of a float that comes from indices and Python's numbers alone.
        self.checks: list[Check] = []
        self.sources: dict[Buffer, Source | None] = {}  # Where computes were written.
        self.weak: set[Buffer] = set()  # Integers that come from conditions and Python's numbers alone.
        self.adjoints: dict[Operation, Adjoint] = {}  # Of the kernels that have a backward.
        self._constants: dict[Buffer, Array | Weight] = {}
        self._buffers: dict[Hashable, Buffer] = {}  # Of the constants, by their contents, so equal ones share one.

    def continued(self) -> "Trace":
        """A copy to add to, in which all that has been computed is temporary."""
        other, operations = copy(self), list(self.graph.operations)
        flags = (check.flag for check in self.checks)
        other.graph = Graph(operations, {buffer for each in operations for buffer in each.writes}.difference(flags))
        other.checks, other.weak, other._constants = list(self.checks), set(self.weak), dict(self._constants)
        other.sources, other.adjoints, other._buffers = dict(self.sources), dict(self.adjoints), dict(self._buffers)
        return other

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def writer(self, graph: Graph | None = None) -> Writer:
        return Writer(Promotion(self.float_type, sum_bits=64, weak=self.weak), graph)

    def buffer(self, value: Any, name: str = "a constant", types: Mapping[str, DType] | None = None) -> Buffer:
        """The buffer of a stand-in. Any other array or weight becomes a constant, with its present values."""
        if isinstance(value, StandIn | WeightStandIn):
            if value.trace is not self:
                raise BitlatheError(
                    "the function uses an array from another export or function. Pass it in as an input."
                )
            return value.buffer
        types = types or self.types
        if not isinstance(value, Weight):
            values = as_numpy(value, name)
            value = np.array(values, types.get(values.dtype.name, f32).numpy, order="C")
        key = value if isinstance(value, Weight) else (value.shape, value.dtype, sha256(value.tobytes()).digest())
        if key not in self._buffers:
            buffer = self._buffers[key] = (
                nn.weight("weight", value.shape, value.format)
                if isinstance(value, Weight)
                else array("constant", types[value.dtype.name], *value.shape)
            )
            self._constants[buffer] = value
        return self._buffers[key]

    @property
    def captured(self) -> Mapping[Buffer, Array | Weight]:
        return self._constants

    @property
    def captured_arrays(self) -> dict[Buffer, Array]:
        """The constants that are not packed already."""
        return {buffer: value for buffer, value in self._constants.items() if not isinstance(value, Weight)}

    def constants(self, decoders: Mapping[Buffer, Decoder]) -> dict[Buffer, Array]:
        return constant_arrays(self._constants, decoders)


def constant_arrays(
    constants: Mapping[Buffer, Array | Weight], decoders: Mapping[Buffer, Decoder]
) -> dict[Buffer, Array]:
    """The contents of each constant buffer. A weight gives the packed planes that its decoder reads."""
    arrays = {}
    for buffer, value in constants.items():
        if not isinstance(value, Weight):
            arrays[buffer] = value
        elif decoder := decoders.get(buffer):
            arrays.update(zip(decoder.planes, packed_planes(value, decoder.packing), strict=True))
    return arrays


def wants_interpreter() -> bool:
    return (getenv(b"BITLATHE_INTERPRET") or b"").strip() not in (b"", b"0")


def is_tracing() -> bool:
    return _current.get(None) is not None


def current_trace() -> Trace:
    if not is_tracing():
        raise BitlatheError("this works only inside a function that is marked with @lang.function, or is exported.")
    return _current.get()
