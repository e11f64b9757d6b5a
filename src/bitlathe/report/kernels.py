"""One kernel's findings on a machine of scratchpads: its schedule, and its traffic at each level."""

import math
from dataclasses import replace
from typing import Final

from bitlathe.analysis.accelerator.hierarchy import AcceleratorSchedule, plan
from bitlathe.analysis.findings import Boundary, KernelFindings, boundary, exponent_of, loops_of
from bitlathe.analysis.lower_bounds import lower_bound
from bitlathe.analysis.nest import Nest
from bitlathe.analysis.simulator.memories import through_cache, through_scratchpad
from bitlathe.analysis.simulator.replay import replay
from bitlathe.ir.expr import ceil_div
from bitlathe.targets.target import Target

SIMULATED_ITERATIONS: Final = 1 << 20  # More would keep a user waiting.


def on_scratchpads(
    name: str, calls: int, nest: Nest, bounded: Nest, target: Target, has_speeds: bool
) -> KernelFindings:
    chosen, hertz = plan(nest, target), 1e9 * target.gigahertz
    names, levels, tiles, choices = chosen.loops.nest.loops, [], {}, {}
    for index, (level, stage) in enumerate(zip(target.levels, chosen.stages, strict=True)):
        if level.mesh:
            spread = zip(names, stage.shared, stage.own, strict=True)
            factors = {loop: ceil_div(shared, own) for loop, shared, own in spread if shared > own}
            tiles[f"{' x '.join(map(str, level.mesh))} units of {level.name}"] = factors
        running = [names[loop] for loop in stage.order if stage.shared[loop] < chosen.tile(index)[loop]]
        if running and (index or level.mesh):
            choices[f"order in {level.name}"] = ", ".join(running)
        if level.capacity is not None:
            tiles[level.name] = dict(zip(names, chosen.tile(index), strict=True))
            levels.append(_fed_level(chosen, nest, bounded, index))
    if names != nest.loops:
        choices["loops"] = f"tiles are boxes in {', '.join(names)}"
    return KernelFindings(
        name,
        calls,
        "simulated",
        None,
        None,
        loops_of(nest),
        tiles,
        choices,
        exponent_of(bounded),
        levels,
        2 * nest.iterations,
        math.ceil(chosen.traffic(len(target.levels) - 1) / 8),
        2 * target.copies(-1) * hertz if has_speeds else None,
        chosen.cycles / hertz if has_speeds else None,
    )


def _fed_level(chosen: AcceleratorSchedule, nest: Nest, bounded: Nest, index: int) -> Boundary:
    """The copies of a level that one memory feeds count as one, since what several of them need is sent once."""
    target = chosen.target
    level, copies = target.levels[index], target.copies(index + 1)
    capacity = target.capacity(index) * target.copies(index) // copies
    found = boundary(
        level.name, capacity, copies, chosen.traffic(index + 1), lower_bound(bounded, 8 * capacity, copies)
    )
    if chosen.loops.nest.iterations > SIMULATED_ITERATIONS or nest != bounded:  # Only an exact nest can be replayed.
        return found
    trace = replay(nest, chosen.cuts(index + 1), chosen.loops)
    traffic = through_cache(trace, replace(level, capacity=capacity)) if level.ways else through_scratchpad(trace)
    return replace(found, simulated_bytes=math.ceil(traffic.bits / 8))
