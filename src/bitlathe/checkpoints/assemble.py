"""A `Stored` tensor from its codes and its parts, which are `Stored` themselves."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError
from bitlathe.formats.codec import Array, Encoded, encoded_as
from bitlathe.formats.elements import Element
from bitlathe.formats.format import F32, Format, Group, Shape
from bitlathe.formats.names import GROUP_MULTIPLE
from bitlathe.formats.stacked import block_rows

Rows: TypeAlias = Callable[[slice], Array]


def as_matrix(shape: tuple[int, ...]) -> Shape:
    """A tensor's rows and columns. A vector is one row."""
    return (1, shape[0]) if len(shape) == 1 else (shape[0], shape[1])


def assemble(shape: tuple[int, ...], element: Element, codes: Rows, group: Group = None, **parts: Stored) -> Stored:
    """A tensor from a reader of its codes and its `parts`: a scale, zero point or minimum with an entry per group."""
    return assembled(shape, Format(element).with_parts(group, {r: p.format for r, p in parts.items()}), codes, parts)


def assembled(shape: tuple[int, ...], format: Format, codes: Rows, parts: Mapping[str, Stored]) -> Stored:
    """`assemble`, in a format that is known."""
    element, group = format.element, format.group
    for role, part in parts.items():
        if part.shape != (needed := format.part_shape(as_matrix(shape))):
            raise FormatError(
                f"its {role}s have shape {part.shape}, but {shape} values in {Format(element, group)} need {needed}. "
                "Use the config that was published with these weights."
            )

    def read(start: int, stop: int) -> Encoded:
        height, stop = format.block(as_matrix(shape))[0], min(stop, as_matrix(shape)[0])
        shared = {role: part.read(start // height, -(-stop // height)) for role, part in parts.items()}
        return encoded_as(format, codes(slice(start, stop)), shared, shape[-1])

    return Stored(shape, format, read)


def select_columns(stored: Stored, columns: Array) -> Stored:
    """Gather columns, in any order and with repeats, from a matrix that has no scales of its own."""
    shape = stored.shape[0], len(columns)
    return assemble(shape, stored.format.element, lambda rows: stored.read(rows.start, rows.stop).codes[:, columns])


def select_rows(stored: Stored, rows: range, name: str) -> Stored:
    """Evenly spaced rows of a matrix, or elements of a vector. If that cuts through blocks, they are in f32."""
    if len(stored.shape) == 1:
        return assemble((len(rows),), stored.format.element, lambda _: stored.read(0, 1).codes[:, rows])
    height = block_rows(stored.format, as_matrix(stored.shape))
    if rows.start % height or (rows.step > 1 and height > 1):
        stored = _in_f32(stored, name)

    def spaced(encoded: Encoded) -> Encoded:
        parts = {role: spaced(part) for role, part in encoded.parts.items()}
        return encoded_as(encoded.format, encoded.codes[:: rows.step], parts, encoded.columns)

    def read(start: int, stop: int) -> Encoded:
        return spaced(stored.read(rows[start], rows[:stop][-1] + 1))

    return replace(stored, shape=(len(rows), *stored.shape[1:]), read=read)


def runnable(stored: Stored, name: str) -> Stored:
    """The tensor itself, or its values in f32 if no kernel takes its group size."""
    if (stored.format.group_width or 0) % GROUP_MULTIPLE == 0:
        return stored
    return _in_f32(stored, name)


def _in_f32(stored: Stored, name: str) -> Stored:
    def read(start: int, stop: int) -> Encoded:
        return Encoded(F32, stored.values(start, stop, name))

    return replace(stored, format=F32, read=read, channels=None)
