"""The one policy for every kernel on a CPU: of its candidate schedules, take the one whose last core finishes first.

A template or a rule gives its candidates: their tile loops, what they stage, and the cycles of their arithmetic.
The split across cores, the traffic at each cache and the time all follow from that, here.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Final

import numpy as np

from bitlathe.analysis.footprint import Numbers, product
from bitlathe.analysis.lower_bounds import least_bits
from bitlathe.analysis.nest import Nest
from bitlathe.analysis.tiling import Cut, tiles
from bitlathe.schedule.caches import CacheModel, Staging, most_held, usable_bytes
from bitlathe.targets.cpu import Cpu

# Where a number of rows is symbolic, these stand for the ranges around them.
SAMPLED_ROWS: Final = (256, 16, 8, 4, 1)
_TASK_CYCLES: Final = 200  # Claiming a task and entering its loops.
_SHARING_CYCLES: Final = 3000  # Handing work and its data to other cores, and waiting for them.
_EXPOSED_NEAR: Final = 0.05  # The share of a transfer from the second cache that arithmetic does not hide.
_EXPOSED_FAR: Final = 0.3  # The same share of a transfer from beyond the second cache.
_RAMP_BYTES: Final = 128  # What each new run costs beyond the private caches, until a prefetcher has caught on.
_LATEST_CORE: Final = 0.04  # Cores never run quite in step. The last ends half a task late, or this share at most.


@dataclass(frozen=True, slots=True)
class Candidates:
    """Schedules of one nest that have the same loops. Each number may be an array, with an entry for each of them."""

    nest: Nest
    task_cuts: tuple[Cut, ...]  # The outer tile loops. One step of all of them together is a task.
    inner_cuts: tuple[Cut, ...]
    compute: Numbers  # Cycles of the whole nest, on one core whose data is always at hand.
    stagings: Mapping[int, Staging] = field(default_factory=dict)  # Their cuts are counted from the first task cut.
    drag: Numbers = 1.0  # How many times slower than the levels' bandwidths it draws data.
    prefetched: tuple[int, ...] = ()  # The accesses whose runs cost nothing to start.


@dataclass(frozen=True, slots=True)
class Prediction:
    cycles: Numbers
    tasks: Numbers
    cuts: tuple[Cut, ...]  # All tile loops, starting with the spatial ones that give a core its share.
    traffic: tuple[Numbers, ...]  # For each cache, one core's bytes between it and the next level.


def predict(candidates: Candidates, cpu: Cpu) -> Prediction:
    """Each candidate's time and traffic. Every cache moves whole granules of its own size."""
    nest = candidates.nest
    shares, tasks = _core_shares(nest, candidates.task_cuts, cpu.cores)
    cuts = (*shares, *candidates.task_cuts, *candidates.inner_cuts)
    stagings = {j: Staging(s.cut + len(shares), s.bits, s.applies) for j, s in candidates.stagings.items()}
    caches, busy = cpu.levels[:-1], np.minimum(tasks, cpu.cores)
    models = {granule: CacheModel(nest, cuts, stagings, granule) for granule in {cache.granule for cache in caches}}

    sharers = (np.minimum(busy, cpu.cores // cpu.copies(index)) for index in range(len(caches)))
    moved = [models[cache.granule].traffic(cache, count) for cache, count in zip(caches, sharers, strict=True)]
    runs = [np.inf if at in candidates.prefetched else run for at, run in enumerate(models[caches[-1].granule].runs)]
    transfer, stalls = (candidates.drag * time for time in _transfer_cycles(moved, runs, cpu))

    compute = candidates.compute / busy
    # Stalls add to the arithmetic's time, and so matter less the more that transfers set the pace.
    combined = np.maximum(compute, transfer) + stalls * np.minimum(compute / transfer, 1) ** 2
    task = _TASK_CYCLES + combined * busy / tasks
    even = task * np.ceil(tasks / busy)
    waiting = (busy > 1) * (_SHARING_CYCLES + np.minimum(task / 2, _LATEST_CORE * even))
    return Prediction(even + waiting, tasks, cuts, tuple(map(sum, moved)))


def overlapped(*times: float) -> float:
    """The time of work that runs side by side: the longest, and more the closer that the others come to it."""
    return math.pow(sum(time**4 for time in times), 1 / 4)


def choose(samples: list[Candidates], cpu: Cpu) -> tuple[int, float]:
    """The position and the cycles of the fastest candidate, by geometric mean over `samples` at several sizes."""
    cycles = np.atleast_1d(product(predict(sample, cpu).cycles for sample in samples) ** (1 / len(samples)))
    return int(cycles.argmin()), float(cycles.min())


def cycles_floor(nest: Nest, cpu: Cpu) -> Callable[[float], float]:
    """From the cycles of a candidate's arithmetic to cycles that `predict` never undercuts, whatever its tiles.

    It is the policy's own formula, with the communication lower bound in place of the traffic at each cache.
    """
    copies = np.array([cpu.copies(index) for index in range(len(cpu.levels) - 1)])
    memories = np.array([8 * most_held(cache) for cache in cpu.levels[:-1]])
    moved = least_bits(nest, memories, copies) / 8 * copies / cpu.cores
    transfer, stalls = _transfer_cycles([[nbytes] for nbytes in moved], [np.inf], cpu)
    # Up to half the arithmetic's time, stalls count in full, or else the transfers that hide them take longer still.
    return lambda compute: float(max(compute / cpu.cores + min(stalls, compute / cpu.cores / 2), transfer))


def cache_bits(cpu: Cpu) -> list[float]:
    """For each cache, the room that one core can count on."""
    return [8 * usable_bytes(cache) * cpu.copies(index) / cpu.cores for index, cache in enumerate(cpu.levels[:-1])]


def task_sides(extent: int, unit: int = 1) -> list[int]:
    """Multiples of `unit` that cut an extent into 1, 2, 3, 4, 6, 8, 12, ... nearly equal parts, the largest first."""
    units = -(-extent // unit)
    counts = (count << doublings for doublings in range(units.bit_length() + 1) for count in (1, 3))
    return sorted({unit * -(-units // count) for count in counts}, reverse=True)


def _transfer_cycles(moved: list[list[Numbers]], runs: list[Numbers], cpu: Cpu) -> tuple[Numbers, Numbers]:
    """The cycles to move each array's bytes at each cache, and the part of them that arithmetic does not hide."""
    transfer = stalls = 0.0
    for index, (own, further) in enumerate(pairwise([*moved, [0]])):
        # A line from far away passes through the nearer levels meanwhile, so only what each level adds is counted.
        added = 1 - np.minimum(sum(further) / np.maximum(sum(own), 1), 1)
        per_byte = added * cpu.cores / cpu.copies(index + 1) / cpu.levels[index + 1].bandwidth
        ramps = _RAMP_BYTES * sum(nbytes / run for nbytes, run in zip(own, runs, strict=True)) if index else 0
        transfer = transfer + per_byte * (sum(own) + ramps)
        stalls = stalls + per_byte * (sum(own) * (_EXPOSED_FAR if index else _EXPOSED_NEAR) + ramps)
    return transfer, stalls


def _core_shares(nest: Nest, task_cuts: tuple[Cut, ...], cores: int) -> tuple[list[Cut], Numbers]:
    """The cuts that give a core its contiguous range of the tasks, outermost loop first, and the number of tasks."""
    shares, tasks, left = [], 1.0, float(cores)
    for cut, (sides, steps) in zip(task_cuts, tiles(nest, task_cuts), strict=True):
        parts = np.minimum(np.ceil(steps - 1e-9), left)
        if np.any(parts > 1):
            side = product(sides[loop] for loop in cut.axis) * steps / parts
            shares.append(Cut(cut.axis, np.where(parts > 1, side, np.inf), spatial=True))
        tasks, left = tasks * np.ceil(steps - 1e-9), left / parts
    return shares, tasks
