"""How anything is timed on a GPU: each side's calls as one CUDA graph, whose results are checked, replayed in turn."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch

_ROUNDS: Final = 5
_ROUND_MILLISECONDS: Final = 20
_CACHES: Final = 3  # What a round of calls reads is so many times the L2 cache, so none finds its operands there.
_PROBE_BYTES: Final = 1 << 30


class WrongResult(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Side:
    calls: Sequence[Callable[[], Any]]  # Alike, but each with its own copy of the large operands.
    expected: Any
    tolerance: float


class Card:
    """The first GPU."""

    device, target, probe_bytes = "cuda", "cuda", _PROBE_BYTES

    @property
    def name(self) -> str:
        return str(torch.cuda.get_device_name(0))

    def copies(self, nbytes: int) -> int:
        """How many copies of an operand must be used in turn, for each to come from memory as a model's do."""
        return math.ceil(_CACHES * int(torch.cuda.get_device_properties(0).L2_cache_size) / nbytes)

    def recorded(self, calls: Sequence[Callable[[], Any]]) -> tuple[Callable[[], object], list[Any]]:
        """What makes the calls again, and the arrays that then get their results."""
        for call in calls:  # To compile, allocate and upload, which a capture forbids.
            call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = [call() for call in calls]
        return graph.replay, results

    def milliseconds(self, replay: Callable[[], object], count: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(count):
            replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    def microseconds(self, sides: Mapping[str, Side]) -> dict[str, float]:
        """Of one call by each side. There is no pause between sides, in which a GPU would lower its clocks."""
        timers = {name: self._timer(name, side) for name, side in sides.items()}
        _warm_up, *rounds = ({name: timer() for name, timer in timers.items()} for _ in range(1 + _ROUNDS))
        return {name: statistics.median(times[name] for times in rounds) for name in timers}

    def bandwidth(self) -> float:
        """Bytes a second: the better of PyTorch's sum, and its copy with both directions counted."""
        ones = torch.ones(self.probe_bytes // 4, device=self.device)
        sides = {
            "sum": Side([ones.sum], ones.new_tensor(len(ones)), 1e-3),
            "copy": Side([lambda: ones + 0], ones, 1e-9),
        }
        times = self.microseconds(sides)
        return 1e6 * self.probe_bytes * max(1 / times["sum"], 2 / times["copy"])

    def _timer(self, name: str, side: Side) -> Callable[[], float]:
        replay, results = self.recorded(side.calls)
        for result in results:
            result.fill_(math.nan)
        count = max(1, round(_ROUND_MILLISECONDS / self.milliseconds(replay, 1)))
        for result in results:
            if not (error := float((result.float() - side.expected).norm() / side.expected.norm())) < side.tolerance:
                raise WrongResult(f"the result of {name} has a relative error of {error:.3g}")
        return lambda: 1000 * self.milliseconds(replay, count) / (count * len(results))  # A graph keeps no array alive.


class Rehearsal(Card):
    """The emulator and PyTorch's CPU, which try the benchmark's own code. Their times mean nothing."""

    device, target, probe_bytes, name = "cpu", "emulate:sm_90a", 1 << 12, "A rehearsal, whose times mean nothing"

    def copies(self, nbytes: int) -> int:
        return 2

    def recorded(self, calls: Sequence[Callable[[], Any]]) -> tuple[Callable[[], object], list[Any]]:
        results = [call() for call in calls]
        kept = [result.clone() for result in results]
        return lambda: [*map(torch.Tensor.copy_, results, kept)], results

    def milliseconds(self, replay: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        replay()
        return 1000 * count * (time.perf_counter() - start)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
