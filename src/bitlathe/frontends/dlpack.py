"""Where an array lies on a GPU, read from its DLPack capsule."""

import ctypes
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from bitlathe.errors import BitlatheError
from bitlathe.ir.types import DType, Kind
from bitlathe.runtime.device import DeviceArray, Stream
from bitlathe.runtime.sizes import row_major_strides

_ON_A_GPU: Final = (2, 13)  # DLPack's kinds of device: CUDA's memory, and its managed memory.
_CODES: Final = {Kind.INT: 0, Kind.UINT: 1, Kind.FLOAT: 2, Kind.BFLOAT: 4, Kind.BOOL: 6, Kind.E4M3: 10, Kind.E5M2: 12}
_DEFAULT_STREAM: Final = 1  # DLPack's number for the one that the driver calls 0.
GPU_ALIGNMENT: Final = 16  # The bytes of a GPU's widest load. Code for row-major arrays counts on it.
SAME_STREAM: Final = -1  # For an array that is used on the stream where its library is working, and needs no event.


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_opened: Final = ctypes.PYFUNCTYPE(ctypes.POINTER(Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that holds an array, or None if it is not on one."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    try:
        kind, number = value.__dlpack_device__()
    except ValueError:  # It is on a device that DLPack has no name for, which `as_numpy` will say.
        return None
    return int(number) if kind in _ON_A_GPU else None


def on_gpu(value: Any, name: str, stream: Stream, types: Mapping[str, DType]) -> DeviceArray:
    """The address and layout of an array on a GPU, made ready on `stream`. Its capsule still owns the memory."""
    try:
        capsule = value.__dlpack__(stream=stream or _DEFAULT_STREAM)
    except (BufferError, RuntimeError, TypeError) as error:
        raise BitlatheError(f"{name} cannot be read through DLPack: {error}") from error
    tensor = _opened(capsule, b"dltensor").contents
    known = {(_CODES[dtype.kind], 8 * dtype.nbytes, 1): dtype for dtype in types.values()}
    if not (dtype := known.get((tensor.code, tensor.bits, tensor.lanes))):
        raise BitlatheError(f"{name} holds {value.dtype}. On a GPU, convert it to float32, float16 or bfloat16.")
    shape = tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else row_major_strides(shape)
    # CuPy divides a negative stride as if it had no sign, which wrapping undoes.
    strides = tuple(ctypes.c_int64(step * dtype.nbytes).value for step in steps)
    return DeviceArray(tensor.data + tensor.byte_offset, shape, strides, dtype.numpy, capsule)
