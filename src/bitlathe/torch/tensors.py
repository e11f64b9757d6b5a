"""Tensors as the arrays that native code takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bitlathe.formats.codec import Array
from bitlathe.runtime.device import DeviceArray
from bitlathe.torch.values import DTYPES

_GPU_ALIGNMENT = 16  # Of its widest load.


class Unreadable(Exception):
    """A tensor is not what tracing said that it would be, and no copy can mend that."""


@dataclass(frozen=True, slots=True)
class Form:
    """What tracing promised of a tensor, at the sizes of one call."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def new(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def conformed(self, tensor: torch.Tensor) -> torch.Tensor:
        """An operator's real kernel may choose other strides than the one that traced it."""
        if tensor.shape != self.shape or tensor.dtype != self.dtype or tensor.device != self.device:
            raise Unreadable
        if 0 in self.shape:
            return tensor
        if not (address := tensor.data_ptr()):
            raise Unreadable
        steps = zip(tensor.stride(), self.strides, self.shape, strict=True)
        in_order = tensor.stride() == self.strides or all(have == want or extent == 1 for have, want, extent in steps)
        if in_order and not address % (_GPU_ALIGNMENT if tensor.is_cuda else self.dtype.itemsize):
            return tensor
        if torch._debug_has_internal_overlap(copy := self.new()) == 1:
            raise Unreadable
        return copy.copy_(tensor.detach())

    def array(self, tensor: torch.Tensor) -> Array | DeviceArray:
        """It does not keep the tensor alive. `Tensor.numpy` would, and would forbid resizing it for ever after."""
        dtype = DTYPES[self.dtype].numpy
        strides = tuple(stride * dtype.itemsize for stride in self.strides)
        if tensor.is_cuda:
            return DeviceArray(tensor.data_ptr(), self.shape, strides, dtype, None)
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        place = {"data": (tensor.data_ptr(), False), "shape": self.shape, "strides": strides, "version": 3}
        return np.asarray(_Borrowed(place | {"typestr": f"<u{dtype.itemsize}"})).view(dtype)


@dataclass(frozen=True, slots=True)
class _Borrowed:
    __array_interface__: dict[str, Any]
