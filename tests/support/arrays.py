"""Arrays to test with."""

import ctypes
import mmap

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def guarded(array):
    """A copy that ends where an unreadable page begins, so that an overrun is a crash."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    raw = np.frombuffer(mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE), np.uint8)
    end = pages * mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, raw, end - array.nbytes)
    copy[...] = array
    return copy
