"""Matrices of one shape, such as a layer's experts, as one: each below the last, at equal intervals."""

import math
from typing import Final

from bitlathe.formats.format import Format, Shape
from bitlathe.formats.names import GROUP_MULTIPLE

STRIP: Final = 32  # Each matrix starts at a strip of a packed weight, on any target.


def stacked(format: Format, shape: Shape) -> tuple[Format, int]:
    """The format of a stack of such matrices, in which none shares a scale with another, and the rows of each."""
    interval = shape[0] + -shape[0] % math.lcm(STRIP, block_rows(format, shape))
    # A block as wide as the matrix becomes a group, whose width must be a legal one. It may reach past a row's end.
    padded = shape[0], shape[1] + -shape[1] % GROUP_MULTIPLE
    return _within(format, padded, interval), interval


def block_rows(format: Format, shape: Shape) -> int:
    """The rows after which all blocks that are lower than the matrix end together."""
    height = format.block(shape)[0]
    inner = (block_rows(part, format.part_shape(shape)) for part in format.parts.values())
    return 1 if height >= shape[0] else height * math.lcm(*inner)


def _within(format: Format, shape: Shape, interval: int) -> Format:
    group, (height, width) = format.group, format.block(shape)
    if isinstance(group, tuple | str):
        height = interval if height >= shape[0] else height
        group = height, width
    parts = {role: _within(part, format.part_shape(shape), interval // height) for role, part in format.parts.items()}
    return format.with_parts(group, parts)
