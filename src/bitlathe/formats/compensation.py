"""Quantising with calibration data, in the manner of GPTQ (Frantar and others, 2022).

A layer's error is `(W - Q) H (W - Q)^T`, where H is the second moment of its inputs. Columns are rounded one by one,
and those still to come move to make up for each one's error. Scales are chosen beforehand, so the columns can be
taken in the order of their importance, and yet are stored in their own.
"""

from typing import Final

import numpy as np

from bitlathe.formats.codec import Array, Encoded, decode
from bitlathe.formats.elements import code_values
from bitlathe.formats.encoder import Method, choose_parts, rescaled, unscaled, usual_method
from bitlathe.formats.format import Format
from bitlathe.formats.rounding import nearest_codes

_DAMPING: Final = 0.01  # Of the mean of H's diagonal. It keeps H invertible, and the fit from trusting a small sample.
_BATCH: Final = 64  # Columns whose errors reach the later ones together, in one matrix product.
_CHUNK_ELEMENTS: Final = 1 << 22


class Compensation:
    """GPTQ's error compensation for the matrices that share one input, given its second moment (the Hessian)."""

    def __init__(self, moment: Array) -> None:
        from scipy.linalg import cholesky, lapack  # Slow to import.

        mean = float(np.diag(moment).mean(dtype=float)) or 1
        self.importance = (np.diag(moment) / mean + _DAMPING).astype(np.float32)
        self.order = np.argsort(-self.importance, kind="stable")
        # The upper Cholesky factor of the inverse is the inverse of the lower one, taken in the opposite order. The
        # matrix can take gigabytes, so each step overwrites it.
        backwards = self.order[::-1]
        work = moment[np.ix_(backwards, backwards)].astype(float, copy=False).T
        work /= mean
        work[np.diag_indices(len(work))] += _DAMPING
        work = lapack.dtrtri(cholesky(work, lower=True, overwrite_a=True), lower=True, overwrite_c=True)[0]
        work /= np.diag(work).copy()[:, None]
        self.shares = work[::-1, ::-1].astype(np.float32, order="C")  # Of a column's error, for each later one.

    def encode(self, values: Array, format: Format, method: Method | None, name: str) -> Encoded:
        """Quantise a matrix. Rows are independent, so any that share no scale with the others can be given alone."""
        rows, columns = shape = len(values), values.shape[1]
        parts = choose_parts(values, format, method or usual_method(format), name, self.importance)
        decoded, (height, width) = {role: decode(part) for role, part in parts.items()}, format.block(shape)
        codes, step = np.empty(shape, np.uint8), max(_CHUNK_ELEMENTS // columns, 1)
        for chunk in (slice(start, start + step) for start in range(0, rows, step)):
            blocks = np.ix_(self.order // width, np.arange(rows)[chunk] // height)
            by_column = {role: part.T[blocks] for role, part in decoded.items()}
            codes[chunk, self.order] = self._round(values[chunk].T[self.order].astype(np.float32), by_column, format).T
        return Encoded(format, codes, **parts)

    def _round(self, columns: Array, shared: dict[str, Array], format: Format) -> Array:
        codes, levels = np.empty(columns.shape, np.uint8), code_values(format.element)
        for start in range(0, len(columns), _BATCH):
            stop = min(start + _BATCH, len(columns))
            errors = np.empty_like(columns[start:stop])
            for at in range(start, stop):
                wanted = columns[at] - self.shares[start:at, at] @ errors[: at - start]
                own = {role: part[at] for role, part in shared.items()}
                codes[at] = nearest_codes(unscaled(wanted, own), format.element)
                errors[at - start] = wanted - rescaled(levels[codes[at]], own)
            columns[stop:] -= self.shares[start:stop, stop:].T @ errors
        return codes
