"""Kernels that do not depend on each other as one, in which each has a range of the blocks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

from bitlathe.backends.gpu.launch import Launch
from bitlathe.codegen.emit_gpu import grid_loops
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import lift, static
from bitlathe.ir.stmt import Kernel, Let


def side_by_side(launches: Iterable[Launch]) -> list[Launch]:
    """One launch for each size of block. The kernels take nothing but their graph's own arrays and sizes."""
    alike = defaultdict[int, list[Launch]](list)
    for launch in launches:
        alike[static(grid_loops(launch.kernel)[1].extent)].append(launch)
    return [
        replace(some[0], kernel=_joined(threads, *(each.kernel for each in some))) if len(some) > 1 else some[0]
        for threads, some in alike.items()
    ]


@lru_cache(maxsize=256)
def _joined(threads: int, *kernels: Kernel) -> Kernel:
    k, grids = Builder(), [*map(grid_loops, kernels)]
    starts = [*accumulate((blocks.extent for blocks, _ in grids), initial=lift(0))]
    for block, thread in k.grid(starts[-1], threads):
        for (blocks, team), start in zip(grids, starts, strict=False):
            with k.when((block >= start) & (block < start + blocks.extent)):
                for stmt in (Let(blocks.var, block - start), Let(team.var, thread), *team.body):
                    k.add(stmt)
    return replace(k.kernel("side_by_side"), resident=min(kernel.resident for kernel in kernels))
