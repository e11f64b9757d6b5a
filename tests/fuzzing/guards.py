"""Memory that lies against unreadable pages, so that an access beyond it is a crash."""

import ctypes
import mmap
from contextlib import ExitStack, contextmanager
from functools import cache
from math import prod
from unittest import mock

import numpy as np

from bitlathe.backends.cpu.program import CpuProgram
from bitlathe.runtime.pool import Pool
from bitlathe.runtime.sizes import NO_SIZES, shape_of, sizes_of

POISON = 0xFF  # NaN in every float.
_GUARD_BYTES = 16 * mmap.PAGESIZE
_libc = ctypes.CDLL(None)


class Guards:
    """Every array ends where unreadable pages begin, or else every array starts where they end."""

    def __init__(self, at_end):
        self.at_end = at_end

    def bytes(self, size, fill=POISON):
        inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        raw = np.frombuffer(mmap.mmap(-1, inner + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
        for offset in (0, _GUARD_BYTES + inner):
            assert _libc.mprotect(ctypes.c_void_p(raw.ctypes.data + offset), ctypes.c_size_t(_GUARD_BYTES), 0) == 0
        raw[_GUARD_BYTES : _GUARD_BYTES + inner] = fill
        return self._part(raw, _GUARD_BYTES, inner, size)

    def empty(self, shape, dtype, fill=POISON):
        return np.ndarray(shape, dtype, self.bytes(prod(shape) * np.dtype(dtype).itemsize, fill))

    def zeros(self, shape, dtype, huge_pages=False):
        return self.empty(shape, dtype, 0)

    def copy(self, array):
        """With the same strides. What lies between its elements is poison."""
        reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
        size = sum(map(abs, reaches)) + array.itemsize if array.size else 0
        first = -sum(reach for reach in reaches if reach < 0) if array.size else 0
        copy = np.ndarray(array.shape, array.dtype, self.bytes(size if array.size else 1), first, array.strides)
        copy[...] = array
        return copy

    def region(self, buffers, sizes):
        """Temporaries that share memory all touch the same guard."""
        shapes = {buffer: shape_of(buffer, sizes) for buffer in buffers}
        lengths = {buffer: prod(shape) * buffer.dtype.nbytes for buffer, shape in shapes.items()}
        memory = self.bytes(lengths[buffers[0]])
        assert max(lengths.values()) == len(memory), "a region's first buffer is not its largest"
        return {
            b: np.ndarray(shapes[b], b.dtype.numpy, self._part(memory, 0, len(memory), lengths[b])) for b in buffers
        }

    def _part(self, memory, start, length, size):
        start += (length - size) * self.at_end
        return np.ndarray(size, np.uint8, memory, start)


@contextmanager
def guarding(guards):
    """What the runtime itself allocates is guarded too: temporaries, packed constants, and the threads' scratch."""

    class GuardedProgram(CpuProgram):
        def __init__(self, waves, regions, repeats):
            super().__init__(waves, (), repeats)
            self.regions = regions

        def prepared(self, arrays, threads, sizes=NO_SIZES):
            known, arrays = sizes_of(arrays, sizes), dict(arrays)
            for region in self.regions:
                arrays |= guards.region(region, known)
            self.latest = arrays  # The call has only their addresses.
            return super().prepared(arrays, threads, sizes)

    def for_pool(shape, dtype, huge_pages=False):
        return guards.empty(shape, dtype, POISON if dtype == np.uint8 else 0)

    @cache
    def own_pool(threads):
        """A shared one would keep an earlier case's larger scratch."""
        pool = Pool(threads)
        pool.start()
        stack.callback(pool.stop)
        return pool

    replacements = {
        "backends.cpu.backend.CpuProgram": GuardedProgram,
        "backends.preparation.allocate": guards.zeros,
        "backends.cpu.program.allocate": guards.zeros,
        "backends.cpu.program.shared_pool": own_pool,
        "runtime.pool.allocate": for_pool,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(f"bitlathe.{name}", replacement))
        yield
