"""Which columns of some products an elementwise reader needs together, so that they can be made neighbours."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.graph.fusion.renaming import inverse
from bitlathe.ir.builder import array, loop_variable
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Buffer, Const, Load, lift, static
from bitlathe.ir.interpret import evaluate
from bitlathe.ir.loops import Loops
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, substitute, variables

Indices: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Section:
    """The pieces of a reader. Between them they take a run of columns at each of some `steps`, and no column twice."""

    pieces: tuple[Compute, ...]
    steps: Loops
    lanes: Mapping[Load, int]  # The place in the run of each access to a product.
    columns: Indices  # [steps, run], numbered through all of the products.

    @property
    def width(self) -> int:
        """The columns in a run."""
        return int(self.columns.shape[1])

    def reading(self, merged: Buffer, start: int) -> list[Compute]:
        """The pieces as readers of one product, in which their runs follow each other from the column `start`."""
        first = self.steps.position * self.width + start
        moved = {access: merged[*access.indices[:-1], first + lane] for access, lane in self.lanes.items()}
        return [replace(piece, value=substitute(piece.value, moved)) for piece in self.pieces]


def section_of(reader: Compute, products: Sequence[Compute], lanes: int) -> Section | None:
    """The reader in the fewest pieces whose runs of columns fit whole into vectors of so many `lanes`, if any do."""
    sections = () if reader.reduces else (_as_section(pieces, products) for pieces in _cuts(reader, lanes))
    return next((each for each in sections if each and lanes % each.width == 0), None)


def _cuts(reader: Compute, most: int) -> Iterator[tuple[Compute, ...]]:
    """The reader whole, and then with its last axis in ever more parts: in blocks, or dealt out in turn."""
    yield (reader,)
    extent = reader.shape[-1] if reader.shape else None
    if not isinstance(extent, Const) or reader.output.format:  # A conversion must see whole rows.
        return
    for parts in (parts for parts in range(2, most + 1) if most % parts == static(extent) % parts == 0):
        length = static(extent) // parts
        *outer, i = axes = *reader.axes[:-1], loop_variable(reader.axes[-1].name, length)
        shape = *reader.shape[:-1], lift(length)
        for points in ([i + part * length for part in range(parts)], [i * parts + part for part in range(parts)]):
            yield tuple(Compute(axes, shape, *simplify(reader.at(*outer, point))) for point in points)


def _as_section(pieces: tuple[Compute, ...], products: Sequence[Compute]) -> Section | None:
    """Definitions with the same axes, if each point of those takes columns of one row that no other point takes."""
    ends = accumulate((static(each.shape[-1]) for each in products), initial=0)
    offsets, piece = dict(zip((each.output for each in products), ends, strict=False)), pieces[0]
    taken = [[access for access in loads(each.value) if access.buffer in offsets] for each in pieces]
    in_places = loads(*(index for each in pieces for index in each.place.indices))
    if not all(taken) or any(access.buffer in offsets for access in in_places):
        return None
    accesses = [access for own in taken for access in own]
    row, columns = accesses[0].indices[:-1], [access.indices[-1] for access in accesses]
    steps = Loops(piece.axes, piece.shape).among(variables(*columns))
    is_plain = all(access.mask is None and access.indices[:-1] == row for access in accesses) and not loads(*columns)
    if not (is_plain and steps.is_static and static(steps.size) and variables(*columns) <= {*steps.variables}):
        return None
    runs = array("runs", f32, *products[0].shape[:-1], steps.size)
    if inverse(piece, runs[*row, steps.position], compute("runs", runs.shape, lambda *at: runs[at])) is None:
        return None

    count = static(steps.size)
    points = dict(zip(steps.variables, np.indices([*map(static, steps.extents)]).reshape(-1, count), strict=True))
    numbers, lanes = dict[bytes, int](), dict[Load, int]()
    for access in accesses:
        own = np.broadcast_to(evaluate(access.indices[-1], points), count) + offsets[access.buffer]
        lanes[access] = numbers.setdefault(own.tobytes(), len(numbers))
    table = np.stack([np.frombuffer(each, np.int64) for each in numbers], axis=1)
    return Section(pieces, steps, lanes, table) if np.bincount(table.ravel()).max() == 1 else None
