"""A matrix as the search kernel takes it: transposed, padded, and with its columns in the order of rounding."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bitlathe.formats.codebooks import RUN, STREAM_ORDER, Trellis
from bitlathe.formats.codec import Array, code_type
from bitlathe.formats.elements import Element, code_values
from bitlathe.formats.format import Format, Shape
from bitlathe.ir.expr import round_up
from bitlathe.quantisers.search import TASK_ROWS, search_kernel
from bitlathe.runtime.direct import call
from bitlathe.runtime.loader import load_kernel
from bitlathe.runtime.memory import allocate
from bitlathe.targets.host import host


class Feedback(NamedTuple):
    """The error feedback for the columns of one call of the search kernel."""

    offsets: Array  # What the errors of all earlier columns add to each weight.
    shares: Array  # [the column that takes a share, the one that erred]


def rounding_order(element: Element, importance: Array) -> Array:
    """The columns, the most important first. A run's stay together, and padding is numbered on from the last."""
    padded = np.pad(importance, (0, -len(importance) % RUN)).reshape(-1, element.run)
    runs = np.argsort(-padded.sum(axis=1), kind="stable")
    within = STREAM_ORDER[::-1] if isinstance(element, Trellis) else np.arange(element.run)
    return np.asarray(runs[:, None] * element.run + within).ravel()


@dataclass(frozen=True, slots=True)
class Columns:
    """Every array here has a row for each column in the `order`, or for each group, and a column for each row."""

    element: Element
    shape: Shape
    order: Array
    groups: Array  # The group of each column.
    weights: Array
    shared: tuple[Array, ...]  # The scales, the origins and the choices of table.
    codes: Array
    errors: Array  # Each weight less its rounded value.

    @staticmethod
    def of(values: Array, format: Format, parts: Mapping[str, Array], order: Array) -> "Columns":
        """Lay a matrix out for the kernel. `parts` are decoded, and the values are already rotated."""
        rows, columns = shape = len(values), values.shape[1]
        (height, width), padded, element = format.block(shape), round_up(rows, TASK_ROWS), format.element
        inside, weights = np.minimum(order, columns - 1), allocate((len(order), padded), np.float32)
        weights[:, :rows] = values.T[inside]
        scales = parts["scale"]
        origins = parts["minimum"] if "minimum" in parts else -parts.get("zero", 0) * scales
        shared = [allocate((scales.shape[1], padded), dtype) for dtype in (np.float32, np.float32, np.uint32)]
        for own, given in zip(shared, (scales, origins, parts.get("table", 0 * scales)), strict=True):
            own[:, :rows] = given.T[:, np.arange(rows) // height]
        codes, errors = allocate((len(order) // element.size, padded), np.uint32), allocate(weights.shape, np.float32)
        return Columns(element, shape, order, inside // width, weights, tuple(shared), codes, errors)

    def round(self, start: int, importance: Array, feedback: Feedback | None = None, threads: int = 1) -> None:
        """Find the codes and errors of some whole runs of the order: one column for each entry of `importance`."""
        element, own = self.element, slice(start, start + len(importance))
        kind = (element.bits, element.index_bits) if isinstance(element, Trellis) else element  # A table is data.
        build = partial(search_kernel, element, feedback is not None, host().lanes)
        kernel = load_kernel(f"search {kind!r} {feedback is not None}", build, host())
        counted = np.where(self.order[own] < self.shape[1], importance, 0).astype(np.float32)
        table, groups = _aligned(code_values(element)), _aligned(self.groups[own].astype(np.int64))
        sizes = len(importance), self.weights.shape[1], len(self.shared[0])
        offsets, shares = feedback or Feedback(table, table)  # Without feedback they are never read.
        inputs = table, self.weights[own], _aligned(counted), groups, *self.shared, _aligned(offsets), _aligned(shares)
        call(kernel, (*sizes, *inputs, self.codes[start // element.size :], self.errors[own]), threads)

    def result(self) -> Array:
        """The codes as `Encoded` has them."""
        element, (rows, columns) = self.element, self.shape
        places = np.argsort(self.order[:: element.size])[: element.code_count(columns)]
        return np.ascontiguousarray(self.codes.astype(code_type(element))[places, :rows].T)

    def squared_errors(self) -> Array:
        """Each weight's squared rounding error, in the matrix's own shape."""
        return np.asarray(np.square(self.errors[np.argsort(self.order)[: self.shape[1]], : self.shape[0]].T))


def _aligned(values: Array) -> Array:
    copy = allocate(values.shape, values.dtype)
    copy[...] = values
    return copy


def rounded_columns(values: Array, format: Format, parts: Mapping[str, Array], importance: Array | None) -> Columns:
    """Round every column of a matrix, with no error feedback."""
    importance = np.ones(values.shape[1]) if importance is None else importance
    columns = Columns.of(values, format, parts, order := rounding_order(format.element, np.zeros(len(importance))))
    columns.round(0, importance.take(order, mode="clip"))
    return columns
