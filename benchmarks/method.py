"""The one way that anything is timed here: the sides in turn, a warm-up, then the median."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Final, TypeAlias

Rate: TypeAlias = Callable[[], float]
Results: TypeAlias = dict[str, dict[str, float]]  # By the work, and then by the side.

OURS: Final = "Bitlathe"
_SETTLE_SECONDS = 0.3  # Lets the last side's spinning threads fall asleep.


def in_turn(sides: Mapping[str, Rate], rounds: int) -> dict[str, float]:
    return {name: statistics.median(rates) for name, rates in each_round(sides, rounds).items()}


def each_round(sides: Mapping[str, Rate], rounds: int) -> dict[str, list[float]]:
    """Shared machines drift within minutes, so every round runs every side."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for round_ in range(rounds + 1):
        for name, side in sides.items():
            time.sleep(_SETTLE_SECONDS)
            rates[name].append(side())
            print(f"  {'warm-up' if round_ == 0 else round_}: {name} {rates[name][-1]:.1f}", file=sys.stderr)
    return {name: values[1:] for name, values in rates.items()}


def rate_of(run: Callable[[], object], work: float, seconds: float = 0.5) -> Rate:
    """Billions of units of `work` per second, over as many runs as fill `seconds`."""

    def measure() -> float:
        run()
        runs, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            run()
            runs += 1
        return work * runs / elapsed / 1e9

    return measure


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows)), "", sep="\n", flush=True)
