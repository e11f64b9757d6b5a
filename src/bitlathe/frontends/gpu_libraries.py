"""The libraries whose arrays on a GPU are known beyond DLPack: their current streams, and their arrays' addresses."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Final

import numpy as np

from bitlathe.frontends.arrays import is_torch, type_name
from bitlathe.runtime.device import Stream


class GpuLibrary(ABC):
    @abstractmethod
    def stream(self, gpu: int) -> Stream:
        """The stream on which it is working."""

    @abstractmethod
    def new(self, example: Any, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool) -> Any:
        """A row-major array from its own pool, on the device of the `example`."""

    @abstractmethod
    def new_like(self, example: Any, shape: tuple[int, ...]) -> Any:
        """An uninitialised row-major array of the type of the `example`, on its device."""

    @abstractmethod
    def form(self, array: Any) -> Hashable | None:
        """All that decides how an array is read, besides its address. None if it is no plain array of this library."""

    @abstractmethod
    def address(self, array: Any) -> int: ...


class _Torch(GpuLibrary):
    def stream(self, gpu: int) -> Stream:
        """As Inductor and Triton find it. `torch.cuda.current_stream` builds an object, which takes microseconds."""
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu))

    def new(self, example: Any, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool) -> Any:
        torch = sys.modules["torch"]
        make = torch.zeros if zeroed else torch.empty
        return make(shape, dtype=getattr(torch, type_name(dtype)), device=example.device)

    def new_like(self, example: Any, shape: tuple[int, ...]) -> Any:
        return example.new_empty(shape)

    def form(self, array: Any) -> Hashable | None:
        torch = sys.modules["torch"]
        if type(array) not in (torch.Tensor, torch.nn.Parameter) or not torch._C._has_storage(array):
            return None
        return array.shape, array.stride(), array.dtype, array.device, array.is_neg()

    def address(self, array: Any) -> int:
        return int(array.data_ptr())


class _CuPy(GpuLibrary):
    def stream(self, gpu: int) -> Stream:
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)

    def new(self, example: Any, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool) -> Any:
        cupy = sys.modules["cupy"]
        with example.device:
            return (cupy.zeros if zeroed else cupy.empty)(shape, dtype)

    def new_like(self, example: Any, shape: tuple[int, ...]) -> Any:
        return self.new(example, shape, example.dtype, zeroed=False)

    def form(self, array: Any) -> Hashable | None:
        is_plain = type(array) is sys.modules["cupy"].ndarray
        return (array.shape, array.strides, array.dtype, array.data.device_id) if is_plain else None

    def address(self, array: Any) -> int:
        return int(array.data.ptr)


TORCH: Final = _Torch()
_CUPY: Final = _CuPy()


def library_of(value: Any) -> GpuLibrary | None:
    if is_torch(value):
        return TORCH
    return _CUPY if "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray) else None
