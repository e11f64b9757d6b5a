"""A large weight on a GPU, made of a small one's packed strips, since quantising it whole would take many minutes."""

import copy
import math

import numpy as np
from numpy.typing import NDArray

from bitlathe.api.weight import Weight, packed_planes
from bitlathe.decode.packing import derive_packing
from bitlathe.runtime.device import Allocation, DeviceArray
from bitlathe.runtime.gpu_program import device_of
from bitlathe.targets.nvidia import Gpu


def enlarged(sample: Weight, outputs: int, gpu: Gpu) -> tuple[Weight, NDArray[np.int64]]:
    """A weight that only `linear` on this GPU can use, and the row of the sample that each of its rows is."""
    small, large = (derive_packing((n, sample.shape[1]), sample.format, gpu) for n in (sample.shape[0], outputs))
    height = math.lcm(*(plane.covers[0] for plane in large.planes))
    assert sample.shape[0] % height == outputs % height == 0, f"the rows of {sample.format} go in groups of {height}"
    # In no order, so that a kernel which reads the wrong strip gives a wrong result.
    picks = np.random.default_rng(0).permutation(outputs // height) % (sample.shape[0] // height)

    device, planes = device_of(gpu), []
    with device.current(0):
        for source, plane in zip(packed_planes(sample, small), large.planes, strict=True):
            pieces = source.reshape(sample.shape[0] // height, -1)
            assert plane.shape == (len(source) * outputs // sample.shape[0], *source.shape[1:])
            memory, nbytes = Allocation(device, len(picks) * pieces[0].nbytes), pieces[0].nbytes
            for place, pick in enumerate(picks):
                device.write(memory.address + place * nbytes, pieces[pick].ctypes.data, nbytes, 0)
            strides = tuple(math.prod(plane.shape[axis + 1 :]) * source.itemsize for axis in range(source.ndim))
            planes.append(DeviceArray(memory.address, plane.shape, strides, source.dtype, memory))
        device.wait(0)

    weight = copy.copy(sample)
    weight._packing, weight._planes, weight._on_devices = large, {}, {device: tuple(planes)}
    return weight, (picks[:, None] * height + np.arange(height)).reshape(-1)
