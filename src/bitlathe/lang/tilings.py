"""Schedules that move the least data, from the solver's tilings."""

from dataclasses import replace

from bitlathe.analysis.accelerator.hierarchy import AcceleratorSchedule, plan_as_given
from bitlathe.analysis.convolution import split_filters
from bitlathe.analysis.tiling import cuts_of
from bitlathe.lang.nests import LoopNest, attempted, isolated, tiled, unused
from bitlathe.lang.primitives import Scheduled, kernel_of
from bitlathe.targets.host import describe_target
from bitlathe.targets.target import Level, Target


def one_level(procedure: Scheduled, memory: int, splits_filters: bool) -> Scheduled:
    """Tile the largest nest by the HBL program's solution for `memory` bytes, refined to whole numbers."""
    p, hottest = _largest(procedure)
    nest = hottest.nest()
    if splits_filters and (form := split_filters(nest)):
        phases = {}  # By their place among the split nest's loops.
        for name, row in zip(nest.loops, form.matrix, strict=True):
            if max(row) > 1:
                phases[row.index(1)] = phase = unused(p, f"{name}_phase")
                p = p.split(name, max(row), names=(name, phase))
        nest = replace(form.nest, loops=(*nest.loops, *(phases[place] for place in sorted(phases))))
    target = Target("one memory", [Level("memory", memory, 1), Level("main memory", None, 1)])
    return _following(p, plan_as_given(nest, target))


def all_levels(procedure: Scheduled, target: str | Target | None) -> Scheduled:
    """Tile the largest nest for every level of a target, by the mixed-integer program."""
    p, hottest = _largest(procedure)
    return _following(p, plan_as_given(hottest.nest(), describe_target(target)))


def _largest(procedure: Scheduled) -> tuple[Scheduled, LoopNest]:
    return isolated(procedure, lambda p: LoopNest.of(kernel_of(p).body))


def _following(p: Scheduled, plan: AcceleratorSchedule) -> Scheduled:
    """Tile a nest by a plan, down to the nearest level. Loops that the outermost units share out become parallel."""
    nest, nearest = plan.loops.nest, plan.stages[1]
    cuts = plan.cuts(1) + cuts_of(nearest.own, nearest.order, spatial=True)
    sides = [(nest.loops[cut.axis[0]], int(cut.side)) for cut in cuts]
    p, made, inside = tiled(p, dict(zip(nest.loops, nest.extents, strict=True)), sides)
    p = p.reorder(*filter(None, made), *inside)
    order, shared = [*filter(None, made), *inside], 0
    for name in (name for name, cut in zip(made, cuts, strict=True) if name and cut.spatial):
        moved = [*order[:shared], name, *(other for other in order[shared:] if other != name)]
        if (parallel := attempted(p, lambda p: p.reorder(*moved).parallel(name))) is not p:  # noqa: B023
            p, order, shared = parallel, moved, shared + 1
    return p
