"""Everything that is not a template: its plain loops, rewritten by rule with the scheduling primitives."""

import math
from dataclasses import dataclass

from bitlathe.dsl.compute import Compute, loop_nest
from bitlathe.dsl.schedule import parallel, reorder, split, vectorize
from bitlathe.ir.affine import Sum, bounds
from bitlathe.ir.expr import Buffer, Expr, Reduce, Var
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.walk import loads, variables, walk
from bitlathe.solver.tasks import iterations_per_task
from bitlathe.targets.target import Target


@dataclass(frozen=True, slots=True)
class ByRule:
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

        candidates = [*reversed(loops), *(reduction.axis for reduction in innermost)]
        best = max(candidates, key=lambda var: (sizes[var] > 1, self._contiguous_accesses(var)), default=None)
        if best in loops:
            kernel, outer, lanes = split(kernel, best, _lanes(sizes[best], target.lanes))
            loops[loops.index(best)] = outer
            sizes[outer], sizes[best] = sizes[best] / target.lanes, target.lanes
            kernel = vectorize(reorder(kernel, *loops, lanes), lanes)
        else:
            for axis in (reduction.axis for reduction in innermost if self._contiguous_accesses(reduction.axis)):
                # Several vectors at a time, since each trip ends by folding its lanes.
                kernel, _, lanes = split(kernel, axis, _lanes(sizes[axis], 4 * target.lanes))
                kernel = vectorize(kernel, lanes)

        if not loops:
            return kernel
        inner_work = math.prod(size for var, size in sizes.items() if var is not loops[0])
        kernel, tasks, _ = split(kernel, loops[0], iterations_per_task(inner_work, target))
        return parallel(kernel, tasks)

    def _contiguous_accesses(self, var: Var) -> int:
        return sum(
            bool(access.indices)
            and Sum.of(access.indices[-1]).terms.get(var) == 1
            and var not in variables(*access.indices[:-1])
            for access in loads(self.definition.place, self.definition.value)
        )


def _typical(extent: Expr) -> float:
    """A symbolic extent is taken to be a few hundred, as the rows of a batch are."""
    high = bounds(extent).high
    return 256 if math.isinf(high) else high


def _lanes(extent: float, most: int) -> int:
    """No more than the least power of two that covers the extent."""
    return min(most, 1 << max(int(extent) - 1, 1).bit_length())
