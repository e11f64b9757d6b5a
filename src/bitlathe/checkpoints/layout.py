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

from bitlathe.checkpoints.assemble import as_matrix, assembled
from bitlathe.checkpoints.bits import pack_codes, unpack_codes
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.files import parse_json
from bitlathe.checkpoints.methods.static import checked_input_scale
from bitlathe.checkpoints.shards import SINGLE_FILE, WIDE_FLOATS, Raw, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Openers
from bitlathe.errors import FormatError, ModelError
from bitlathe.formats.codebooks import Radix
from bitlathe.formats.codec import Array, Encoded, check_finite
from bitlathe.formats.declaration import from_json, to_json
from bitlathe.formats.elements import E8M0
from bitlathe.formats.format import F16, Format, Shape
from bitlathe.formats.names import activation_format

VERSIONS: Final = ("1", "2", "3")  # 2 adds `activations`; 3 adds codebooks, rotations, `channels` and `input_scale`.
VERSION_KEY: Final = "bitlathe.version"
QUANTIZATION_CONFIG: Final = {"quant_method": "bitlathe"}  # Tells other tools what they have met.

_TENSORS_KEY: Final = "bitlathe.tensors"
_FORMATS_KEY: Final = "bitlathe.formats"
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
        element, (rows, columns) = format.element, shape
        if element.is_wide:
            return Plane(_DTYPES[element], element.bits // 8, rows, columns)
        return Plane("U8", 1, rows, -(-element.stored_bits(element.code_count(columns)) // 8))

    @property
    def items(self) -> int:
        return self.rows * self.length

    @property
    def row_bytes(self) -> int:
        return self.length * self.item_bytes


def metadata(tensors: Mapping[str, Stored]) -> dict[str, str]:
    """The safetensors metadata for `tensors`, in the oldest version that can express them."""
    shared = [*dict.fromkeys(each.format for each in tensors.values() if _is_in_version_3(each.format))]
    entries = {name: _entry(stored, shared) for name, stored in tensors.items()}
    is_third = bool(shared) or any(stored.channels or stored.input_scale for stored in tensors.values())
    version = VERSIONS[2 if is_third else any(stored.activations for stored in tensors.values())]
    listed = {_TENSORS_KEY: entries} | ({_FORMATS_KEY: {"formats": [*map(to_json, shared)]}} if is_third else {})
    return {VERSION_KEY: version} | {key: json.dumps(value, separators=(",", ":")) for key, value in listed.items()}


def _is_in_version_3(format: Format) -> bool:
    """Whether a format needs version 3. It may hold a long codebook, so it is declared once and used by number."""
    return bool(format.rotation) or not format.element.is_scalar or isinstance(format.element, Radix)


def _entry(stored: Stored, shared: list[Format]) -> dict[str, Any]:
    format = shared.index(stored.format) if stored.format in shared else to_json(stored.format)
    entry = {"shape": stored.shape, "format": format} | ({"channels": True} if stored.channels else {})
    match stored.activations:
        case Format() as activations:
            scale = {"input_scale": stored.input_scale} if stored.input_scale else {}
            return entry | {"activations": to_json(activations)} | scale
        case str(setting):
            return entry | {"unimplemented_activations": setting}
    return entry


def planes(name: str, stored: Stored) -> Iterator[tuple[str, Plane]]:
    """The name and extent of each flat tensor that stores `stored`: its codes and parts, its order and its channels."""

    def walk(name: str, format: Format, shape: Shape) -> Iterator[tuple[str, Plane]]:
        yield name, Plane.of(format, shape)
        for role, part in format.parts.items():
            yield from walk(f"{name}.{role}", part, format.part_shape(shape))

    yield from walk(name, stored.format, as_matrix(stored.shape))
    if stored.order:
        yield f"{name}.order", Plane("I32", 4, 1, stored.shape[-1])
    if stored.channels:
        yield f"{name}.channels", Plane("F16", 2, 1, stored.shape[-1])


def contents(name: str, stored: Stored, start: int, encoded: Encoded) -> Iterator[tuple[str, int, Array]]:
    """What a tensor's rows from `start` put in its planes: each plane's name, first row and items."""

    def walk(name: str, shape: Shape, start: int, encoded: Encoded) -> Iterator[tuple[str, int, Array]]:
        format, element = encoded.format, encoded.format.element
        yield name, start, encoded.codes if element.is_wide else pack_codes(encoded.codes, element)
        for role, part in encoded.parts.items():
            yield from walk(f"{name}.{role}", format.part_shape(shape), start // format.block(shape)[0], part)

    yield from walk(name, as_matrix(stored.shape), start, encoded)
    if stored.order and start == 0:
        yield f"{name}.order", 0, stored.order().astype("<i4")
    if stored.channels and start == 0:
        yield f"{name}.channels", 0, stored.channels().astype("<f2")


def openers(shards: Shards) -> Openers:
    """The tensors of a file in this layout."""
    entries = entries_of(shards.metadata, shards.folder / SINGLE_FILE)
    return {name: partial(_open, shards, name, entries.section(name)) for name in entries.values}


def entries_of(metadata: Mapping[str, str], source: object, versions: Sequence[str] = VERSIONS) -> Config:
    """Each tensor's section of a file's metadata, with any number of a format replaced by that format.

    A layout whose version is not in `versions` is refused.
    """
    if (version := metadata.get(VERSION_KEY)) not in versions:
        raise ModelError(
            f"{source} is in version {version!r:.20} of Bitlathe's format, and this release reads versions up to "
            f"{versions[-1]}. Upgrade Bitlathe, or quantise the original model again."
        )
    origin = f"{_TENSORS_KEY} in the metadata of {source}"
    entries = parse_json(metadata.get(_TENSORS_KEY, ""), origin)
    shared = _shared_formats(metadata, source) if version == VERSIONS[2] else []

    def resolved(entry: Any) -> Any:
        number = entry.get("format") if isinstance(entry, dict) else None
        return entry | {"format": shared[number]} if type(number) is int and 0 <= number < len(shared) else entry

    return Config(origin, {name: resolved(entry) for name, entry in entries.items()})


def _shared_formats(metadata: Mapping[str, str], source: object) -> list[Format]:
    origin = f"{_FORMATS_KEY} in the metadata of {source}"
    listed = Config(origin, parse_json(metadata.get(_FORMATS_KEY, ""), origin))
    if not isinstance(declarations := listed.values.get("formats"), list):
        raise listed.invalid("formats", "a list")
    try:
        return [*map(from_json, declarations)]
    except FormatError as error:
        raise ModelError(f"cannot read {origin}: {error}") from error


def declared(entry: Config) -> tuple[Format, tuple[int, ...]]:
    """The format and shape that a tensor's entry in the metadata declares."""
    format = given if isinstance(given := entry.values.get("format"), Format) else from_json(given)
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
    if "input_scale" in entry:
        stored = replace(stored, input_scale=checked_input_scale(entry.number("input_scale")))
    if entry.flag("channels", False):
        channels = shards.get(f"{name}.channels", ["F16"], shape[-1:]).read()
        check_finite(channels, "its vector of channel scales")
        stored = replace(stored, channels=lambda: channels)
    if f"{name}.order" not in shards.tensors:
        return stored
    order = shards.get(f"{name}.order", ["I32"], shape[-1:]).read()
    if not np.array_equal(np.sort(order), np.arange(len(order))):  # Its entries become addresses.
        raise FormatError("its order does not name each column once. Quantise the original model again.")
    return replace(stored, order=lambda: order)


def open_planes(find: Callable[[str, Plane], Raw], name: str, format: Format, shape: tuple[int, ...]) -> Stored:
    matrix, element = as_matrix(shape), format.element
    plane = Plane.of(format, matrix)
    raw = replace(find(name, plane), shape=(plane.rows, plane.length))

    def codes(rows: slice) -> Array:
        items = raw.rows(rows)
        return items if element.is_wide else unpack_codes(items, element, element.code_count(matrix[1]))

    parts = {
        role: open_planes(find, f"{name}.{role}", part, format.part_shape(matrix))
        for role, part in format.parts.items()
    }
    return assembled(shape, format, codes, parts)
