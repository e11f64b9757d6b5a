"""Schedules that move the least data, from the solver's tilings."""

from dataclasses import replace

from bitlathe.lang.nests import Heart, attempted, isolated, steps_between, tiled, unused
from bitlathe.lang.procedures import Procedure, kernel_of
from bitlathe.lang.schedules import Schedule
from bitlathe.solver.convolution import split_filters
from bitlathe.solver.hierarchy import Plan, plan_as_given
from bitlathe.solver.tiling import cuts_of
from bitlathe.targets.host import describe_target
from bitlathe.targets.target import Level, Target


def one_level(procedure: Procedure, memory: int, splits_filters: bool) -> Schedule:
    p, heart = _largest(procedure)
    nest = heart.nest()
    if splits_filters and (form := split_filters(nest)):
        phases = {}  # By their place among the split nest's loops.
        for name, row in zip(nest.loops, form.matrix, strict=True):
            if max(row) > 1:
                phases[row.index(1)] = phase = unused(p, f"{name}_phase")
                p = p.split(name, max(row), names=(name, phase))
        nest = replace(form.nest, loops=(*nest.loops, *(phases[place] for place in sorted(phases))))
    target = Target("one memory", [Level("memory", memory, 1), Level("main memory", None, 1)])
    return steps_between(procedure, _following(p, plan_as_given(nest, target)))


def all_levels(procedure: Procedure, target: str | Target | None) -> Schedule:
    p, heart = _largest(procedure)
    return steps_between(procedure, _following(p, plan_as_given(heart.nest(), describe_target(target))))


def _largest(procedure: Procedure) -> tuple[Procedure, Heart]:
    return isolated(procedure, lambda p: Heart.of(kernel_of(p).body))


def _following(p: Procedure, plan: Plan) -> Procedure:
    """Down to the tile that the nearest level holds. Loops that its outermost units share out become parallel."""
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
