"""Bitlathe's own layout of tensors in a safetensors file, both ways. docs/checkpoints.md specifies it.

Every tensor in the file is flat. So a library that does not know the layout finds no matrix of the shape that it
expects, and fails where it might have taken codes for weights.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

import numpy as np

from bitlathe.checkpoints.assemble import as_matrix, assemble
from bitlathe.checkpoints.bits import pack, stream_bytes, unpack
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.files import parse_json
from bitlathe.checkpoints.shards import SINGLE_FILE, WIDE_FLOATS, Raw, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Openers
from bitlathe.errors import FormatError, ModelError
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.declaration import from_json, to_json
from bitlathe.formats.elements import E8M0
from bitlathe.formats.format import F16, Format, Shape
from bitlathe.formats.names import activation_format

VERSIONS: Final = ("1", "2")  # The second adds `activations`.
VERSION_KEY: Final = "bitlathe.version"
QUANTIZATION_CONFIG: Final = {"quant_method": "bitlathe"}  # Tells other tools what they have met.

_TENSORS_KEY: Final = "bitlathe.tensors"
_DTYPES: Final = {element: dtype for dtype, element in WIDE_FLOATS.items()}


@dataclass(frozen=True, slots=True)
class Plane:
    """A tensor of the file: `rows` rows of `length` items."""

    dtype: str
    item_bytes: int
    rows: int
    length: int

    @staticmethod
    def of(format: Format, shape: Shape) -> "Plane":
        bits, (rows, columns) = format.element.bits, shape
        if bits > 8:
            return Plane(_DTYPES[format.element], bits // 8, rows, columns)
        return Plane("U8", 1, rows, stream_bytes(columns, bits))

    @property
    def items(self) -> int:
        return self.rows * self.length

    @property
    def row_bytes(self) -> int:
        return self.length * self.item_bytes


def metadata(tensors: Mapping[str, Stored]) -> dict[str, str]:
    """The safetensors metadata for `tensors`, in the oldest version that can express them."""
    entries = {name: _entry(stored) for name, stored in tensors.items()}
    version = VERSIONS[any(stored.activations for stored in tensors.values())]
    return {VERSION_KEY: version, _TENSORS_KEY: json.dumps(entries, separators=(",", ":"))}


def _entry(stored: Stored) -> dict[str, Any]:
    entry = {"shape": stored.shape, "format": to_json(stored.format)}
    match stored.activations:
        case Format() as format:
            return entry | {"activations": to_json(format)}
        case str(setting):
            return entry | {"unimplemented_activations": setting}
    return entry


def planes(name: str, stored: Stored) -> Iterator[tuple[str, Plane]]:
    """The name and extent of each flat tensor that stores `stored`: its codes, its parts and its column order."""

    def walk(name: str, format: Format, shape: Shape) -> Iterator[tuple[str, Plane]]:
        yield name, Plane.of(format, shape)
        for role, part in format.parts.items():
            yield from walk(f"{name}.{role}", part, format.part_shape(shape))

    yield from walk(name, stored.format, as_matrix(stored.shape))
    if stored.order:
        yield f"{name}.order", Plane("I32", 4, 1, stored.shape[-1])


def contents(name: str, stored: Stored, start: int, encoded: Encoded) -> Iterator[tuple[str, int, Array]]:
    """What a tensor's rows from `start` put in its planes: each plane's name, first row and items."""

    def walk(name: str, shape: Shape, start: int, encoded: Encoded) -> Iterator[tuple[str, int, Array]]:
        format, bits = encoded.format, encoded.format.element.bits
        yield name, start, encoded.codes if bits > 8 else pack(encoded.codes, bits)
        for role, part in encoded.parts.items():
            yield from walk(f"{name}.{role}", format.part_shape(shape), start // format.block(shape)[0], part)

    yield from walk(name, as_matrix(stored.shape), start, encoded)
    if stored.order and start == 0:
        yield f"{name}.order", 0, stored.order().astype("<i4")


def openers(shards: Shards) -> Openers:
    """The tensors of a file in this layout."""
    entries = entries_of(shards.metadata, shards.folder / SINGLE_FILE)
    return {name: partial(_open, shards, name, entries.section(name)) for name in entries.values}


def entries_of(metadata: Mapping[str, str], source: object, versions: Sequence[str] = VERSIONS) -> Config:
    """Each tensor's section of a file's metadata. A layout whose version is not in `versions` is refused."""
    if (version := metadata.get(VERSION_KEY)) not in versions:
        raise ModelError(
            f"{source} is in version {version!r:.20} of Bitlathe's format, and this release reads versions up to "
            f"{versions[-1]}. Upgrade Bitlathe, or quantise the original model again."
        )
    origin = f"{_TENSORS_KEY} in the metadata of {source}"
    return Config(origin, parse_json(metadata.get(_TENSORS_KEY, ""), origin))


def declared(entry: Config) -> tuple[Format, tuple[int, ...]]:
    """The format and shape that a tensor's entry in the metadata declares."""
    format = from_json(entry.values.get("format"))
    if format != format.completed(F16) or format.element == E8M0:
        raise FormatError(f"its format, {format}, lacks a part. Quantise the original model again.")
    return format, entry.counts("shape", 1, 2)


def _open(shards: Shards, name: str, entry: Config) -> Stored:
    format, shape = declared(entry)
    stored = open_planes(lambda each, plane: shards.get(each, [plane.dtype], (plane.items,)), name, format, shape)
    if "activations" in entry:
        stored = replace(stored, activations=activation_format(from_json(entry.values["activations"])))
    elif "unimplemented_activations" in entry:
        stored = replace(stored, activations=entry.text("unimplemented_activations"))
    if f"{name}.order" not in shards.tensors:
        return stored
    order = shards.get(f"{name}.order", ["I32"], shape[-1:]).read()
    if not np.array_equal(np.sort(order), np.arange(len(order))):  # Its entries become addresses.
        raise FormatError("its order does not name each column once. Quantise the original model again.")
    return replace(stored, order=lambda: order)


def open_planes(find: Callable[[str, Plane], Raw], name: str, format: Format, shape: tuple[int, ...]) -> Stored:
    matrix, bits = as_matrix(shape), format.element.bits
    plane = Plane.of(format, matrix)
    raw = replace(find(name, plane), shape=(plane.rows, plane.length))

    def codes(rows: slice) -> Array:
        items = raw.rows(rows)
        return items if bits >= 8 else unpack(items, bits, matrix[1])

    parts = {
        role: open_planes(find, f"{name}.{role}", part, format.part_shape(matrix))
        for role, part in format.parts.items()
    }
    return assemble(shape, format.element, codes, format.group, **parts)
