"""A streamed product's time at each number of rows, over the larger of its streaming and its arithmetic."""

import argparse
import statistics
from functools import partial
from typing import Final

import numpy as np
from formats import seconds
from method import print_table

import bitlathe as bl

FORMATS: Final = ["int4_g32", "q4_k", "q6_k", "q8_0", "iq4_xs"]
COLUMNS, DEPTH, MANY_ROWS = 57344, 2048, 256  # Even at 4 bits, twice a last cache of 32 MiB.


def excesses(format: str, counts: list[int], shape: tuple[int, int], rounds: int) -> list[float]:
    """Streaming is the time of one row, and arithmetic the share of many rows' time. Each round takes both afresh."""
    random = np.random.default_rng(0)
    x = random.standard_normal((MANY_ROWS, shape[1]), np.float32)
    weight = bl.quantize(random.standard_normal(shape, np.float32), format, method="nearest")
    runs = {m: partial(bl.linear, x[:m], weight, activations="int8_g32") for m in (MANY_ROWS, 1, *counts)}
    whole = runs[MANY_ROWS]()
    if not all(np.array_equal(run(), whole[:m]) for m, run in runs.items()):
        raise SystemExit(f"the rows of a product with {format} depend on their number")
    times = [{m: seconds(run) for m, run in runs.items()} for _ in range(rounds)]
    return [statistics.median(t[m] / max(t[1], m * t[MANY_ROWS] / MANY_ROWS) for t in times) for m in counts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--rows", type=int, nargs="+", default=[*range(1, 65)])
    parser.add_argument("--shape", type=int, nargs=2, default=(COLUMNS, DEPTH), metavar=("N", "K"))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    columns = [excesses(format, arguments.rows, arguments.shape, arguments.rounds) for format in arguments.formats]
    rows = [[str(m), *(f"{each:.2f}" for each in own)] for m, *own in zip(arguments.rows, *columns, strict=True)]
    print_table(["Rows", *arguments.formats], [*rows, ["Worst", *(f"{max(column):.2f}" for column in columns)]])


if __name__ == "__main__":
    main()
