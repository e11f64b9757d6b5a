"""Rounding with error feedback, in the manner of GPTQ (Frantar and others, 2022) and Qronos (Zhang and others, 2025).

A layer's error is `(W - Q) H (W - Q)^T`, where H is the second moment of its inputs. With `H = L^T D L`, that is a sum
of squares, each of which has one more column's error than the last. So columns are rounded in turn, each towards its
weight plus a share of the errors so far. Scales are chosen beforehand, so the columns can be taken in the order of
their importance, and yet are stored in their own.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Final

import numpy as np

from bitlathe.formats.codec import Array, Encoded, decode, encoded_as
from bitlathe.formats.format import Format
from bitlathe.formats.rotation import rotated
from bitlathe.formats.rows import concatenated
from bitlathe.ir.expr import ceil_div, round_up
from bitlathe.llm.calibration.products import add_product, blas_threads
from bitlathe.quantisers.columns import Columns, Feedback, rounding_order
from bitlathe.quantisers.encoder import Method, as_stored, choose_parts, usual_method
from bitlathe.quantisers.search import PANEL

_FLOOR: Final = 1e-3  # Of the mean of H's diagonal, added to all of it. It keeps H invertible.
_WORTH_THREADS: Final = 2048  # Columns.
_PIECE_ELEMENTS: Final = 1 << 23


class Compensation:
    """For one format, and one second moment of the inputs. Only the moment's lower triangle is read."""

    def __init__(
        self, moment: Array, format: Format, damping: float, threads: int, channels: Array | None = None
    ) -> None:
        """The diagonal grows by the share `damping`, so that the fit does not trust a small sample.

        With `channels`, the inputs will be multiplied by those, and so the stored columns are divided by them.
        """
        self.format, self.threads, count = format, threads, len(moment)
        self.channels = np.ones(count, np.float32) if channels is None else channels.astype(np.float32)
        work = _symmetric(moment)
        work[np.diag_indices(count)] *= 1 + damping
        block = format.rotation_block(count)
        for band in (slice(start, start + max(block, PANEL)) for start in range(0, count, max(block, PANEL))):
            rows = self._transformed(work[band]) * self.channels[band, None]  # In place, as it can take gigabytes.
            work[band] = rotated(rows.T, block).T
        self._mean = float(np.diag(work).mean(dtype=float)) or 1
        self.importance = np.diag(work) / np.float32(self._mean) + np.float32(_FLOOR)
        self.order = rounding_order(format.element, self.importance)
        with self._lapack_threads():
            self._factor = _cholesky(work, self.order[::-1], self._mean)

    def correction(self, cross: Array) -> Array:
        """The change of weights that best predicts some errors of the outputs, given `errors^T @ inputs`."""
        from scipy.linalg import cho_solve  # Slow to import.

        backwards, count = self.order[::-1], len(self.channels)
        padded = np.pad(self._transformed(cross), ((0, 0), (0, len(backwards) - count))).take(backwards, axis=1)
        with self._lapack_threads():
            solved = cho_solve((self._factor, True), padded.T, overwrite_b=True, check_finite=False).T
        change = solved.take(np.argsort(backwards)[:count], axis=1)
        return np.asarray(
            rotated(change, self.format.rotation_block(count), inverse=True) * (self.channels / self._mean)
        )

    def encode(self, values: Array, method: Method | None, name: str) -> Encoded:
        """Rows that share no scale are independent, so a large matrix goes in pieces."""
        together = self.format.rows_together((len(values), values.shape[1]))
        step = round_up(ceil_div(_PIECE_ELEMENTS, values.shape[1]), together)
        return concatenated([self._piece(values[at : at + step], method, name) for at in range(0, len(values), step)])

    def _piece(self, values: Array, method: Method | None, name: str) -> Encoded:
        format, diagonal = self.format, np.diag(self._factor)[::-1]
        stored = as_stored(np.divide(values, self.channels, dtype=np.float32), format, name)
        parts = choose_parts(stored, format, method or usual_method(format), name, self.importance)
        columns = Columns.of(stored, format, {role: decode(part) for role, part in parts.items()}, self.order)
        offsets = np.zeros_like(columns.weights)
        for panel, shares in self._panels():
            width = shares.shape[1]
            columns.round(panel.start, diagonal[panel] ** 2, Feedback(offsets[panel], shares[:width]), self.threads)
            if len(shares) > width:
                add_product(offsets[panel.stop :], shares[width:], columns.errors[panel], self.threads)
        return encoded_as(format, columns.result(), parts, values.shape[1])

    def _lapack_threads(self) -> AbstractContextManager[object]:
        return blas_threads(self.threads if len(self.order) >= _WORTH_THREADS else 1)

    def _panels(self) -> Iterator[tuple[slice, Array]]:
        """Each panel of columns, with the shares of its errors that it and all later columns take."""
        turned = self._factor[::-1, ::-1].T
        for start in range(0, len(turned), PANEL):
            yield slice(start, start + PANEL), turned[start:, start : start + PANEL] / np.diag(turned)[start:, None]

    def _transformed(self, rows: Array) -> Array:
        """Rows of inputs, as the stored weights meet them."""
        scaled = np.multiply(rows, self.channels, dtype=np.float32, order="C")
        return rotated(scaled, self.format.rotation_block(len(self.channels)))


def _symmetric(lower: Array) -> Array:
    whole = lower.astype(np.float32)
    for start in range(0, len(whole), PANEL):
        own, below = slice(start, start + PANEL), slice(start + PANEL, None)
        whole[own, own] = np.tril(whole[own, own]) + np.tril(whole[own, own], -1).T
        whole[own, below] = whole[below, own].T
    return whole


def _cholesky(moment: Array, order: Array, mean: float) -> Array:
    """The lower factor, in units of the `mean`. Where f32 is too coarse for it, the diagonal grows until it is not."""
    from scipy.linalg import lapack  # Slow to import.

    is_padding, floor = order >= len(moment), _FLOOR
    while True:
        work = np.empty((len(order), len(order)), np.float32)
        for start in range(0, len(order), PANEL):
            rows = moment.take(order[start : start + PANEL], axis=0, mode="clip")
            np.divide(rows.take(order, axis=1, mode="clip"), mean, out=work[start : start + PANEL])
        work[is_padding] = work[:, is_padding] = 0
        work[np.diag_indices(len(order))] += floor
        factor, failure = lapack.spotrf(work.T, lower=True, overwrite_a=True)
        if not failure:
            return np.asarray(factor)
        floor *= 10
