"""A layout as a picture: each element shows its worker, and the step at which that worker takes it."""

import colorsys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final

import numpy as np

from bitlathe.ir.layout import Axis, Layout

if TYPE_CHECKING:
    from rich.text import Text

_MOST_ROWS, _MOST_COLUMNS = 64, 32
_GOLDEN_TURN: Final = 0.618034  # Of hue between neighbouring workers, so that no two that are near look alike.


@dataclass(frozen=True, slots=True)
class _Cell:
    label: str
    colour: str


def spelled(layout: Layout) -> str:
    """A layout as the calls of `repeat` and `spatial` that make it."""
    calls: list[tuple[Axis, list[int]]] = []
    last = layout.rank
    for digit in layout.digits:
        assert digit.dim is not None
        if not calls or calls[-1][0] is not digit.axis or digit.dim < last:
            calls.append((digit.axis, [1] * layout.rank))
        calls[-1][1][last := digit.dim] *= digit.extent
    names = {Axis.STEP: "repeat", Axis.THREAD: "spatial"}
    return ".".join(
        f"{names[axis]}({', '.join(map(str, shape))})" for axis, shape in calls or [(Axis.STEP, [1] * layout.rank)]
    )


def as_text(layout: Layout) -> str:
    return "\n".join([_caption(layout), *(" ".join(cell.label for cell in row) for row in _cells(layout))])


def in_colour(layout: Layout) -> "Text":
    from rich.text import Text

    rows = (Text.assemble(*((f"{cell.label} ", f"black on {cell.colour}") for cell in row)) for row in _cells(layout))
    return Text("\n", no_wrap=True).join([Text(_caption(layout)), *rows])


def as_html(layout: Layout) -> str:
    style = "color:#000;padding:1px 4px;text-align:right;border:1px solid #fff;background:"
    rows = (
        "".join(f'<td style="{style}{cell.colour}">{cell.label.strip()}</td>' for cell in row) for row in _cells(layout)
    )
    return (
        f'<table style="border-collapse:collapse;font:12px monospace"><caption>{_caption(layout)}</caption>'
        f"{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    )


def _caption(layout: Layout) -> str:
    *leading, columns = layout.shape
    is_cut = np.prod(leading) > _MOST_ROWS or columns > _MOST_COLUMNS
    workers, size = layout.extent(Axis.THREAD), " x ".join(map(str, layout.shape))
    return (
        f"{spelled(layout)}: {size} for {workers} worker{'s' * (workers > 1)}, "
        f"as worker{':step' * (layout.extent(Axis.STEP) > 1)}{', of its first corner only' * bool(is_cut)}"
    )


def _cells(layout: Layout) -> list[list[_Cell]]:
    """The rows of a layout's picture. All axes but the last run down the page."""
    *leading, columns = layout.shape
    workers, steps = layout.extent(Axis.THREAD), layout.extent(Axis.STEP)

    def cell(point: tuple[int, ...]) -> _Cell:
        position = layout.locate(point)
        worker, step = position[Axis.THREAD], position[Axis.STEP]
        label = f"{worker:>{len(str(workers - 1))}}" + f":{step:<{len(str(steps - 1))}}" * (steps > 1)
        shades = colorsys.hls_to_rgb(worker * _GOLDEN_TURN % 1, 0.8, 0.7)
        return _Cell(label, "#" + bytes(round(255 * shade) for shade in shades).hex())

    rows = (np.unravel_index(row, leading) for row in range(min(int(np.prod(leading)), _MOST_ROWS)))
    return [[cell((*map(int, row), column)) for column in range(min(columns, _MOST_COLUMNS))] for row in rows]
