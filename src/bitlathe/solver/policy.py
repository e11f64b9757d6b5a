"""The one policy for every kernel on a CPU: of its candidate schedules, take the one whose last core finishes first.

A template or a rule gives its candidates: their tile loops, what they stage, and the cycles of their arithmetic.
The split across cores, the traffic at each cache and the time all follow from that, here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from bitlathe.solver.caches import CacheModel, Staging
from bitlathe.solver.footprint import Numbers, product
from bitlathe.solver.nest import Nest
from bitlathe.solver.tiling import Cut, tiles
from bitlathe.targets.cpu import Cpu

SAMPLED_ROWS: Final = (256, 16, 4, 1)  # Where a number of rows is symbolic, these stand for the ranges around them.
_TASK_CYCLES: Final = 200  # Claiming a task and entering its loops.
_SHARING_CYCLES: Final = 3000  # Handing work and its data to other cores, and waiting for them.
_EXPOSED_NEAR: Final = 0.2  # The share of a transfer from the second cache that arithmetic does not hide.
_EXPOSED_FAR: Final = 0.6  # And of one from beyond it.
_RAMP_BYTES: Final = 128  # What each new run costs beyond the private caches, until a prefetcher has caught on.
_LATEST_CORE: Final = 0.04  # Cores never run quite in step. The last ends half a task late, or this share at most.


@dataclass(frozen=True, slots=True)
class Candidates:
    """Schedules of one nest that have the same loops. Each number may be an array, with an entry for each of them."""

    nest: Nest
    task_cuts: tuple[Cut, ...]  # A step of all of these is a task.
    inner_cuts: tuple[Cut, ...]
    compute: Numbers  # Cycles of the whole nest, on one core whose data is always at hand.
    stagings: Mapping[int, Staging] = field(default_factory=dict)  # Their cuts are counted from the first task cut.
    drag: Numbers = 1.0  # How many times slower than the levels' bandwidths it draws data.


@dataclass(frozen=True, slots=True)
class Prediction:
    cycles: Numbers
    tasks: Numbers
    cuts: tuple[Cut, ...]  # With the spatial ones that give a core its share.
    traffic: tuple[Numbers, ...]  # For each cache, one core's bytes between it and the next level.


def predict(candidates: Candidates, cpu: Cpu) -> Prediction:
    nest = candidates.nest
    shares, tasks = _core_shares(nest, candidates.task_cuts, cpu.cores)
    cuts = (*shares, *candidates.task_cuts, *candidates.inner_cuts)
    stagings = {j: Staging(s.cut + len(shares), s.bits, s.applies) for j, s in candidates.stagings.items()}
    model, busy = CacheModel(nest, cuts, stagings, cpu.family.line_bytes), np.minimum(tasks, cpu.cores)

    traffic, transfers = [], []
    for index, (cache, source) in enumerate(zip(cpu.levels, cpu.levels[1:], strict=False)):
        moved = model.traffic(cache, np.minimum(busy, cpu.cores // cpu.copies(index)))
        traffic.append(sum(moved))
        if index:
            moved = [nbytes * (1 + _RAMP_BYTES / run) for nbytes, run in zip(moved, model.runs, strict=True)]
        transfers.append(sum(moved) * cpu.cores / cpu.copies(index + 1) / source.bandwidth)
    # A line from far away passes through the nearer levels meanwhile, so only what each level adds is counted.
    near, *far = (
        candidates.drag * time * (1 - np.minimum(further / np.maximum(own, 1), 1))
        for time, own, further in zip(transfers, traffic, [*traffic[1:], 0], strict=True)
    )

    compute = candidates.compute / busy
    task = _TASK_CYCLES + _overlapped(compute, near, sum(far)) * busy / tasks
    even = task * np.ceil(tasks / busy)
    return Prediction(
        even + (busy > 1) * (_SHARING_CYCLES + np.minimum(task / 2, _LATEST_CORE * even)), tasks, cuts, tuple(traffic)
    )


def choose(samples: list[Candidates], cpu: Cpu) -> tuple[int, float]:
    """The best candidate and its cycles. Given the same ones at several sizes, it is the best by geometric mean."""
    cycles = np.atleast_1d(product(predict(sample, cpu).cycles for sample in samples) ** (1 / len(samples)))
    return int(cycles.argmin()), float(cycles.min())


def task_sides(extent: int, unit: int = 1) -> list[int]:
    """Multiples of `unit` that deal an extent into 1, 2, 3, 4, 6, 8, 12, ... nearly equal parts, the largest first."""
    units = -(-extent // unit)
    counts = (count << doublings for doublings in range(units.bit_length() + 1) for count in (1, 3))
    return sorted({unit * -(-units // count) for count in counts}, reverse=True)


def _overlapped(compute: Numbers, near: Numbers, far: Numbers) -> Numbers:
    """Arithmetic beside transfers from the second cache, and from beyond it. Stalls fade as transfers come to rule."""
    transfer, stalls = near + far, _EXPOSED_NEAR * near + _EXPOSED_FAR * far
    return np.maximum(compute, transfer) + stalls * np.minimum(compute / transfer, 1) ** 2


def _core_shares(nest: Nest, task_cuts: tuple[Cut, ...], cores: int) -> tuple[list[Cut], Numbers]:
    """Each core takes a contiguous range of the tasks, so the outermost loops are shared out first."""
    shares, tasks, left = [], 1.0, float(cores)
    for cut, (sides, steps) in zip(task_cuts, tiles(nest, task_cuts), strict=True):
        parts = np.minimum(np.ceil(steps - 1e-9), left)
        if np.any(parts > 1):
            side = product(sides[loop] for loop in cut.axis) * steps / parts
            shares.append(Cut(cut.axis, np.where(parts > 1, side, np.inf), spatial=True))
        tasks, left = tasks * np.ceil(steps - 1e-9), left / parts
    return shares, tasks
