"""A launch table as NVIDIA's driver takes it: as single launches, or as a CUDA graph whose nodes are updated in place.

The structures are those of cuda.h, with one element for each launch.
"""

import ctypes
import weakref
from collections.abc import Callable
from itertools import repeat
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from bitlathe.runtime.device import BLOCKS, FIRST_ARGUMENT, FUNCTION, SHARED_BYTES, THREADS, LaunchTable, Stream
from bitlathe.runtime.memory import address
from bitlathe.targets.cuda_driver import call, call_each

_SHAPE: Final = [("grid", "u4", 3), ("block", "u4", 3), ("shared_bytes", "u4")]
_CONFIG: Final = np.dtype([*_SHAPE, ("stream", "u8"), ("attributes", "u8"), ("count", "u4")], align=True)
_NODE: Final = np.dtype([("function", "u8"), *_SHAPE, ("arguments", "u8"), ("unused", "u8", 3)], align=True)
_MAY_OVERLAP: Final = (ctypes.c_int64 * 9)(6, 1)  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, set.
_PROGRAMMATIC_EDGE: Final = (ctypes.c_uint8 * 8)(1, 0, 1)  # From the programmatic port, and of that type.


class Launcher:
    """Launches a table's kernels one by one. If they `overlap`, each but the first is a dependent launch."""

    def __init__(self, table: LaunchTable, overlap: bool) -> None:
        self._table, self._pointers = table, _pointers(table, table.places)
        header = table.words[table.places[:, :FIRST_ARGUMENT]]
        self._configs, self._stream = _shaped(header, _CONFIG), 0
        if overlap:
            self._configs["attributes"][1:], self._configs["count"][1:] = ctypes.addressof(_MAY_OVERLAP), 1
        self._columns = _rows(self._configs), header[:, FUNCTION].tolist(), _rows(self._pointers), repeat(None)

    def __call__(self, stream: Stream) -> None:
        if stream != self._stream:
            self._configs["stream"] = self._stream = stream
        call_each("cuLaunchKernelEx", *self._columns)


class Graph:
    """A chain of kernel nodes. If they `overlap`, its edges are programmatic."""

    def __init__(self, table: LaunchTable, overlap: bool, release: Callable[[tuple[str, Any]], None]) -> None:
        """Once it is collected, `release` gets each of its handles, with the function that destroys it."""
        graph = call("cuGraphCreate", 0)  # It stays, since an update names its nodes.
        weakref.finalize(self, release, ("cuGraphDestroy", graph))
        values, pointers = table.words[table.places], _pointers(table, table.places)
        self._nodes, nodes = np.zeros(len(values), np.uint64), _nodes(values, pointers)
        places, within = _rows(self._nodes), repeat(int(graph))
        call_each("cuGraphAddKernelNode", places, within, repeat(None), repeat(0), _rows(nodes))
        edge = ctypes.addressof(_PROGRAMMATIC_EDGE) if overlap else None
        call_each("cuGraphAddDependencies", within, places, places[1:], repeat(edge), repeat(1))
        self._executable = call("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, release, ("cuGraphExecDestroy", self._executable))
        self._first_functions = self._functions = table.functions  # Those that nodes name must stay loaded.
        self._values: NDArray[np.int64] | None = values  # What the executable's nodes hold.

    def __call__(self, table: LaunchTable, stream: Stream) -> None:
        values, held = table.words[table.places], self._values
        is_comparable = held is not None and held.shape == values.shape
        stale = np.flatnonzero((values != held).any(axis=1)) if is_comparable else np.arange(len(values))
        if len(stale):
            self._values, self._functions = None, {*self._functions, *table.functions}  # In case an update fails.
            pointers = _pointers(table, table.places[stale])
            nodes, executable = _nodes(values[stale], pointers), repeat(int(self._executable))
            call_each("cuGraphExecKernelNodeSetParams", executable, self._nodes[stale].tolist(), _rows(nodes))
            self._values, self._functions = values, table.functions
        call("cuGraphLaunch", self._executable, stream)


def _pointers(table: LaunchTable, places: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each of some launches, the addresses of its arguments. The driver copies from them before it returns."""
    return address(table.words) + table.words.itemsize * places[:, FIRST_ARGUMENT:]


def _shaped(values: NDArray[np.int64], structure: np.dtype[Any]) -> NDArray[Any]:
    launches = np.zeros(len(values), structure)
    launches["grid"] = launches["block"] = 1
    launches["grid"][:, 0], launches["block"][:, 0] = values[:, BLOCKS], values[:, THREADS]
    launches["shared_bytes"] = values[:, SHARED_BYTES]
    return launches


def _nodes(values: NDArray[np.int64], pointers: NDArray[np.intp]) -> NDArray[Any]:
    nodes = _shaped(values, _NODE)
    nodes["function"] = values[:, FUNCTION]
    nodes["arguments"] = address(pointers) + pointers.strides[0] * np.arange(len(pointers))
    return nodes


def _rows(array: NDArray[Any]) -> range:
    """The address of each row."""
    start, step = address(array), array.strides[0] or 1
    return range(start, start + step * len(array), step)
