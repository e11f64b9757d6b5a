"""One GGUF file's header. No count or offset in it is believed until it has been checked against the file."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, TypeVar

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.files import damaged
from bitlathe.checkpoints.gguf.blocks import BLOCK_TYPES, OTHER_TYPES, BlockType
from bitlathe.checkpoints.open_file import OpenFile, Region
from bitlathe.errors import ModelError

T = TypeVar("T")

MAGIC: Final = b"GGUF"

_VERSIONS: Final = (2, 3)
_NUMBERS: Final = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING: Final = 8
_ARRAY: Final = 9
_LENGTH: Final = struct.Struct("<Q")
_READ_AHEAD: Final = 1 << 20
_MOST_AXES: Final = 4
_LONGEST_NAME: Final = 1024
# Far above any real header, these bound the time and memory that a false one can cost in a large file.
_MOST_ENTRIES: Final = 1 << 22
_MOST_HEADER_BYTES: Final = 1 << 27


@dataclass(frozen=True, slots=True)
class Tensor:
    type: BlockType
    shape: tuple[int, ...]  # Slowest axis first.
    data: Region


@dataclass(frozen=True, slots=True)
class File:
    metadata: Config
    tensors: dict[str, Tensor]
    parts: tuple[OpenFile, ...]


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read_file(path: Path) -> File:
    file = OpenFile(path)
    if not MAGIC.startswith((opening := file.read(0, 16).tobytes())[: len(MAGIC)]):
        raise ModelError(f"{path} is not a GGUF file: it starts with {opening!r}. Download it again.")
    header = _Header(file)
    _, version = header.numbers("I", 2)
    if version not in _VERSIONS:
        kind = "big-endian" if version and not version & 0xFFFF else f"version {version}"
        raise ModelError(f"{path} is {kind} GGUF, which is not implemented. Use little-endian version 2 or 3.")
    tensor_count, key_count = header.count("tensors"), header.count("keys")
    metadata = Config(str(path), header.named(key_count, "key", header.value))
    records = header.named(tensor_count, "tensor", header.record)
    start = header.position + -header.position % metadata.count("general.alignment", 32)
    return File(metadata, {name: _tensor(file, start, name, *record) for name, record in records.items()}, (file,))


def _tensor(file: OpenFile, start: int, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> Tensor:
    path = file.path
    if type_id not in BLOCK_TYPES:
        raise ModelError(
            f"{name} in {path} has the block type {OTHER_TYPES.get(type_id, type_id)}, which is not implemented. "
            f"Use a file in {', '.join(each.name for each in BLOCK_TYPES.values())}."
        )
    type = BLOCK_TYPES[type_id]
    if not all(shape) or shape[-1] % type.values:
        raise damaged(path, f"{name} has shape {shape}, which is not whole blocks of {type.name}")
    rows, row_bytes = math.prod(shape[:-1]), type.row_bytes(shape[-1])
    if (end := start + offset + rows * row_bytes) > file.size:
        raise damaged(path, f"{name} ends {end - file.size} bytes past the end of the file")
    return Tensor(type, shape, Region(file, start + offset, end))


class _Header:
    """A cursor over a GGUF header, which checks each read against the file's size."""

    def __init__(self, file: OpenFile) -> None:
        self.position, self._content = 0, bytearray()
        self._file, self._path, self._end = file, file.path, min(file.size, _MOST_HEADER_BYTES)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self.position
        self.position += count * struct.calcsize(f"<{code}")
        self._read_to(self.position)
        return struct.unpack_from(f"<{count}{code}", self._content, start)

    def count(self, things: str) -> int:
        (count,) = self.numbers("Q", 1)
        if count > min(self._end - self.position, _MOST_ENTRIES):
            raise damaged(self._path, f"its header claims {count} {things}, more than it can hold")
        return int(count)

    def strings(self, count: int) -> list[str]:
        """Read `count` strings. It is inlined by hand, as a vocabulary makes it most of a warm start's reading."""
        content, available, position, strings = self._content, len(self._content), self.position, []
        for _ in range(count):
            if (start := position + _LENGTH.size) > available:
                available = self._read_to(start)
            if (position := start + _LENGTH.unpack_from(content, position)[0]) > available:
                available = self._read_to(position)
            strings.append(content[start:position].decode(errors="replace"))
        self.position = position
        return strings

    def named(self, count: int, kind: str, read: Callable[[str], T]) -> dict[str, T]:
        entries: dict[str, T] = {}
        for _ in range(count):
            (name,) = self.strings(1)
            if name in entries or len(name) > _LONGEST_NAME or not name.isprintable():
                raise damaged(self._path, f"its header has a repeated or unreadable {kind}, {name!r:.80}")
            entries[name] = read(name)
        return entries

    def value(self, key: str) -> Any:
        (kind,) = self.numbers("I", 1)
        if kind != _ARRAY:
            return self._values(key, kind, 1)[0]
        (kind,) = self.numbers("I", 1)
        return self._values(key, kind, self.count(f"entries in {key}"))

    def record(self, name: str) -> tuple[tuple[int, ...], int, int]:
        """A tensor's shape, type and offset."""
        (axes,) = self.numbers("I", 1)
        if not 1 <= axes <= _MOST_AXES:
            raise damaged(self._path, f"{name} has {axes} axes")
        return self.numbers("Q", axes)[::-1], self.numbers("I", 1)[0], self.numbers("Q", 1)[0]

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind != _STRING and kind not in _NUMBERS:
            raise damaged(self._path, f"{key} has the unknown value type {kind}")
        return self.strings(count) if kind == _STRING else list(self.numbers(_NUMBERS[kind], count))

    def _read_to(self, position: int) -> int:
        """Extend the content to at least `position`, and return its length."""
        if position > self._end:
            raise damaged(self._path, f"its header runs past byte {self._end}")
        if position > len(self._content):
            self._content += self._file.read(len(self._content), min(position + _READ_AHEAD, self._end)).data
        return len(self._content)
