"""Running PTX on NumPy arrays, and wrapping a few lines of it in a kernel."""

from contextlib import contextmanager

import numpy as np
import pytest

from bitlathe.sim.ptx import EmulationError, Memory, launch, parse


def upload(memory, array):
    address = memory.allocate(array.nbytes)
    memory.write(address, array)
    return address


def download(memory, address, shape, dtype):
    return memory.read(address, np.empty(shape, dtype).nbytes).view(dtype).reshape(shape)


@contextmanager
def faults(kind, match=None):
    with pytest.raises(EmulationError, match=match) as caught:
        yield caught
    assert caught.value.kind is kind, str(caught.value)


def kernel(body, target="sm_90a", declarations=""):
    """In `body`, %t is the thread, %data a buffer, %mine its word %t, %base shared memory and %own its word %t."""
    return f"""
        .version 8.0
        .target {target}
        .address_size 64
        .extern .shared .align 1024 .b8 pool[];
        {declarations}
        .visible .entry test(.param .u64 data) {{
        .reg .pred %p<8>;
        .reg .b16 %h<8>;
        .reg .b32 %r<160>, %t, %base, %own;
        .reg .b64 %d<8>, %data, %mine;
        mov.u32 %t, %tid.x;
        ld.param.u64 %data, [data];
        mad.wide.u32 %mine, %t, 4, %data;
        mov.u32 %base, pool;
        mad.lo.u32 %own, %t, 4, %base;
        {body}
        }}"""


def run(body, threads=64, data=None, blocks=1, shared_bytes=16384, overlaps=False, **options):
    """The buffer after the kernel, and the counters."""
    data = np.zeros(threads, np.uint32) if data is None else data
    memory = Memory()
    address = upload(memory, data)
    module = parse(kernel(body, **options))
    counters = launch(module, "test", memory, blocks, threads, [address], shared_bytes, overlaps=overlaps)
    return download(memory, address, data.shape, data.dtype), counters
