"""An output of a model that stays on its GPU, from which the host takes only what it needs."""

import numpy as np
from numpy.typing import NDArray

from bitlathe.backends.compiled import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.sorting import top_k
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Size, select
from bitlathe.ir.types import f32, i32
from bitlathe.runtime.device import Device, DeviceArray
from bitlathe.runtime.program import Program


class DeviceOutput:
    """A matrix of f32 with a fixed width. A slice of it is a copy of those rows in the host's memory."""

    def __init__(self, device: Device, width: int) -> None:
        self.width, self._device, self._matrix = width, device, array("logits", f32, Size("rows"), width)
        self._array = DeviceArray(0, (0, width), (4 * width, 4), np.dtype(np.float32), None)
        self._selections: dict[int, tuple[Program, Buffer]] = {}

    def __len__(self) -> int:
        return self._array.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        start, stop, _ = rows.indices(len(self))
        values = np.empty((stop - start, self.width), np.float32)
        with self._device.current(0):
            self._device.download(self._array.address + start * self._array.strides[0], values, 0)
        return values

    def resized(self, rows: int) -> DeviceArray:
        """Its memory for a step with so many rows. What it held is lost."""
        with self._device.current(0):
            self._array = self._device.empty_like(np.empty((rows, self.width), np.float32), self._array.owner)
        return self._array

    def largest(self, count: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The columns and the values of each row's `count` largest elements, which are selected on the GPU."""
        if count not in self._selections:
            self._selections[count] = self._selection(count)
        (program, output), found = self._selections[count], np.empty((len(self), 2, count), np.int32)
        program({self._matrix: self._array, output: found})
        return found[:, 0], found[:, 1].view(np.float32)

    def _selection(self, count: int) -> tuple[Program, Buffer]:
        """Columns and values are one array, since the host waits for each copy."""
        g, x = Graph(), self._matrix
        chosen = top_k(g, x, count)

        def element(row: Expr, part: Expr, i: Expr) -> Expr:
            return select(part.equals(0), chosen[row, i].cast(i32), x[row, chosen[row, i]].bitcast(i32))

        output = g.output(g.compute("largest", (x.shape[0], 2, count), element))
        return compile_graph(g, "largest", self._device.gpu).program, output
