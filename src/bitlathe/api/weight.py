"""`quantize`, and the weight that it returns."""

from typing import Any

import numpy as np

from bitlathe.api.arrays import as_numpy, is_torch, like
from bitlathe.api.dlpack import gpu_of
from bitlathe.decode.packing import Packing, derive_packing, pack, unpack
from bitlathe.errors import ShapeError
from bitlathe.formats.codec import Array, decode
from bitlathe.formats.encoder import Method, checked_method, encode
from bitlathe.formats.format import Format
from bitlathe.formats.names import weight_format
from bitlathe.runtime.device import Device, DeviceArray, Stream
from bitlathe.runtime.memory import allocate
from bitlathe.targets.host import host


class Weight:
    """A matrix of [outputs, inputs] in some format. It is held once, packed for this machine. `quantize` makes one."""

    def __init__(self, values: Any, format: str | Format, method: Method | None = None) -> None:
        self._format, method = weight_format(format), checked_method(method)
        if gpu_of(values) is not None:  # The quantisers run on the CPU.
            values = values.cpu() if is_torch(values) else np.from_dlpack(values, device="cpu")
        matrix = as_numpy(values, "the weight")
        if matrix.ndim != 2:
            raise ShapeError(f"the weight has shape {matrix.shape}. It must be a matrix of [outputs, inputs].")
        self._kind = like(values, np.empty(0, np.float32))
        self._packing = derive_packing((matrix.shape[0], matrix.shape[1]), self._format, host())
        self._planes = {self._packing: _zero_planes(self._packing)}
        self._on_devices: dict[Device, tuple[DeviceArray, ...]] = {}
        for start, stop in self._packing.pieces():
            encoded = encode(matrix[start:stop], self._format, method)
            pack(self._planes[self._packing], encoded, self._packing, start)

    @property
    def shape(self) -> tuple[int, int]:
        return self._packing.shape

    @property
    def format(self) -> Format:
        return self._format

    @property
    def nbytes(self) -> int:
        """The size of the codes and scales, without the padding that makes whole tiles of them."""
        return self._format.nbytes(*self.shape)

    def dequantize(self) -> Any:
        """The exact values, in f32, as the kind of array that was quantised."""
        return like(self._kind, decode(unpack(self._planes[self._packing], self._packing)))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_on_devices": {}}  # A copy makes its own.

    def __repr__(self) -> str:
        return f"Weight(shape={self.shape}, format={self._format})"


def quantize(weight: Any, format: str | Format, *, method: Method | None = None) -> Weight:
    """Round a matrix of [outputs, inputs] to `format`, and pack it for `linear`.

    With `method="nearest"`, each block's scale follows from its range. "search" tries others, and keeps the one with
    the least error. It is the default below 8 bits, except for MX and NVFP4, which specify their scales.
    """
    return Weight(weight, format, method)


def packed_planes(weight: Weight, packing: Packing) -> tuple[Array, ...]:
    """Another target's packing is made from the same codes, the first time that it is wanted."""
    if packing not in weight._planes:
        weight._planes[packing] = _repacked(weight, packing)
    return weight._planes[packing]


def device_planes(weight: Weight, packing: Packing, device: Device, stream: Stream) -> tuple[DeviceArray, ...]:
    """They go to a GPU the first time that it needs them, and stay as long as the weight does."""
    if device not in weight._on_devices:
        planes = _repacked(weight, packing)
        with device.current(stream):
            weight._on_devices[device] = tuple(device.upload(plane, stream) for plane in planes)
            device.wait(stream)  # Any stream may use them next.
    return weight._on_devices[device]


def _repacked(weight: Weight, packing: Packing) -> tuple[Array, ...]:
    planes = _zero_planes(packing)
    pack(planes, unpack(weight._planes[weight._packing], weight._packing), packing)
    return planes


def _zero_planes(packing: Packing) -> tuple[Array, ...]:
    return tuple(allocate(plane.shape, plane.dtype.numpy, huge_pages=True) for plane in packing.planes)
