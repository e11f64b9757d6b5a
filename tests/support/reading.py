"""Reading checkpoints through the reference decoder, with no compiler."""

import numpy as np

from bitlathe.checkpoints.locate import locate
from bitlathe.formats.codec import decode
from bitlathe.formats.names import weight_format
from bitlathe.progress import silent


def opened(model):
    return locate(model, lambda checkpoint: None, silent)


def values(stored):
    """In the model's order of columns. It is read in pieces of an awkward size, and at once, which must agree."""
    assert stored.format == weight_format(stored.format)
    rows, columns = (1, *stored.shape)[-2:]
    step = 3 * stored.format.rows_together((rows, columns))
    whole = decode(stored.read(0, rows))
    pieces = [decode(stored.read(start, min(start + step, rows))) for start in range(0, rows, step)]
    assert_same_bits(np.concatenate(pieces), whole)
    return (whole[:, np.argsort(stored.order())] if stored.order else whole).reshape(stored.shape)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype == np.float32
    np.testing.assert_array_equal(actual.view(np.uint32), np.ascontiguousarray(expected).view(np.uint32))
