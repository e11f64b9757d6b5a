"""The tensors of a folder of safetensors files, just as they lie there."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import numpy as np
from safetensors import SafetensorError, safe_open

from bitlathe.checkpoints.assemble import assemble
from bitlathe.checkpoints.files import Mapped, map_file, parse_json, read_text
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import E8M0, Float
from bitlathe.formats.format import BF16, F16, F32

SINGLE_FILE: Final = "model.safetensors"
INDEX_FILE: Final = "model.safetensors.index.json"

WIDE_FLOATS: Final = {"F32": F32.element, "F16": F16.element, "BF16": BF16.element}
FP8: Final = {
    "F8_E4M3": Float(4, 3),
    "F8_E5M2": Float(5, 2),
    "F8_E4M3FNUZ": Float(4, 3, specials="fnuz"),
    "F8_E5M2FNUZ": Float(5, 2, specials="fnuz"),
}
EXPONENTS: Final = {"F8_E8M0": E8M0, "U8": E8M0}
_FLOATS: Final = WIDE_FLOATS | FP8 | EXPONENTS
_INTEGERS: Final = {"I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


@dataclass(frozen=True, slots=True)
class Raw:
    dtype: str
    shape: tuple[int, ...]
    data: Array  # Bytes, mapped from the file.

    @property
    def array(self) -> Array:
        """Floats of 8 bits are left as their codes."""
        element = _FLOATS.get(self.dtype)
        dtype = element.numpy if isinstance(element, Float) and element.bits > 8 else _INTEGERS.get(self.dtype, "u1")
        return self.data.view(dtype).reshape(self.shape)

    def floats(self) -> Stored:
        return assemble(self.shape, _FLOATS[self.dtype], lambda rows: np.atleast_2d(self.array)[rows])

    def as_scales(self) -> Stored:
        """A matrix of floats, of which writers leave out the axes of one."""
        return replace(self, shape=(*self.shape, 1, 1)[: max(len(self.shape), 2)]).floats()

    def transposed(self) -> Stored:
        return assemble(self.shape[::-1], _FLOATS[self.dtype], lambda rows: self.array.T[rows])


class Shards:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, Raw] = {}
        self.metadata: dict[str, str] = {}
        self.files: list[Mapped] = []
        for path in weight_files(folder):
            self._add(path)

    def get(self, name: str, dtypes: Collection[str] | None, *shapes: tuple[int | None, ...]) -> Raw:
        """A tensor that must have one of these types and, if any are given, shapes. None stands for any."""
        if name not in self.tensors:
            raise ModelError(f"{self.folder} has no tensor {name}. Its config and weights do not match.")
        raw = self.tensors[name]
        if dtypes is not None and raw.dtype not in dtypes:
            raise ModelError(
                f"{name} is stored as {raw.dtype}, but the config in {self.folder} implies {' or '.join(dtypes)}. "
                "Use the config that was published with these weights."
            )
        if not math.prod(raw.shape) or (shapes and not any(_fits(raw.shape, shape) for shape in shapes)):
            wanted = " or ".join(map(str, shapes)).replace("None", "any") or "some values"
            raise ModelError(f"{name} has shape {raw.shape} in {self.folder}, but needs {wanted}. Download it again.")
        return raw

    def _add(self, path: Path) -> None:
        read_metadata(path)  # For its checks. All that is kept comes from one mapping, in case the file is replaced.
        file = map_file(path)
        start = 8 + int.from_bytes(file.content[:8], "little")
        data = np.frombuffer(file.content, np.uint8)[start:]
        header = parse_json(file.content[8:start], path)
        self.metadata |= header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            self.tensors[name] = Raw(entry["dtype"], tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
        self.files.append(file)


def weight_files(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not index.exists():
        named = list(folder.glob("gptq_model-*.safetensors"))  # AutoGPTQ names its one file after its settings.
        return named if len(named) == 1 else [folder / SINGLE_FILE]
    shards = parse_json(read_text(index), index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise ModelError(f"{index} must map tensors to files in its own folder. Download it again.")
    return [folder / name for name in sorted(set(shards.values()))]


def read_metadata(path: Path) -> Mapping[str, str]:
    """The library checks the whole header against the file. It cannot hand NumPy every type, so we map the data."""
    if not os.path.isfile(path):  # Unlike Path's method, it takes a name that is too long.
        raise ModelError(f"{path} is missing. Download the whole model; its weights must be in safetensors or GGUF.")
    try:
        with safe_open(path, framework="np") as file:
            return dict(file.metadata() or {})
    except SafetensorError as error:
        raise ModelError(f"{path} is cut off or damaged ({error}). Delete it and download it again.") from error
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}.") from error


def _fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    return len(shape) == len(pattern) and all(p in (None, extent) for extent, p in zip(shape, pattern, strict=True))
