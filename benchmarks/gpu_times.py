"""Time `linear` on a GPU beside cuBLAS and PyTorch's int4 kernel. Every result is checked before it is timed."""

import argparse
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import numpy as np
import torch
from gpu_goals import CUBLAS, OURS, ROWS, SHAPES
from gpu_stages import record
from gpu_weights import enlarged

import bitlathe as bl
from bitlathe.targets.cuda_driver import card

_DEVICE: Final = "cuda"
_TORCH_INT4: Final = "PyTorch int4"
_SAMPLE_ROWS: Final = 256
_GROUP: Final = 128
_ROUNDS: Final = 7
_ROUND_MILLISECONDS: Final = 30
_CALLS_PER_GRAPH: Final = 8  # Of a short product, so that the gap between two replays counts for little.
_MOST_SHORT_ROWS: Final = 128


@dataclass(frozen=True, slots=True)
class Side:
    multiply: Callable[[Any], Any]
    sample: Any  # The exact values of the rows that its weight repeats, in f64.
    dtype: Any = torch.float16
    tolerance: float = 3e-3


def compare(format: str, n: int, k: int, every_m: Sequence[int]) -> Iterator[dict[str, Any]]:
    values = np.random.default_rng(0).standard_normal((_SAMPLE_ROWS, k), np.float32) / np.float32(k**0.5)
    sample = bl.quantize(values, format, method="nearest")
    weight, picked = enlarged(sample, n, card(0, None))
    exact, rows = torch.from_numpy(sample.dequantize()).to(_DEVICE).double(), torch.from_numpy(picked).to(_DEVICE)
    sides = {
        OURS: Side(partial(bl.linear, weight=weight), exact),
        CUBLAS: Side(partial(torch.nn.functional.linear, weight=exact.half()[rows]), exact),
    }
    absent = {}
    if format == f"int4_g{_GROUP}":
        try:
            sides[_TORCH_INT4] = _torch_int4(k, rows)
        except (AttributeError, RuntimeError) as error:  # It is private to PyTorch, and has changed before.
            absent[_TORCH_INT4] = str(error)
    for m in every_m:
        x, timers, errors = torch.randn(m, k, device=_DEVICE), {}, dict(absent)
        for name, side in sides.items():
            try:
                timers[name] = _checked_timer(side, x.to(side.dtype), rows)
            except (ValueError, RuntimeError) as error:
                errors[name] = str(error)
        times = _in_turn(timers)
        ratios = {peer: time / times[OURS] for peer, time in times.items() if peer != OURS and OURS in times}
        yield {"format": format, "m": m, "n": n, "k": k, "microseconds": times, "ratios": ratios, "errors": errors}


def _torch_int4(k: int, rows: Any) -> Side:
    """It takes only bf16, and has a zero point beside each scale. Its time does not depend on the codes."""
    codes = torch.randint(16, (_SAMPLE_ROWS, k), dtype=torch.uint8, device=_DEVICE)
    scales = ((1 + torch.rand(_SAMPLE_ROWS, k // _GROUP, device=_DEVICE)) / (8 * k**0.5)).bfloat16()
    exact = (codes.double() - 8) * scales.double().repeat_interleave(_GROUP, dim=1)
    packed = torch._convert_weight_to_int4pack((codes[:, 0::2] << 4 | codes[:, 1::2])[rows], 8)
    parts = torch.stack([scales, torch.zeros_like(scales)], dim=2)[rows].transpose(0, 1).contiguous()
    return Side(lambda x: torch._weight_int4pack_mm(x, packed, _GROUP, parts), exact, torch.bfloat16, 2e-2)


def _checked_timer(side: Side, x: Any, rows: Any) -> Callable[[], float]:
    """What gives the microseconds of one call, by replaying the very graph whose result was checked."""
    side.multiply(x)  # To compile and allocate, which a capture forbids.
    graph, calls = torch.cuda.CUDAGraph(), _CALLS_PER_GRAPH if len(x) <= _MOST_SHORT_ROWS else 1
    with torch.cuda.graph(graph):
        results = [side.multiply(x) for _ in range(calls)]
    results[-1].fill_(float("nan"))
    graph.replay()
    expected = (x.double() @ side.sample.T)[:, rows]
    if not (error := float((results[-1].double() - expected).norm() / expected.norm())) < side.tolerance:
        raise ValueError(f"the result is wrong: its relative error is {error:.3g}, and the limit {side.tolerance}.")
    replays = max(1, round(_ROUND_MILLISECONDS / _milliseconds(graph, 1)))
    return _Timer(graph, replays, calls, (x, results))


@dataclass(frozen=True, slots=True)
class _Timer:
    graph: Any
    replays: int
    calls: int
    arrays: object  # A graph does not keep its own alive.

    def __call__(self) -> float:
        return 1000 * _milliseconds(self.graph, self.replays) / (self.replays * self.calls)


def _milliseconds(graph: Any, replays: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _in_turn(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """As on a CPU, but with no pause between sides, in which a GPU would lower its clocks."""
    _warm_up, *rounds = ({name: timer() for name, timer in timers.items()} for _ in range(1 + _ROUNDS))
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+", choices=ROWS)
    torch.manual_seed(0)
    is_right = True
    for format in parser.parse_args().formats:
        for n, k in SHAPES:
            for result in compare(format, n, k, ROWS[format]):
                print(result)
                record(**result)
                is_right &= OURS not in result["errors"]
    raise SystemExit(0 if is_right else 1)


if __name__ == "__main__":
    main()
