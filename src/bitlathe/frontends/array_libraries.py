"""The libraries whose arrays are known beyond DLPack: their current streams, and the quickest ways to their memory."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, ClassVar, Final

import numpy as np

from bitlathe.frontends.arrays import is_torch, type_name
from bitlathe.frontends.dlpack import GPU_ALIGNMENT
from bitlathe.frontends.torch_threads import runtime_with
from bitlathe.runtime.device import Stream
from bitlathe.runtime.memory import address as address_of
from bitlathe.runtime.pool import lender


class Library(ABC):
    address: Callable[[Any], int]  # Of an array. It is a built-in function, since a method would be slower.
    is_indirect: ClassVar[bool] = False  # Whether `address` gives an object, whose first field points at the data.

    def stream(self, gpu: int) -> Stream:
        """The stream on which it is working."""
        return 0

    def on_threads(self, threads: int, run: Callable[..., Any], *arguments: Any) -> Any:
        """Run a program that takes so many threads, on the library's own if that is better."""
        return run(*arguments)

    def start(self, array: Any) -> int:
        """The address of its first element."""
        return self.address(array)

    def note_written(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Tell the library that native code has written to these arrays."""

    @abstractmethod
    def maker(
        self, example: Any, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool = False
    ) -> Callable[[], Any]:
        """A function that makes a row-major array from the library's own pool, on the device of the `example`."""

    @abstractmethod
    def form(self, array: Any) -> Hashable | None:
        """All that the code for an array depends on. None if a call on it may not be repeated by its address alone."""


class _NumPy(Library):
    is_indirect = True  # To ask an array for its address takes longer than a small product does.
    address = staticmethod(id)
    start = staticmethod(address_of)

    def maker(
        self, example: Any, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool = False
    ) -> Callable[[], Any]:
        return partial(np.zeros if zeroed else np.empty, shape, dtype)

    def form(self, array: Any) -> Hashable | None:
        return (array.shape, array.strides, array.dtype, array.flags.num) if type(array) is np.ndarray else None


class _Torch(Library):
    address = staticmethod(methodcaller("data_ptr"))

    def stream(self, gpu: int) -> Stream:
        """As Inductor and Triton find it. `torch.cuda.current_stream` builds an object, which takes microseconds."""
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu))

    def on_threads(self, threads: int, run: Callable[..., Any], *arguments: Any) -> Any:
        if lender.get():
            return run(*arguments)
        previous = lender.set(runtime_with(threads))
        try:
            return run(*arguments)
        finally:
            lender.reset(previous)

    def note_written(self, arrays: Sequence[Any]) -> None:
        sys.modules["torch"].autograd.graph.increment_version(arrays)

    def maker(
        self, example: Any, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool = False
    ) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        make = torch.zeros if zeroed else torch.empty
        return partial(make, shape, dtype=getattr(torch, type_name(dtype)), device=example.device)

    def form(self, array: Any) -> Hashable | None:
        torch = sys.modules["torch"]
        core = torch._C
        if type(array) not in (torch.Tensor, torch.nn.Parameter) or not core._has_storage(array):
            return None
        # Autograd and the tracers must see the call. Under a mode or a transform, a new tensor may have no memory.
        is_watched = (
            (array.requires_grad and torch.is_grad_enabled())
            or torch.autograd.forward_ad._current_level >= 0
            or core._is_tracing()
            or core._len_torch_dispatch_stack()
            or core._are_functorch_transforms_active()
        )
        if is_watched or array._is_zerotensor() or (start := array.data_ptr()) % array.itemsize:
            return None
        return array.shape, array.stride(), array.dtype, array.device, array.is_neg(), start % GPU_ALIGNMENT == 0


class _CuPy(Library):
    address = staticmethod(attrgetter("data.ptr"))

    def stream(self, gpu: int) -> Stream:
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)

    def maker(
        self, example: Any, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool = False
    ) -> Callable[[], Any]:
        cupy, device = sys.modules["cupy"], example.device

        def make() -> Any:
            with device:
                return (cupy.zeros if zeroed else cupy.empty)(shape, dtype)

        return make

    def form(self, array: Any) -> Hashable | None:
        if type(array) is not sys.modules["cupy"].ndarray:
            return None
        return array.shape, array.strides, array.dtype, array.data.device_id, array.data.ptr % GPU_ALIGNMENT == 0


TORCH: Final = _Torch()
_NUMPY: Final = _NumPy()
_CUPY: Final = _CuPy()


def library_of(value: Any) -> Library | None:
    if type(value) is np.ndarray:
        return _NUMPY
    if is_torch(value):
        return TORCH
    return _CUPY if "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray) else None
