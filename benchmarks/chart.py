"""Draw the charts in docs/ from the tables of docs/performance.md, so that they always agree."""

import argparse
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Final, TypeAlias

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Table: TypeAlias = list[list[str]]  # Its heading, and then its rows.

DOCS: Final = Path(__file__).parents[1] / "docs"
# For each column of the chart: the first heading of each table in it, and the panel's title.
PANELS: Final = (
    {
        "Work on the 1.7B": "SmolLM2-1.7B on a Zen 3, beside the better of llama.cpp and ik_llama.cpp",
        "Prompt of 512": "Prompts of smaller models, beside the same",
        "Decode of 128": "Their decoding",
    },
    {
        "int4, M x N x K": "int4 product, beside ONNX Runtime",
        "f32, M x N x K": "f32 product by einsum, beside OpenBLAS",
    },
)
_AHEAD, _BEHIND = "#2b6cb0", "#dd6b20"
_MAKERS: Final = {
    "Bitlathe": _AHEAD,
    "Bitlathe, with a text": "#2f855a",
    "llama.cpp": _BEHIND,
    "ik_llama.cpp": "#718096",
}


def tables(markdown: str) -> Iterator[Table]:
    for is_table, lines in groupby(markdown.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            heading, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in lines)
            yield [heading, *rows]


def draw(axes: Axes, title: str, table: Table) -> None:
    """Bars start at 1, which is the peer's speed."""
    heading, *rows = table
    ratios = [float(row[heading.index("Ratio")]) for row in rows]
    colours = [_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios]
    bars = axes.barh([row[0] for row in rows], [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0.3, 4.7), ylim=(len(rows) - 0.4, -0.6), xticks=[0.5, 1, 2, 3, 4])
    axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
    axes.tick_params(axis="y", length=0)
    axes.spines[["left", "top", "right"]].set_visible(False)


def draw_quality(table: Table) -> Figure:
    """KL divergence against size, with a line for each maker of files."""
    heading, *rows = table
    figure = Figure((6.5, 4), layout="constrained")
    axes = figure.subplots()
    for (maker, colour), marker in zip(_MAKERS.items(), "oDs^", strict=True):
        own = [dict(zip(heading, row, strict=True)) for row in rows if row[0] == maker]
        sizes, divergences = ([float(row[name].replace(",", "")) for row in own] for name in ("MB", "KL divergence"))
        axes.plot(sizes, divergences, marker=marker, color=colour, label=maker)
        for row, *point in zip(own, sizes, divergences, strict=True):
            axes.annotate(
                row["Type"].strip("`"), (point[0], point[1]), (5, 3), textcoords="offset points", color=colour
            )
    axes.set(yscale="log", xlabel="SmolLM2-1.7B-Instruct, in MB", ylabel="KL divergence from the original")
    axes.set_yticks(ticks := [0.02, 0.05, 0.1, 0.2, 0.5], map(str, ticks))
    axes.margins(x=0.12)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DOCS / "speed.svg")
    output = parser.parse_args().output
    found = {table[0][0]: table for table in tables((DOCS / "performance.md").read_text())}
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bitlathe", "font.size": 9}):
        figure = Figure((11.5, 6.5), layout="constrained")
        figure.supxlabel("Bitlathe's speed over the peer's, on two cores of an Ice Lake unless stated", fontsize=10)
        for column, panels in zip(figure.subfigures(1, len(PANELS), squeeze=False).flat, PANELS, strict=True):
            stack = column.subplots(len(panels), height_ratios=[len(found[name]) for name in panels])
            for axes, (name, title) in zip(stack, panels.items(), strict=True):
                draw(axes, title, found[name])
        figure.savefig(output, metadata={"Date": None})
        draw_quality(found["Made by"]).savefig(output.with_name("quality.svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
