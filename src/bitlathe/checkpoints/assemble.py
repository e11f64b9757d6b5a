"""A `Stored` tensor from its codes and its parts, which are `Stored` themselves."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.elements import Element
from bitlathe.formats.format import F32, Format, Group, Shape
from bitlathe.formats.names import GROUP_MULTIPLE

Rows: TypeAlias = Callable[[slice], Array]


def as_matrix(shape: tuple[int, ...]) -> Shape:
    """A tensor's rows and columns. A vector is one row."""
    return (1, shape[0]) if len(shape) == 1 else (shape[0], shape[1])


def assemble(shape: tuple[int, ...], element: Element, codes: Rows, group: Group = None, **parts: Stored) -> Stored:
    """A tensor from a reader of its codes and its `parts`: a scale, zero point or minimum with an entry per group."""
    format = Format(element, group, **{role: part.format for role, part in parts.items()})
    for role, part in parts.items():
        if part.shape != (needed := format.part_shape(as_matrix(shape))):
            raise FormatError(
                f"its {role}s have shape {part.shape}, but {shape} values in {Format(element, group)} need {needed}. "
                "Use the config that was published with these weights."
            )

    def read(start: int, stop: int) -> Encoded:
        height, stop = format.block(as_matrix(shape))[0], min(stop, as_matrix(shape)[0])
        shared = {role: part.read(start // height, -(-stop // height)) for role, part in parts.items()}
        return Encoded(format, codes(slice(start, stop)), **shared)

    return Stored(shape, format, read)


def select_columns(stored: Stored, columns: Array) -> Stored:
    """Gather columns, in any order and with repeats, from a matrix that has no scales of its own."""
    shape = stored.shape[0], len(columns)
    return assemble(shape, stored.format.element, lambda rows: stored.read(rows.start, rows.stop).codes[:, columns])


def runnable(stored: Stored, name: str) -> Stored:
    """The tensor itself, or its values in f32 if no kernel takes its group size."""
    if (stored.format.group_width or 0) % GROUP_MULTIPLE == 0:
        return stored
    return replace(stored, format=F32, read=lambda start, stop: Encoded(F32, stored.values(start, stop, name)))
