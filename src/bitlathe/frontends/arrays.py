"""Arrays in through NumPy or DLPack, and out as the kind that came in."""

import sys
from functools import lru_cache
from typing import Any, Final

import numpy as np

from bitlathe.errors import BitlatheError
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import bfloat16
from bitlathe.ir.types import bf16, f16, f32

NATIVE_TYPES: Final = {"float32": f32, "float16": f16, "bfloat16": bf16}  # Any other is converted to f32.


@lru_cache(maxsize=64)
def type_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, cached: NumPy works it out afresh each time, which takes as long as a small product."""
    return dtype.name


def as_numpy(value: Any, name: str) -> Array:
    """Any array of real numbers as NumPy's, sharing its memory where that is possible."""
    try:
        if is_torch(value):
            torch, tensor = sys.modules["torch"], value.detach()
            # Only DLPack leaves a tensor free to be resized. A subclass has no memory to lend, or may protect it.
            lend = np.from_dlpack if type(tensor) is torch.Tensor else torch.Tensor.numpy
            if tensor.dtype == torch.bfloat16:  # NumPy does not know this type.
                return lend(tensor.view(torch.int16)).view(bfloat16())
            value = lend(tensor.resolve_neg())
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = np.from_dlpack(value) if foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BitlatheError(f"{name} cannot be read as an array in this machine's memory: {error}") from error
    if array.dtype.kind not in "fiub" and not array.dtype.name.startswith(("bfloat", "float")):
        raise BitlatheError(f"{name} holds {array.dtype}, not real numbers. Pass an array of floats.")
    return array


def like(original: Any, result: Array) -> Any:
    if is_torch(original):
        torch = sys.modules["torch"]
        if type_name(result.dtype) == "bfloat16":
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(result)
    if hasattr(original, "__array_namespace__") and not isinstance(original, np.ndarray):
        return original.__array_namespace__().from_dlpack(result)
    return result


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
