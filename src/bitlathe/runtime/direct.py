"""Calling one kernel with no graph around it, for the kernels that the compiler's own tools need."""

import threading
from collections.abc import Sequence

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.runtime.loader import NativeKernel
from bitlathe.runtime.memory import address
from bitlathe.runtime.pool import Pool, shared_pool

_own = threading.local()


def call(kernel: NativeKernel, arguments: Sequence[Array | int], threads: int) -> None:
    """Arrays must be contiguous and aligned. Calls on one thread each have a pool, and so can run side by side."""
    words = np.array([each if isinstance(each, int) else address(each) for each in arguments], np.int64)
    table = np.array([[kernel.run, kernel.tasks, address(words), True]], np.int64)
    if threads == 1 and not hasattr(_own, "pool"):
        _own.pool = Pool(1)
    (shared_pool(threads) if threads > 1 else _own.pool).run(address(table), len(table), kernel.scratch_bytes)
