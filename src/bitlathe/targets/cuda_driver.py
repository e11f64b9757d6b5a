"""NVIDIA's driver, with every return code checked, and the cards that it has."""

import ctypes
from collections.abc import Iterable
from functools import cache
from typing import Any, Final

from bitlathe.errors import BitlatheError, DeviceError, DeviceMemoryError, TargetError
from bitlathe.targets.nvidia import GPUS, Gpu, architectures_for

_LEAST_VERSION: Final = 12040  # It reads PTX 8.4, the first with `mma` on FP8.
_INSTEAD: Final = "To check results with no card, use a target such as emulate:sm_90a."
# The functions that are called without the bindings, with the number of arguments that each takes in CUDA 12.4.
_DIRECT: Final = {
    "cuGraphAddDependencies": 5,
    "cuGraphAddKernelNode": 5,
    "cuGraphExecKernelNodeSetParams": 3,
    "cuLaunchKernelEx": 4,
    "cuTensorMapEncodeTiled": 12,
}


@cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise TargetError(
            f"a GPU needs the cuda-bindings package. Install Bitlathe's `cuda` extra. {_INSTEAD}"
        ) from error
    return driver


def call(function: str, *arguments: Any) -> Any:
    """Call a function of the driver, and raise if it fails. Returns its result, or a list if it has several."""
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        raise _failure(function, status)
    return results[0] if len(results) == 1 else results or None


def call_directly(function: str, *arguments: Any) -> None:
    """Call a function of the driver as C would: with integers, addresses and ctypes' arrays."""
    if status := entry_point(function)(*arguments):
        raise _failure(function, status)


def call_each(function: str, *columns: Iterable[Any]) -> None:
    """`call_directly` for each row of the columns, up to the first failure. No Python runs between the calls."""
    for status in filter(None, map(entry_point(function), *columns)):
        raise _failure(function, status)


@cache
def entry_point(function: str) -> Any:
    """A function of `_DIRECT` for ctypes. Each argument is passed as a word, on every machine that CUDA runs on."""
    address, _ = call("cuGetProcAddress", function.encode(), _LEAST_VERSION, 0)
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * _DIRECT[function])(int(address))


def _failure(function: str, status: int) -> BitlatheError:
    results = bindings().CUresult
    if status == results.CUDA_ERROR_OUT_OF_MEMORY:
        return DeviceMemoryError("the GPU is out of memory. Free some, or use fewer rows or a format with fewer bits.")
    return DeviceError(f"the CUDA driver's {function} failed with {results(status).name}.")


@cache
def _card_count() -> int:
    bindings()
    try:
        call("cuInit", 0)
    except DeviceError as error:
        raise TargetError(
            f"no GPU can be used: {error} Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_INSTEAD}"
        ) from error
    except (RuntimeError, OSError) as error:  # The bindings look for the driver's library on their first call.
        raise TargetError(f"there is no NVIDIA driver on this machine. Install one. {_INSTEAD}") from error
    if (version := call("cuDriverGetVersion")) < _LEAST_VERSION:
        raise TargetError(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}. Update it to 12.4 or later."
        )
    return int(call("cuDeviceGetCount"))


@cache
def card(number: int, architecture: str | None) -> Gpu:
    """The target for GPU `number`, with the best architecture that it can run unless another is named."""
    if not 0 <= number < _card_count():
        raise TargetError(f"there is no GPU {number}: the driver has {_card_count()}. Use one of those. {_INSTEAD}")
    major, minor = capability_of(number)
    if not (usable := architectures_for((major, minor))):
        raise TargetError(
            f"GPU {number} has compute capability {major}.{minor}, but Bitlathe needs 8.0 (Ampere). Use the CPU."
        )
    if architecture not in (None, *usable):
        raise TargetError(
            f"GPU {number} has compute capability {major}.{minor}, and cannot run code for {architecture}. "
            f"Use {', '.join(['cuda', *usable[:-1]])} or {usable[-1]}."
        )
    sizes = _attribute(number, "MULTIPROCESSOR_COUNT"), _attribute(number, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
    return GPUS[architecture or usable[0]].on_card(number, *sizes)


def capability_of(number: int) -> tuple[int, int]:
    return _attribute(number, "COMPUTE_CAPABILITY_MAJOR"), _attribute(number, "COMPUTE_CAPABILITY_MINOR")


def _attribute(number: int, name: str) -> int:
    which = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")  # Its enums take no subscript.
    return int(call("cuDeviceGetAttribute", which, call("cuDeviceGet", number)))
