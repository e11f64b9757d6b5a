"""`quantize` and `from_codes`, and the weight that they return."""

import sys
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, Final
from weakref import WeakValueDictionary

import numpy as np

from bitlathe.backends.registry import backend_for
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.packing import Packing, unpack
from bitlathe.errors import ShapeError
from bitlathe.formats.codec import Array, Encoded, check_codes, decode
from bitlathe.formats.elements import whole
from bitlathe.formats.format import Format
from bitlathe.formats.given import given_matrix
from bitlathe.formats.names import weight_format
from bitlathe.frontends.arrays import as_numpy, is_torch, like
from bitlathe.frontends.dlpack import gpu_of
from bitlathe.frontends.under_torch import known, opaque
from bitlathe.ir.expr import Buffer, round_up
from bitlathe.progress import side_by_side
from bitlathe.quantisers.encoder import Method, checked_method, encode
from bitlathe.quantisers.packer import pack
from bitlathe.runtime.device import Device, DeviceArray, Stream
from bitlathe.runtime.memory import ALIGNMENT, address, allocate
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import host
from bitlathe.targets.nvidia import Gpu

BY_ADDRESS: Final = WeakValueDictionary[int, "Weight"]()
_key_of: Final = lru_cache(maxsize=1024)(known)  # Weights that are packed alike share compiled graphs.


class Weight:
    """A matrix of [outputs, inputs] in some format. It is held once, packed for this machine. `quantize` makes one."""

    def __init__(self, values: Any, format: str | Format, method: Method | None = None) -> None:
        chosen, method = weight_format(format), checked_method(method)
        values = _on_cpu(values)
        matrix = as_numpy(values, "the weight")
        if matrix.ndim != 2:
            raise ShapeError(f"the weight has shape {matrix.shape}. It must be a matrix of [outputs, inputs].")
        packing = backend_for(host()).packing((matrix.shape[0], matrix.shape[1]), chosen)
        packed = packed_bytes(packing, lambda start, stop: encode(matrix[start:stop], chosen, method))
        self._hold(packed, packing, like(values, np.empty(0, np.float32)))

    def _hold(self, packed: Array, packing: Packing, kind: Any) -> None:
        self._packed, self._packing, self._kind, self._key = packed, packing, kind, _key_of(packing)
        self._calls: dict[Hashable, Any] = {}  # The calls that `linear` can repeat.
        self._tensor: Any = None  # Its bytes, as PyTorch's operators take them.
        BY_ADDRESS[address(packed)] = self
        if "torch" in sys.modules:
            lend_to_torch(self)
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
        return {"packed": self._packed, "packing": self._packing, "kind": self._kind}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._hold(**state)

    def __repr__(self) -> str:
        return f"Weight(shape={self.shape}, format={self.format})"


@opaque
def quantize(weight: Any, format: str | Format, *, method: Method | None = None) -> Weight:
    """Round a matrix of [outputs, inputs] to `format`, and pack it for `linear`.

    With `method="nearest"`, each block's scale follows from its range. "search" tries others, and keeps the one with
    the least error. It is the default below 8 bits, except for MX and NVFP4, which specify their scales.
    """
    return Weight(weight, format, method)


@opaque
def from_codes(codes: Any, format: str | Format, *, columns: int | None = None, **parts: Any) -> Weight:
    """A weight of [outputs, inputs] from your own codes, with its `scale` and any `zero`, `minimum` or `table`.

    Nothing is rounded: what the format cannot hold exactly is refused. An `Int`'s codes are its integers. A part that
    has parts itself is a dict, such as `scale={"codes": ..., "scale": ...}`. `columns` is needed only if the last
    code of a row reaches past its end.
    """

    def read(given: Any, name: str) -> Any:
        if isinstance(given, Mapping):
            return {role: read(each, role) for role, each in given.items()}
        return as_numpy(_on_cpu(given), name)

    chosen, given = weight_format(format), read({"codes": codes, **parts}, "")
    if np.ndim(given["codes"]) != 2:
        raise ShapeError(
            f"the codes have shape {np.shape(given['codes'])}. They must be a matrix, with a row for each output."
        )
    rows, count = given["codes"].shape
    shape = rows, count * chosen.element.size if columns is None else whole(columns, "columns")
    encoded, packing = (
        check_codes(given_matrix(chosen, given, shape), "the weight"),
        backend_for(host()).packing(shape, chosen),
    )
    weight = weight_over(packed_bytes(packing, encoded.rows), packing)
    weight._kind = like(_on_cpu(codes), np.empty(0, np.float32))
    return weight


def _on_cpu(values: Any) -> Any:
    """An array in the host's memory, where the quantisers and the packer run."""
    if gpu_of(values) is None:
        return values
    return values.cpu() if is_torch(values) else np.from_dlpack(values, device="cpu")


def lend_to_torch(weight: Weight) -> None:
    with (torch := sys.modules["torch"]).inference_mode(False):
        weight._tensor = torch.from_numpy(weight._packed)


def packed_bytes(packing: Packing, rows: Callable[[int, int], Encoded]) -> Array:
    """All the planes of a weight in one array. `rows` gives its codes from one row up to another."""
    packed = allocate((packed_length(packing),), np.uint8, huge_pages=True)

    def fill(start: int, stop: int) -> None:
        pack(_planes_in(packed, packing), rows(start, stop), packing, start)

    side_by_side([partial(fill, *piece) for piece in packing.pieces()], thread_count(None))
    return packed


def packed_length(packing: Packing) -> int:
    return _offsets(packing)[-1]


def weight_over(packed: Array, packing: Packing) -> Weight:
    """A weight that reads what `packed_bytes` gave, in place."""
    weight = Weight.__new__(Weight)
    weight._hold(packed, packing, None)
    return weight


def codes_of(weight: Weight) -> Encoded:
    return unpack(weight._planes[weight._packing], weight._packing)


def packed_planes(weight: Weight, packing: Packing) -> tuple[Array, ...]:
    """Another target's packing is made from the same codes, the first time that it is wanted."""
    if packing not in weight._planes:
        # If threads race, the first one's planes must stay: a remembered call holds their addresses.
        weight._planes.setdefault(packing, _repacked(weight, packing))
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
    """A weight's planes on a GPU. They are uploaded at their first use, and stay as long as the weight does."""
    if device not in weight._on_devices:
        planes = _repacked(weight, packing)
        with device.current(stream):
            uploaded = tuple(device.upload(plane, stream) for plane in planes)
            weight._on_devices.setdefault(device, uploaded)  # As in `packed_planes`, the first thread's stay.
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
