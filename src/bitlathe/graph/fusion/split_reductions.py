"""Split a long reduction in two kernels, so that threads can share it: one for its blocks, and one to combine them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from bitlathe.analysis.access_patterns import nominal
from bitlathe.graph.backend import Backend
from bitlathe.graph.groups import Group, Grouped
from bitlathe.graph.passes.reductions import over
from bitlathe.ir.affine import is_size
from bitlathe.ir.builder import array
from bitlathe.ir.compute import Compute, reductions_in
from bitlathe.ir.expr import Cast, Const, Expr, Reduce
from bitlathe.ir.walk import substitute
from bitlathe.schedule.merge_loops import merge_loops
from bitlathe.schedule.reductions import in_blocks, suits_lanes

WORTH_SHARING: Final = 1 << 16  # Terms.
RESULTS_PER_UNIT: Final = 2  # With so many for each core or multiprocessor, they are all busy anyway.


def split_reductions(grouped: Grouped, backend: Backend) -> Grouped:
    groups, temporaries = list[Group](), set(grouped.temporaries)
    for group in grouped.groups:
        if isinstance(group, Compute) and len(steps := [*_split(group, backend)]) > 1:
            groups += steps
            temporaries.update(step.output for step in steps[:-1])
        else:
            groups.append(group)
    return replace(grouped, groups=groups, temporaries=temporaries)


def result_count(definition: Compute) -> int:
    return math.prod(map(nominal, definition.shape))


def term_count(reduction: Reduce) -> int:
    """The terms of a reduction and of those inside it. A symbolic number of them is taken to be large."""
    is_symbolic = is_size(reduction.extent) and not isinstance(reduction.extent, Const)
    own = WORTH_SHARING if is_symbolic else nominal(reduction.extent)
    return own * max(map(term_count, reductions_in(reduction.body)), default=1)


def _split(definition: Compute, backend: Backend) -> Iterator[Compute]:
    if any(_may_split(reduction, definition, backend) for reduction in reductions_in(definition.value)):
        definition = merge_loops(definition)
        for reduction in reductions_in(definition.value):
            should_split = is_size(reduction.extent) and backend.should_split(reduction, definition)
            if should_split and (steps := _in_two(reduction, definition, backend)):
                partial, total = steps
                yield from _split(partial, backend)
                definition = replace(definition, value=substitute(definition.value, {reduction: total}))
    yield definition


def _may_split(reduction: Reduce, definition: Compute, backend: Backend) -> bool:
    """A quick test, before the definition's loops are merged."""
    count = result_count(definition)
    has_few_results = count <= RESULTS_PER_UNIT * backend.units
    return term_count(reduction) * count >= WORTH_SHARING and (has_few_results or not suits_lanes(reduction))


def _in_two(reduction: Reduce, definition: Compute, backend: Backend) -> tuple[Compute, Expr] | None:
    """The terms of its outermost loop, if they are reductions themselves, and its value from those."""
    (outer,) = reductions_in(in_blocks(reduction))
    if not reductions_in(outer.body):
        return None
    term = outer.body.source if isinstance(outer.body, Cast) else outer.body
    loops = {outer.axis: outer.extent} | definition.domain
    partial = over("partial", loops, term)
    if not backend.keeps_sum_order:  # It adds as a tree, which needs no wider type.
        return partial, Reduce(outer.op, outer.axis, outer.extent, partial.output[tuple(loops)].cast(reduction.dtype))
    # Side by side, they would be taken in lanes, and so in another order.
    spare = () if definition.axes else (0,)
    terms = array("partial", term.dtype, *partial.shape, *(2 for _ in spare))
    total = Reduce(outer.op, outer.axis, outer.extent, terms[*loops, *spare].cast(outer.dtype))
    return replace(partial, place=terms[*partial.axes, *spare]), total.cast(reduction.dtype)
