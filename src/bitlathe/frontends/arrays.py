"""Arrays in through NumPy or DLPack, and out as the kind that came in."""

import sys
from functools import lru_cache
from typing import Any, Final

import numpy as np

from bitlathe.errors import BitlatheError
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import extended_type
from bitlathe.ir.types import bf16, f16, f32

NATIVE_TYPES: Final = {"float32": f32, "float16": f16, "bfloat16": bf16}  # Any other is converted to f32.
_AS_INTEGERS: Final = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}  # NumPy lacks these types.


@lru_cache(maxsize=64)
def type_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, cached: NumPy works it out afresh each time, which takes as long as a small product."""
    return dtype.name


def as_numpy(value: Any, name: str) -> Array:
    """Any array of real numbers as NumPy's, sharing its memory where that is possible."""
    try:
        if is_torch(value):
            torch, tensor = sys.modules["torch"], materialised(value)
            if torch._is_functional_tensor(tensor):
                raise BufferError("under torch.func.functionalize a tensor has no memory. Call this outside it.")
            # Only DLPack leaves a tensor free to be resized. A subclass has no memory to lend, or may protect it.
            lend = np.from_dlpack if type(tensor) is torch.Tensor else torch.Tensor.numpy
            if bits := _AS_INTEGERS.get(own := str(tensor.dtype).removeprefix("torch.")):
                return lend(tensor.view(getattr(torch, bits))).view(extended_type(own))
            value = lend(tensor)
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = np.from_dlpack(value) if foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BitlatheError(f"{name} cannot be read as an array in this machine's memory: {error}") from error
    if array.dtype.kind not in "fiub" and not array.dtype.name.startswith(("bfloat", "float")):
        raise BitlatheError(f"{name} holds {array.dtype}, not real numbers. Pass an array of floats.")
    return array


def materialised(tensor: Any) -> Any:
    """A tensor, detached, with its values in its memory. PyTorch keeps some negations and zero gradients as flags."""
    tensor = tensor.detach()
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_neg()


def like(original: Any, result: Array) -> Any:
    if is_torch(original):
        torch = sys.modules["torch"]
        if bits := _AS_INTEGERS.get(own := type_name(result.dtype)):
            return torch.from_numpy(result.view(bits)).view(getattr(torch, own))
        return torch.from_numpy(result)
    if hasattr(original, "__array_namespace__") and not isinstance(original, np.ndarray):
        return original.__array_namespace__().from_dlpack(result)
    return result


def is_array(value: Any) -> bool:
    """Whether a value is an array with DLPack. NumPy's scalars count as numbers."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.generic | type)


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
