"""A user's own kernel on a CPU. A program is a task, its threads run in turn, and its blocks go to the templates."""

from dataclasses import dataclass, replace
from typing import Final

from bitlathe.analysis.access_patterns import Sizes
from bitlathe.backends.cpu.gemm.broadcast import Broadcaster
from bitlathe.backends.cpu.gemm.dots import as_contraction, is_long_enough
from bitlathe.backends.cpu.gemm.template import Gemm
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.backends.cpu.summary import Summary
from bitlathe.errors import KernelError
from bitlathe.graph.contraction import Contraction, Epilogue
from bitlathe.graph.fusion.contractions import match_matrices
from bitlathe.graph.groups import Custom
from bitlathe.ir.builder import free_parameters
from bitlathe.ir.compute import Compute, reductions_in
from bitlathe.ir.expr import (
    Buffer,
    Memory,
    Var,
    static,
)
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, Kernel, LoopKind, Stmt
from bitlathe.ir.types import f32
from bitlathe.ir.walk import relocated, rewrite, substitute, walk
from bitlathe.schedule.loop_tasks import Body, rule_candidates
from bitlathe.schedule.sweeps import contracted, definition_of, directly_nested, numbered, with_sweeps
from bitlathe.schedule.whole_tiles import blend_local_masks, specialise_whole_tiles, trim_loops
from bitlathe.targets.cpu import Cpu

_MOST_STACK_BYTES: Final = 4096  # For one array. A larger one could not stay in registers anyway.
_MOST_SCRATCH_BYTES: Final = 1 << 30


@dataclass(frozen=True, slots=True)
class CustomKernel:
    custom: Custom

    def build(self, cpu: Cpu) -> Kernel:
        loops, body = directly_nested(self.custom.body, LoopKind.PARALLEL)
        body = specialise_whole_tiles(simplify(trim_loops(simplify(body))), [loop.var for loop in loops])
        body = rewrite(relocated(body, _cpu_memories(body)), statement=contracted)
        body = with_sweeps(blend_local_masks(body), lambda sweep: _sweep(definition_of(sweep), cpu.one_core()))
        task, count, numbering = numbered(loops)
        body = (For(task, count, LoopKind.PARALLEL, numbering + rewrite(body, statement=_in_turn)),)
        return Kernel("custom", free_parameters(body), body)

    def summary(self, sizes: Sizes, cpu: Cpu) -> Summary:
        nest = self.custom.nest(sizes)
        chosen = rule_candidates(nest, Body((1,), 1), 0, 1, False)
        return Summary("kernel", cpu.fma, "as it was written", {"task": {"program": 1}}, chosen, nest, 0)


def _cpu_memories(body: Block) -> dict[Buffer, Buffer]:
    moved = {}
    for stmt in (node for node in walk(*body) if isinstance(node, Allocate)):
        buffer, nbytes = stmt.buffer, static(stmt.buffer.nbytes)
        if nbytes > _MOST_SCRATCH_BYTES:
            raise KernelError(
                f"{buffer.name} takes {nbytes:,} bytes in each program. Keep it below 1 GiB.", stmt.source
            )
        if buffer.memory is Memory.SHARED or nbytes > _MOST_STACK_BYTES:
            moved[buffer] = replace(buffer, memory=Memory.SCRATCH)
    return moved


def _in_turn(stmt: Stmt) -> Stmt:
    if isinstance(stmt, For) and stmt.kind in (LoopKind.THREADS, LoopKind.PARALLEL):
        return replace(stmt, kind=LoopKind.SERIAL)
    return stmt


def _sweep(definition: Compute, core: Cpu) -> Block:
    reductions = reductions_in(definition.value)
    found = match_matrices(replace(definition, value=reductions[0])) if len(reductions) == 1 else None
    if found and not found.batch.variables:
        total = Var("total", reductions[0].dtype)
        place, value = found.fixed((definition.place, substitute(definition.value, {reductions[0]: total})))
        contraction, sums = as_contraction(found, Epilogue(total, place, value), core)
        if _repays_template(contraction, core):
            before = (stmt for each in sums for stmt in (Allocate(each.output), *_sweep(each, core)))
            return *before, *Gemm(contraction).build(core).body
    return ByRule(definition).as_one_task(core).body


def _repays_template(c: Contraction, core: Cpu) -> bool:
    """In the first cache, the rules multiply integers and f64 as fast, unless a dot instruction takes them."""
    m, n, k = (static(loops.size) for loops in c.loops[1:])
    has_dots = Broadcaster.of(c, core).stepper.depth > 1 and is_long_enough(c)
    return c.dtype == f32 or has_dots or (m * n + m * k + n * k) * c.dtype.nbytes > core.capacity(0)
