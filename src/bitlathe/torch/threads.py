"""Running on PyTorch's own threads."""

import ctypes
import os
from functools import cache
from typing import Final

import torch

from bitlathe.runtime.pool import MOST_THREADS, OpenMp, lender

_PROCESS: Final = os.getpid()  # In a forked child, OpenMP would wait for ever for its parent's threads.


class pytorch_threads:
    """A context in which programs run on PyTorch's OpenMP threads. Entering it gives their number."""

    def __enter__(self) -> int:
        self._previous = lender.set(_open_mp() if os.getpid() == _PROCESS else None)
        return int(min(torch.get_num_threads(), MOST_THREADS))

    def __exit__(self, *_: object) -> None:
        lender.reset(self._previous)


@cache
def _open_mp() -> OpenMp | None:
    """The entry points of the OpenMP runtime that PyTorch loads. GNU's, LLVM's and Intel's all have these two."""
    functions = [getattr(ctypes.CDLL(None), name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions if function]
    return OpenMp(*addresses) if len(addresses) == 2 and torch.backends.openmp.is_available() else None
