"""A GGUF tensor with the converter's changes undone. Rows are moved whole, so no block is ever rounded again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitlathe.checkpoints.gguf.file import Tensor
from bitlathe.checkpoints.open_file import Region
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError
from bitlathe.formats.codec import Array, Encoded, decode
from bitlathe.formats.format import F32


@dataclass(frozen=True, slots=True)
class View:
    """Some rows of a tensor, in any order. A vector's elements count as its rows. Only `stored` gives a way to read."""

    tensor: Tensor
    rows: range | Array
    columns: Array | None = None  # The model's column for each that is stored.
    function: Callable[[Array], Array] | None = None  # Of the values.

    @staticmethod
    def of(tensor: Tensor) -> "View":
        if len(tensor.shape) == 1 and tensor.type.values > 1:
            raise FormatError(f"a vector cannot be {tensor.type.name}. Convert the model again.")
        return View(tensor, range(tensor.shape[0]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.tensor.shape[1:]

    def reshaped(self, *shape: int) -> "View":
        """The same values in another shape, of which one extent may be -1. It must come before any other change."""
        size = math.prod(self.shape)
        shape = tuple(size // -math.prod(shape) if extent == -1 else extent for extent in shape)
        self._require(math.prod(shape) == size and shape[-1] % self.tensor.type.values == 0)
        return View.of(replace(self.tensor, shape=shape))

    def at(self, index: int) -> "View":
        """The tensor at one index of the first axis, such as one expert's matrix."""
        data, size = self.tensor.data, len(self.tensor.data) // self.tensor.shape[0]
        start = data.start + int(self.rows[index]) * size
        return View.of(Tensor(self.tensor.type, self.tensor.shape[1:], Region(data.file, start, start + size)))

    def segments(self, sizes: Sequence[int], *wanted: int) -> "View":
        """The rows repeat a pattern of segments of these `sizes`. Take each of the `wanted` from every repetition."""
        self._require(min(sizes) > 0 and len(self.rows) % sum(sizes) == 0)
        spans = [slice(sum(sizes[:each]), sum(sizes[: each + 1])) for each in wanted]
        if len(spans) == 1 and len(self.rows) == sum(sizes):
            return replace(self, rows=self.rows[spans[0]])
        repetitions = np.reshape(self.rows, (-1, sum(sizes)))
        return replace(self, rows=np.concatenate([repetitions[:, span].ravel() for span in spans]))

    def swap_rows(self, outer: int, inner: int, run: int = 1, start: int = 0) -> "View":
        """From `start` on, see the rows as [any, outer, inner, run], and make them [any, inner, outer, run]."""
        self._require(start < len(self.rows) and (len(self.rows) - start) % (outer * inner * run) == 0)
        rows = np.array(self.rows)
        rows[start:] = _swapped(rows[start:], outer, inner, run)
        return replace(self, rows=rows)

    def swap_columns(self, outer: int, inner: int, run: int) -> "View":
        """See the columns as [outer, inner, run], and make them [inner, outer, run]."""
        self._require(self.shape[1:] == (outer * inner * run,))
        return replace(self, columns=_swapped(np.arange(self.shape[1]), inner, outer, run))

    def map(self, function: Callable[[Array], Array]) -> "View":
        return replace(self, function=function)

    def stored(self) -> Stored:
        type, columns, function = self.tensor.type, self.columns, self.function
        # Columns that move in whole blocks are put back. Otherwise they stay, as in act-order.
        blocks = None if columns is None else _block_order(columns, type.values)

        def read(start: int, stop: int) -> Encoded:
            is_vector = len(self.shape) == 1
            content = self._bytes(self.rows).reshape(1, -1) if is_vector else self._bytes(self.rows[start:stop])
            if blocks is not None:
                content = content.reshape(len(content), len(blocks), -1)[:, blocks].reshape(len(content), -1)
            encoded = type.unpack(content)
            with np.errstate(all="ignore"):  # What is not finite is refused when it is loaded.
                return Encoded(F32, function(decode(encoded))) if function else encoded

        order = None if columns is None or blocks is not None else columns.copy
        return Stored(self.shape, F32 if function else type.format, read, order)

    def _bytes(self, rows: range | Array) -> Array:
        """[rows, bytes], with one read for each run of neighbours."""
        data, size = self.tensor.data, len(self.tensor.data) // self.tensor.shape[0]
        if isinstance(rows, range):
            return data[rows.start * size : rows.stop * size].reshape(-1, size)
        ascending, places = np.unique(rows, return_inverse=True)
        runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
        return np.vstack([self._bytes(range(run[0], run[-1] + 1)) for run in runs])[places]

    def _require(self, fits: bool) -> None:
        if not fits:
            raise FormatError(f"its shape, {self.shape}, does not fit the file's metadata. Convert the model again.")


def _swapped(indices: Array, outer: int, inner: int, run: int) -> Array:
    return indices.reshape(-1, outer, inner, run).swapaxes(1, 2).ravel()


def _block_order(columns: Array, block: int) -> Array | None:
    """The stored block for each of the model's, if every block holds neighbours in their order."""
    firsts = columns[::block]
    return np.argsort(firsts) if np.array_equal(columns, (firsts[:, None] + np.arange(block)).ravel()) else None
