"""Everything that is not a template: its plain loops, rewritten by rule with the scheduling primitives."""

import math
from contextlib import suppress
from dataclasses import dataclass

from bitlathe.dsl.compute import Compute, loop_nest
from bitlathe.dsl.schedule import parallel, reorder, split, vectorize
from bitlathe.errors import ScheduleError
from bitlathe.ir.affine import bounds, lane_stride
from bitlathe.ir.expr import Buffer, Const, Expr, Reduce, Var, iota
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.walk import loads, substitute, walk
from bitlathe.solver.tasks import iterations_per_task
from bitlathe.targets.target import Target


@dataclass(frozen=True, slots=True)
class ByRule(Composite):
    definition: Compute

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.definition.output,)

    def build(self, target: Target) -> Kernel:
        """Vectorise the loop that walks memory most nearly in order, and deal the outermost to the threads."""
        definition = self.definition
        kernel, axes = loop_nest(definition, "rule"), list(definition.axes)
        reductions = [node for node in walk(definition.value) if isinstance(node, Reduce)]
        extents = dict(zip(reversed(axes), reversed(definition.shape), strict=True))
        extents |= {reduction.axis: reduction.extent for reduction in reductions}
        sizes = {var: _typical(extent) for var, extent in extents.items()}

        def cost(var: Var) -> tuple[bool, int]:
            # A symbolic extent is often 1, as a batch is when decoding, and would leave the other lanes idle.
            return not isinstance(extents[var], Const) or sizes[var] <= 1, self._gathers(var, target.lanes)

        work = math.prod(size for var, size in sizes.items() if var not in axes[:1])  # In one outermost iteration.
        for var in sorted(extents, key=cost):
            # A reduction takes several vectors at a time, since each trip ends by folding its lanes.
            lanes = _lanes(sizes[var], target.lanes if var in axes else 4 * target.lanes)
            with suppress(ScheduleError):  # Then the next best loop is tried.
                trial, outer, inner = split(kernel, var, lanes)
                order = [outer if axis is var else axis for axis in axes]
                kernel = vectorize(reorder(trial, *order, inner) if var in axes else trial, inner)
                work, axes = work * (lanes if var in axes[:1] else 1), order
                break

        if not axes:
            return kernel
        kernel, tasks, _ = split(kernel, axes[0], iterations_per_task(work, target))
        return parallel(kernel, tasks)

    def _gathers(self, var: Var, lanes: int) -> int:
        """The accesses that would be neither contiguous nor uniform if `var` were spread over lanes."""
        accesses = loads(self.definition.place, self.definition.value)
        offsets = tuple(access.buffer.offset(access.indices) for access in accesses)
        forms = map(lane_stride, simplify(substitute(offsets, {var: var * lanes + iota(lanes)})))
        return sum(form is None or form[1] not in (0, 1) for form in forms)


def _typical(extent: Expr) -> float:
    """A symbolic extent is taken to be a few hundred, as the rows of a batch are."""
    high = bounds(extent).high
    return 256 if math.isinf(high) else high


def _lanes(extent: float, most: int) -> int:
    """No more than the least power of two that covers the extent."""
    return min(most, 1 << max(int(extent) - 1, 1).bit_length())
