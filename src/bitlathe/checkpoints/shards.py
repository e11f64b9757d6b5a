"""The tensors of a folder of safetensors files, just as they lie there."""

import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final

import numpy as np

from bitlathe.checkpoints.assemble import Rows, assemble
from bitlathe.checkpoints.files import damaged, parse_json, read_text
from bitlathe.checkpoints.open_file import OpenFile, Region
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import E8M0, Float
from bitlathe.formats.format import BF16, F16, F32
from bitlathe.locks import fork_safe_lock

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
_DTYPE: Final = re.compile(r"BOOL|(?:BF|[CFIU])([0-9]{1,2})(?:_[0-9A-Z]+)?")  # The number is the bits.
_MOST_HEADER_BYTES: Final = 100_000_000  # The format's own limit.


@dataclass(frozen=True, slots=True)
class Raw:
    """A tensor of a safetensors file. Its floats of 8 bits are read as their codes."""

    dtype: str
    shape: tuple[int, ...]
    data: Array | Region  # Bytes.

    def read(self) -> Array:
        return self._typed(self.data[:]).reshape(self.shape)

    def rows(self, some: slice) -> Array:
        start, stop, _ = some.indices(self.shape[0])
        row_bytes = len(self.data) // max(self.shape[0], 1)
        return self._typed(self.data[start * row_bytes : stop * row_bytes]).reshape(stop - start, *self.shape[1:])

    def at(self, index: int) -> "Raw":
        """The tensor at one index of the first axis. Nothing is read."""
        assert isinstance(self.data, Region)
        size = len(self.data) // self.shape[0]
        start = self.data.start + index * size
        return Raw(self.dtype, self.shape[1:], Region(self.data.file, start, start + size))

    def column_reader(self, wanted: range | None = None) -> Rows:
        """A function from a range of a matrix's columns, or of the `wanted` ones, to those rows of its transpose.

        Columns are scattered over the file, so the whole matrix is read once, and held until each has been taken.
        """
        lock, untaken, held = fork_safe_lock(), np.ones(len(wanted) if wanted else self.shape[1], bool), list[Array]()

        def columns(some: slice) -> Array:
            with lock:
                matrix = held.pop() if held else self.read()
                untaken[some] = False
                if untaken.any():
                    held.append(matrix)
                else:
                    untaken[:] = True
            return (matrix.T[wanted.start : wanted.stop : wanted.step] if wanted else matrix.T)[some]

        return columns

    def floats(self) -> Stored:
        matrix = self if len(self.shape) > 1 else replace(self, shape=(1, *self.shape))
        return assemble(self.shape, _FLOATS[self.dtype], matrix.rows)

    def as_scales(self) -> Stored:
        """This tensor as a matrix of scales, with the axes of length one that writers leave out."""
        return replace(self, shape=(*self.shape, 1, 1)[: max(len(self.shape), 2)]).floats()

    def transposed(self, columns: range | None = None) -> Stored:
        shape = (len(columns), self.shape[0]) if columns else self.shape[::-1]
        return assemble(shape, _FLOATS[self.dtype], self.column_reader(columns))

    def _typed(self, data: Array) -> Array:
        element = _FLOATS.get(self.dtype)
        dtype = element.numpy if isinstance(element, Float) and element.bits > 8 else _INTEGERS.get(self.dtype, "u1")
        return data.view(dtype)


class Shards:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, Raw] = {}
        self.origins: dict[str, str] = {}  # The stored name of each tensor, once they have been renamed.
        self.metadata: dict[str, str] = {}
        self.files: list[OpenFile] = []
        for path in weight_files(folder):
            if not os.path.isfile(path):  # Unlike Path's method, it takes a name that is too long.
                raise ModelError(
                    f"{path} is missing. Download the whole model; its weights must be safetensors or GGUF."
                )
            metadata, tensors = read_header(file := OpenFile(path))
            self.metadata |= metadata
            self.tensors |= tensors
            self.files.append(file)

    def get(self, name: str, dtypes: Collection[str] | None, *shapes: tuple[int | None, ...]) -> Raw:
        """The named tensor, checked against `dtypes` and, if any are given, `shapes`. None matches anything."""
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


def read_header(file: OpenFile) -> tuple[dict[str, str], dict[str, Raw]]:
    """A safetensors file's metadata and tensors. The format's own library would map the file to read them."""
    start = 8 + int.from_bytes(file.read(0, 8).tobytes(), "little")
    if start > min(file.size, _MOST_HEADER_BYTES):
        raise damaged(file.path, "its header is longer than it can be")
    header = parse_json(file.read(8, start).tobytes(), file.path)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise damaged(file.path, "its metadata is not text")
    tensors = {name: _tensor(file, start, name, entry) for name, entry in header.items()}
    extents = sorted(entry["data_offsets"] for entry in header.values())
    if [*(first for first, _ in extents), file.size - start] != [0, *(last for _, last in extents)]:
        raise damaged(file.path, "its tensors do not fill it exactly")
    return metadata, tensors


def _tensor(file: OpenFile, start: int, name: str, entry: Any) -> Raw:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [first, last]}:
            are_counts = all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, first, last))
            kind = _DTYPE.fullmatch(dtype)
            if kind and are_counts and math.prod(shape) * int(kind[1] or 8) == 8 * (last - first):
                return Raw(dtype, tuple(shape), Region(file, start + first, start + last))
    raise damaged(file.path, f"the type, shape and bytes of {name!r:.80} do not agree")


def _fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    return len(shape) == len(pattern) and all(p in (None, extent) for extent, p in zip(shape, pattern, strict=True))
