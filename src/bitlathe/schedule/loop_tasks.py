"""Tasks and loop order for a nest that has no template."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from bitlathe.analysis.footprint import Numbers
from bitlathe.analysis.nest import Nest
from bitlathe.analysis.tiling import Cut
from bitlathe.schedule.policy import Candidates, choose, task_sides
from bitlathe.targets.cpu import Cpu

_LEAST_TASK_CYCLES: Final = 3000


@dataclass(frozen=True, slots=True)
class Body:
    """One step of a nest's independent loops, which come first among its loops."""

    units: tuple[int, ...]  # The iterations that a step takes along each independent loop.
    cycles: float  # For each iteration of the nest.


@dataclass(frozen=True, slots=True)
class RuleSchedule:
    loop: int  # Goes outermost, and is divided among tasks.
    steps: int  # The steps of that loop in one task.
    is_blocked: bool  # Whether those steps run innermost, so that a task walks the other loops once and not each step.


def solve_rule(samples: Sequence[Nest], body: Body, cpu: Cpu) -> RuleSchedule:
    """The fastest tasks over `samples`: a nest at some symbolic sizes, largest first. Several keep its loop order."""
    extents = samples[0].extents
    longest = sorted(range(len(body.units)), key=lambda loop: body.units[loop] / extents[loop])[:2]
    loops = sorted({0, *longest}) if len(samples) == 1 else [0]
    found = []
    for loop in loops:
        steps = -(-extents[loop] // body.units[loop])
        counts = task_sides(steps)
        if len(samples) > 1:  # A size may be far larger than any sample, and its tasks must not be tiny then.
            least = math.ceil(_LEAST_TASK_CYCLES * steps / (samples[0].iterations * body.cycles))
            counts = [count for count in counts if count >= least] or [least]
        for is_blocked in (False, True) if len(loops) > 1 else (False,):
            tried = [rule_candidates(nest, body, loop, np.array(counts), is_blocked) for nest in samples]
            best, cycles = choose(tried, cpu)
            found.append((cycles, RuleSchedule(loop, counts[best], is_blocked)))
    return min(found, key=lambda entry: entry[0])[1]


def rule_candidates(nest: Nest, body: Body, loop: int, steps: Numbers, is_blocked: bool) -> Candidates:
    side, extent = steps * body.units[loop], nest.extents[loop]
    others = [Cut((other,), unit) for other, unit in enumerate(body.units) if other != loop]
    own = Cut((loop,), body.units[loop])
    # The last task's spare steps are skipped by a guard, which takes a cycle.
    spare = (np.ceil(extent / side) * side - extent) / body.units[loop]
    guards = spare * np.prod([nest.extents[cut.axis[0]] / cut.side for cut in others])
    inner = (*others, own) if is_blocked else (own, *others)
    return Candidates(nest, (Cut((loop,), side),), inner, nest.iterations * body.cycles + guards)
