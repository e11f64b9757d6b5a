"""Reading any rows of several stored matrices as one matrix."""

from collections.abc import Mapping

import numpy as np

from bitlathe.checkpoints.stored import Stored
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.rows import concatenated, take_rows


def read_rows(matrices: Mapping[int, Stored], rows: Array) -> Encoded:
    """Some `rows` of matrices of one format, each of which is given under the number of its first row, in order.

    Only the rows that are wanted are read, with those that share a scale with them.
    """
    wanted, places = np.unique(rows, return_inverse=True)
    pieces = list[Encoded]()
    for first, matrix in matrices.items():
        own, unit = wanted[(wanted >= first) & (wanted < first + matrix.shape[0])] - first, matrix.rows_together
        for run in np.split(own, np.flatnonzero(np.diff(own // unit) > 1) + 1) if own.size else ():
            start, stop = int(run[0]) // unit * unit, min((int(run[-1]) // unit + 1) * unit, matrix.shape[0])
            pieces.append(take_rows(matrix.read(start, stop), run - start))
    return take_rows(concatenated(pieces), places)
