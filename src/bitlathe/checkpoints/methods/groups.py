"""Weights whose columns name their groups, as GPTQ's do, and with them act-order."""

from dataclasses import replace

import numpy as np

from bitlathe.checkpoints.assemble import Rows, assemble, select_columns
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Element
from bitlathe.formats.format import Shape


def group_size(settings: Config) -> int | None:
    """The config's group size, or None for a group per row."""
    return None if settings.values.get("group_size") == -1 else settings.count("group_size", 128)


def even_groups(columns: int, count: int, size: int | None) -> Array:
    """The group of each column. A layer may have a size of its own, which its `count` of groups then gives."""
    if size is None or -(-columns // size) != count:
        if columns % count:
            raise FormatError(
                f"its {columns} columns have {count} scales, which does not fit the group size, {size or -1}. "
                "Use the config that was published with these weights."
            )
        size = columns // count
    return np.arange(columns) // size


def grouped(shape: Shape, element: Element, codes: Rows, groups: Array, **parts: Stored) -> Stored:
    """A weight whose column k is in group `groups[k]` of each part, with its columns sorted by group.

    Sorting the columns makes the groups contiguous. If they then differ in size, each is cut into pieces of the widest
    size that divides them all, and the pieces repeat its parts.
    """
    count = min(part.shape[1] for part in parts.values())
    if groups.min() < 0 or groups.max() >= count:
        raise FormatError(f"its g_idx names a group outside 0 to {count - 1}. Download it again.")
    if mismatched := [role for role, part in parts.items() if part.shape != (shape[0], count)]:
        raise FormatError(f"its {mismatched[0]}s do not have shape {(shape[0], count)}. Download it again.")
    order = np.argsort(groups, kind="stable")
    width = int(np.gcd.reduce(np.flatnonzero(np.diff(groups[order])) + 1)) or None
    pieces = groups[order][:: width or shape[1]]
    parts = {role: select_columns(part, pieces) for role, part in parts.items()}
    if (np.diff(groups) >= 0).all():
        return assemble(shape, element, codes, width, **parts)
    return replace(assemble(shape, element, lambda rows: codes(rows)[:, order], width, **parts), order=lambda: order)
