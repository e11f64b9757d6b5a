"""Running on PyTorch's own threads."""

import ctypes
import multiprocessing
import os
import sys
from functools import cache
from typing import Final

from bitlathe.runtime.pool import MOST_THREADS, OpenMp, lender

_PROCESS: Final = os.getpid()  # In a forked child, OpenMP would wait for ever for its parent's threads.


class pytorch_threads:
    """A context in which programs run on PyTorch's OpenMP threads. Entering it gives their number."""

    def __enter__(self) -> int:
        self._previous = lender.set(_runtime())
        return int(min(sys.modules["torch"].get_num_threads(), MOST_THREADS))

    def __exit__(self, *_: object) -> None:
        lender.reset(self._previous)


def runtime_with(threads: int) -> OpenMp | None:
    """PyTorch's OpenMP runtime, if it has so many threads. They spin between operators, and would starve our own."""
    is_safe = multiprocessing.parent_process() is None  # A worker may have been forked before it imported this.
    return _runtime() if is_safe and sys.modules["torch"].get_num_threads() == threads else None


def _runtime() -> OpenMp | None:
    return _open_mp() if os.getpid() == _PROCESS else None


@cache
def _open_mp() -> OpenMp | None:
    """The entry points of the OpenMP runtime that PyTorch loads. GNU's, LLVM's and Intel's all have these two."""
    functions = [getattr(ctypes.CDLL(None), name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions if function]
    return OpenMp(*addresses) if len(addresses) == 2 and sys.modules["torch"].backends.openmp.is_available() else None
