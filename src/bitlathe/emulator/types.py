"""PTX's types, as NumPy's."""

from typing import Any, Final, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

WARP: Final = 32
WARP_GROUP: Final = 128

SIGNED: Final = ("s16", "s32", "s64")
INTEGERS: Final = ("u16", "u32", "u64", *SIGNED)
WORDS: Final = ("u32", "s32", "u64", "s64")
BITS: Final = ("b16", "b32", "b64")
FLOATS: Final = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")
STORABLE: Final = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64")

# One element of each type. An array of a packed type, such as f16x2, has two elements for each thread.
ELEMENTS: Final[dict[str, DType]] = {
    "pred": np.dtype(bool),
    **{
        f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
        for letter, kind in zip("bus", "uui", strict=True)
        for size in (1, 2, 4, 8)
    },
    "s16x2": np.dtype(np.int16),
    "u16x2": np.dtype(np.uint16),
    **dict.fromkeys(("f16", "f16x2"), np.dtype(np.float16)),
    **dict.fromkeys(("bf16", "bf16x2"), np.dtype(ml_dtypes.bfloat16)),
    **dict.fromkeys(("e4m3", "e4m3x2"), np.dtype(ml_dtypes.float8_e4m3fn)),
    **dict.fromkeys(("e5m2", "e5m2x2"), np.dtype(ml_dtypes.float8_e5m2)),
    **dict.fromkeys(("f32", "tf32"), np.dtype(np.float32)),
    "f64": np.dtype(np.float64),
}


def size_of(name: str) -> int:
    return ELEMENTS[name].itemsize * (2 if name.endswith("x2") else 1)


def storage_of(name: str) -> DType:
    """How a register of this type is held: as bits, whatever they mean."""
    return ELEMENTS["pred" if name == "pred" else f"b{8 * size_of(name)}"]
