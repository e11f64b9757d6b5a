"""`quantize`, and the weight that it returns."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from bitlathe.backends.registry import backend_for
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.packing import Packing, pack, unpack
from bitlathe.errors import ShapeError
from bitlathe.formats.codec import Array, Encoded, decode
from bitlathe.formats.encoder import Method, checked_method, encode
from bitlathe.formats.format import Format
from bitlathe.formats.names import weight_format
from bitlathe.frontends.arrays import as_numpy, is_torch, like
from bitlathe.frontends.dlpack import gpu_of
from bitlathe.frontends.under_torch import opaque
from bitlathe.ir.expr import Buffer, round_up
from bitlathe.runtime.device import Device, DeviceArray, Stream
from bitlathe.runtime.memory import ALIGNMENT, allocate
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import host
from bitlathe.targets.nvidia import Gpu


class Weight:
    """A matrix of [outputs, inputs] in some format. It is held once, packed for this machine. `quantize` makes one."""

    def __init__(self, values: Any, format: str | Format, method: Method | None = None) -> None:
        chosen, method = weight_format(format), checked_method(method)
        if gpu_of(values) is not None:  # The quantisers run on the CPU.
            values = values.cpu() if is_torch(values) else np.from_dlpack(values, device="cpu")
        matrix = as_numpy(values, "the weight")
        if matrix.ndim != 2:
            raise ShapeError(f"the weight has shape {matrix.shape}. It must be a matrix of [outputs, inputs].")
        packing = backend_for(host()).packing((matrix.shape[0], matrix.shape[1]), chosen)
        packed = packed_bytes(packing, lambda start, stop: encode(matrix[start:stop], chosen, method))
        self._hold(packed, packing, like(values, np.empty(0, np.float32)))

    def _hold(self, packed: Array, packing: Packing, kind: Any) -> None:
        self._packing, self._kind = packing, kind
        self._planes = {packing: _planes_in(packed, packing)}
        self._on_devices: dict[Device, tuple[DeviceArray, ...]] = {}
        self._peak_range: tuple[float, float] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self._packing.shape

    @property
    def format(self) -> Format:
        return self._packing.format

    @property
    def nbytes(self) -> int:
        """The size of the codes and scales, without the padding that makes whole tiles of them."""
        return self.format.nbytes(*self.shape)

    def dequantize(self) -> Any:
        """The exact values, in f32, as the kind of array that was quantised."""
        return like(self._kind, decode(codes_of(self)))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_on_devices": {}}  # A copy makes its own.

    def __repr__(self) -> str:
        return f"Weight(shape={self.shape}, format={self.format})"


@opaque
def quantize(weight: Any, format: str | Format, *, method: Method | None = None) -> Weight:
    """Round a matrix of [outputs, inputs] to `format`, and pack it for `linear`.

    With `method="nearest"`, each block's scale follows from its range. "search" tries others, and keeps the one with
    the least error. It is the default below 8 bits, except for MX and NVFP4, which specify their scales.
    """
    return Weight(weight, format, method)


def packed_bytes(packing: Packing, rows: Callable[[int, int], Encoded]) -> Array:
    """All the planes of a weight in one array. `rows` gives its codes from one row up to another."""
    packed = allocate((packed_length(packing),), np.uint8, huge_pages=True)
    for start, stop in packing.pieces():
        pack(_planes_in(packed, packing), rows(start, stop), packing, start)
    return packed


def packed_length(packing: Packing) -> int:
    return _offsets(packing)[-1]


def weight_over(packed: Array, packing: Packing) -> Weight:
    """It reads what `packed_bytes` gave, in place."""
    weight = Weight.__new__(Weight)
    weight._hold(packed, packing, None)
    return weight


def codes_of(weight: Weight) -> Encoded:
    return unpack(weight._planes[weight._packing], weight._packing)


def packed_planes(weight: Weight, packing: Packing) -> tuple[Array, ...]:
    """Another target's packing is made from the same codes, the first time that it is wanted."""
    if packing not in weight._planes:
        weight._planes[packing] = _repacked(weight, packing)
    return weight._planes[packing]


def planes_of(weight: Weight, decoder: Decoder, target: Cpu | Gpu, stream: Stream) -> dict[Buffer, Array | DeviceArray]:
    device, packing = backend_for(target).device, decoder.packing
    planes = _device_planes(weight, packing, device, stream) if device else packed_planes(weight, packing)
    return dict(zip(decoder.planes, planes, strict=True))


def peak_range(weight: Weight) -> tuple[float, float]:
    """The least and the greatest of its rows' largest magnitudes, leaving out rows of zeros. It is worked out once."""
    if weight._peak_range is None:
        codes, pieces = codes_of(weight), weight._packing.pieces()
        peaks = [np.abs(decode(codes.rows(*piece))).max(axis=1, initial=0) for piece in pieces]
        every = np.concatenate([[0.0], *peaks])
        weight._peak_range = float(every.min(where=every > 0, initial=np.inf)), float(every.max())
    return weight._peak_range


def _device_planes(weight: Weight, packing: Packing, device: Device, stream: Stream) -> tuple[DeviceArray, ...]:
    """They go to a GPU the first time that it needs them, and stay as long as the weight does."""
    if device not in weight._on_devices:
        planes = _repacked(weight, packing)
        with device.current(stream):
            weight._on_devices[device] = tuple(device.upload(plane, stream) for plane in planes)
            device.wait(stream)  # Any stream may use them next.
    return weight._on_devices[device]


def _repacked(weight: Weight, packing: Packing) -> tuple[Array, ...]:
    return _planes_in(packed_bytes(packing, codes_of(weight).rows), packing)


def _offsets(packing: Packing) -> list[int]:
    """Where each plane starts, and where the last ends."""
    sizes = (plane.shape[0] * plane.shape[1] * plane.block_bytes for plane in packing.planes)
    return [*accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0)]


def _planes_in(packed: Array, packing: Packing) -> tuple[Array, ...]:
    places = zip(packing.planes, _offsets(packing), strict=False)
    return tuple(np.ndarray(plane.shape, plane.dtype.numpy, packed, offset) for plane, offset in places)
