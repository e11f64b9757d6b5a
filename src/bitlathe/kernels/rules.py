"""Everything that is not a template: its plain loops, rewritten by rule with the scheduling primitives."""

import math
from dataclasses import dataclass

from bitlathe.dsl.compute import Compute, loop_nest
from bitlathe.dsl.schedule import parallel, reorder, split, vectorize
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
        kernel = loop_nest(definition, "rule")
        reductions = [node for node in walk(definition.value) if isinstance(node, Reduce)]
        innermost = [node for node in reductions if sum(isinstance(n, Reduce) for n in walk(node)) == 1]
        extents = dict(zip(definition.axes, definition.shape, strict=True)) | {r.axis: r.extent for r in reductions}
        sizes = {var: _typical(extent) for var, extent in extents.items()}
        loops = list(definition.axes)

        def cost(var: Var) -> tuple[bool, int]:
            # A symbolic extent is often 1, as a batch is when decoding, and would leave the other lanes idle.
            return not isinstance(extents[var], Const) or sizes[var] <= 1, self._gathers(var, target.lanes)

        best = min([*reversed(loops), *(reduction.axis for reduction in innermost)], key=cost, default=None)
        if best in loops:
            kernel, outer, lanes = split(kernel, best, _lanes(sizes[best], target.lanes))
            loops[loops.index(best)] = outer
            sizes[outer], sizes[best] = sizes[best] / target.lanes, target.lanes
            kernel = vectorize(reorder(kernel, *loops, lanes), lanes)
        elif best is not None:
            for axis in (reduction.axis for reduction in innermost if cost(reduction.axis) <= cost(best)):
                # Several vectors at a time, since each trip ends by folding its lanes.
                kernel, _, lanes = split(kernel, axis, _lanes(sizes[axis], 4 * target.lanes))
                kernel = vectorize(kernel, lanes)

        if not loops:
            return kernel
        inner_work = math.prod(size for var, size in sizes.items() if var is not loops[0])
        kernel, tasks, _ = split(kernel, loops[0], iterations_per_task(inner_work, target))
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
