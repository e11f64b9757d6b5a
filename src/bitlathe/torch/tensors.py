"""Tensors as the arrays that native code takes."""

import ctypes
import mmap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import torch

from bitlathe.formats.codec import Array
from bitlathe.frontends.dlpack import GPU_ALIGNMENT
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.runtime.device import DeviceArray
from bitlathe.runtime.sizes import evaluate
from bitlathe.torch.values import DTYPES, Symbols

_HUGE_FROM: Final = 4 << 20
_libc: Final = ctypes.CDLL(None)


class Unreadable(Exception):
    """A tensor is not what tracing said that it would be, and no copy can mend that."""


@dataclass(frozen=True, slots=True)
class Form:
    """The shape, strides, dtype and device that tracing promised for a tensor, at the sizes of one call."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def new(self) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        if tensor.is_cpu and tensor.nbytes >= _HUGE_FROM:
            _advise_huge_pages(tensor.untyped_storage())
        return tensor

    def conformed(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or a copy with these strides. An operator's real kernel may not choose the traced ones."""
        if tensor.shape != self.shape or tensor.dtype is not self.dtype or tensor.device != self.device:
            raise Unreadable
        if not (address := tensor.data_ptr()) and tensor.numel():
            raise Unreadable
        is_aligned = not address % (GPU_ALIGNMENT if tensor.is_cuda else self.dtype.itemsize)
        if is_aligned and (tensor.stride() == self.strides or self._has_its_places(tensor)):
            return tensor
        if torch._debug_has_internal_overlap(copy := self.new()) == 1:
            raise Unreadable
        return copy.copy_(tensor.detach())

    def array(self, tensor: torch.Tensor) -> Array | DeviceArray:
        """An array that borrows a tensor's memory. `Tensor.numpy` would keep it alive, and forbid resizing it."""
        dtype = DTYPES[self.dtype].numpy
        strides = tuple(stride * dtype.itemsize for stride in self.strides)
        if tensor.is_cuda:
            return DeviceArray(tensor.data_ptr(), self.shape, strides, dtype, None)
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        place = {"data": (tensor.data_ptr(), False), "shape": self.shape, "strides": strides, "version": 3}
        return np.asarray(_Borrowed(place | {"typestr": f"<u{dtype.itemsize}"})).view(dtype)

    def _has_its_places(self, tensor: torch.Tensor) -> bool:
        steps = zip(tensor.stride(), self.strides, self.shape, strict=True)
        return 0 in self.shape or all(have == want or extent == 1 for have, want, extent in steps)


@dataclass(frozen=True, slots=True)
class SymbolicForm:
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(example: torch.Tensor, symbols: Symbols) -> "SymbolicForm":
        strides = tuple(map(symbols.index, example.stride()))
        return SymbolicForm(symbols.shape(example), strides, example.dtype, example.device)

    def at(self, value: Callable[[Expr], int]) -> Form:
        return Form(tuple(map(value, self.shape)), tuple(map(value, self.strides)), self.dtype, self.device)


class Forms:
    """The `Form` of each of some buffers, cached for the sizes of the latest call."""

    def __init__(self, forms: Mapping[Buffer, SymbolicForm]) -> None:
        self._sharers: dict[SymbolicForm, list[Buffer]] = {}  # The layers of a model have few forms among them.
        for buffer, form in forms.items():
            self._sharers.setdefault(form, []).append(buffer)
        self._extents = {extent for form in self._sharers for extent in (*form.shape, *form.strides)}
        self._sizes: Mapping[Expr, int] | None = None
        self.latest: dict[Buffer, Form] = {}

    def at(self, sizes: Mapping[Expr, int]) -> Mapping[Buffer, Form]:
        if sizes != self._sizes:
            self._sizes = None  # In case this is interrupted.
            values = {extent: evaluate(extent, sizes) for extent in self._extents}
            for form, buffers in self._sharers.items():
                self.latest |= dict.fromkeys(buffers, form.at(values.__getitem__))
            self._sizes = sizes
        return self.latest


@dataclass(frozen=True, slots=True)
class _Borrowed:
    __array_interface__: dict[str, Any]


def _advise_huge_pages(storage: torch.UntypedStorage) -> None:
    """Ask for huge pages, since faults on a large result's fresh pages can take longer than computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        whole = max(storage.nbytes() - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(storage.data_ptr() + skipped), ctypes.c_size_t(whole), mmap.MADV_HUGEPAGE)
