"""A tensor as a checkpoint holds it, with the file's own bit packing undone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitlathe.formats.codec import Array, Encoded, check_codes, decode
from bitlathe.formats.format import Format


@dataclass(frozen=True, slots=True)
class Stored:
    """A lazy tensor: `read(start, stop)` gives rows from a multiple of `rows_together`. A vector is a row.

    With an `order`, the columns were sorted to make their groups contiguous: column j is the model's `order()[j]`.
    With `channels`, each column of what `read` gives is still to be multiplied by its entry there.
    """

    shape: tuple[int, ...]
    format: Format
    read: Callable[[int, int], Encoded]
    order: Callable[[], Array] | None = None
    # What the checkpoint rounds this matrix's inputs to, or else the key of such a setting that is not implemented.
    activations: Format | str | None = None
    unrounded: "Stored | None" = None  # If the values are computed, as a merged adapter's are: the same in f32.
    input_scale: float | None = None  # The fixed scale of those inputs, if one serves the whole tensor.
    channels: Callable[[], Array] | None = None

    @property
    def rows_together(self) -> int:
        return self.format.rows_together((self.shape[0], self.shape[-1]))

    def values(self, start: int, stop: int, name: str) -> Array:
        """The checked values of any range of rows, as exactly as they are known. Wide floats keep their type."""
        extra = start % self.rows_together
        encoded = check_codes((self.unrounded or self).read(start - extra, stop), name)
        values = (decode(encoded) if encoded.format.is_scaled else encoded.codes)[extra:]
        return values * self.channels().astype(np.float32) if self.channels else values
