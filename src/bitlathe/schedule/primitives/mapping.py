"""Primitives that say what runs a loop's iterations."""

from dataclasses import replace

from bitlathe.analysis.dependences import races
from bitlathe.ir.expr import Var
from bitlathe.ir.stmt import Kernel, LoopKind
from bitlathe.schedule.primitives.edit import SIDE_BY_SIDE, Edit


def unroll(kernel: Kernel, var: Var) -> Kernel:
    return _marked(Edit(kernel, f"unroll {var.name}"), var, LoopKind.UNROLLED)


def parallel(kernel: Kernel, var: Var) -> Kernel:
    """Make the iterations of an outermost loop tasks for a CPU's cores, or a GPU's blocks."""
    return _marked(Edit(kernel, f"run {var.name} in parallel"), var, LoopKind.PARALLEL)


def bind_to_threads(kernel: Kernel, var: Var) -> Kernel:
    """Give each iteration to a thread of a GPU's block. A CPU takes them in turn."""
    return _marked(Edit(kernel, f"bind {var.name} to threads"), var, LoopKind.THREADS)


def _marked(edit: Edit, var: Var, kind: LoopKind) -> Kernel:
    loop = edit.loop(var)
    if loop.kind in (LoopKind.PARALLEL, LoopKind.THREADS) and loop.kind is not kind:
        edit.refuse(f"it is a {loop.kind.value} loop already. Leave out the step that made it one.", loop)
    if kind in SIDE_BY_SIDE and loop.kind not in SIDE_BY_SIDE:
        edit.forbid(next(races(loop, edit.scope(loop)), None), "Its iterations would race.")
    return edit.replacing(loop, (replace(loop, kind=kind),)).kernel
