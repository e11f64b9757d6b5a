"""The solver's own choices for a procedure's nests, as steps that a user can read and change."""

import math
from functools import partial

from bitlathe.analysis.access_patterns import nominal
from bitlathe.analysis.accesses import Scope
from bitlathe.analysis.dependences import races
from bitlathe.backends.cpu.gemm.dots import as_contraction
from bitlathe.backends.cpu.gemm.search import solve
from bitlathe.backends.cpu.gemm.template import Gemm
from bitlathe.backends.cpu.gemm.view import View
from bitlathe.backends.cpu.summary import vector_cycles
from bitlathe.backends.gpu.loops import THREADS
from bitlathe.backends.registry import has_backend
from bitlathe.decode.operands import ArrayOperand
from bitlathe.errors import TargetError
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.fusion.contractions import Match, match_matrices, plain_epilogue
from bitlathe.ir.expr import Op, Var, iota, static
from bitlathe.ir.stmt import For, LoopKind
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, substitute, variables
from bitlathe.lang.nests import LoopNest, attempted, isolated, unused
from bitlathe.lang.primitives import Scheduled, kernel_of
from bitlathe.lang.steps import buffer_names
from bitlathe.schedule.loop_tasks import Body, solve_rule
from bitlathe.schedule.sweeps import directly_nested, terms_of
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import describe_target


def automatic(procedure: Scheduled, name: str | None) -> Scheduled:
    p, target, done = procedure, describe_target(name), set[str]()
    if not has_backend(target):
        raise TargetError(f"no code is generated for {target.name}. Use Schedule.mip for its tiles.")
    while nest := next(
        (s for s in kernel_of(p).body if LoopNest.of((s,)) and isinstance(s, For) and s.var.name not in done), None
    ):
        if not isinstance(target, Cpu):
            result = _on_threads(p, nest)
        else:
            result = attempted(p, partial(_as_product, nest=nest, cpu=target))
            result = _by_rule(p, nest, target) if result is p else result
        p = result
        done.add(nest.var.name)
    return p


def _independent(nest: For) -> list[For]:
    """The outermost loops of a nest, as far in as their iterations may run side by side."""
    loops, scope = list[For](), Scope()
    for loop in directly_nested((nest,), LoopKind.SERIAL)[0]:
        if next(races(loop, scope), None) or not variables(loop.extent).isdisjoint(scope.variables):
            break
        loops.append(loop)
        scope = scope.over(loop.var, loop.extent)
    return loops


def _on_threads(p: Scheduled, nest: For) -> Scheduled:
    """Bind a nest to a GPU's blocks and threads, with neighbouring elements in neighbouring threads."""
    if not (names := [loop.var.name for loop in _independent(nest)]):
        return p
    *outer, last = names
    blocks = unused(p, f"{last}o")
    threads = min(THREADS, max(int(nominal(_independent(nest)[-1].extent)), 1))
    return attempted(
        p, lambda p: p.split(last, threads, names=(blocks, last)).parallel(*outer, blocks).bind(last, "thread")
    )


def _by_rule(p: Scheduled, nest: For, cpu: Cpu) -> Scheduled:
    """Vectorise the loop of a nest that walks memory most nearly in order, and deal an outer loop to tasks."""
    hottest, free = LoopNest.of((nest,)), [loop.var for loop in _independent(nest)]
    assert hottest

    def cycles(var: Var) -> float:
        length = max(nominal(hottest.loops[var]), 1)
        vectors = substitute(hottest.store, {var: var * cpu.lanes + iota(cpu.lanes)})
        return vector_cycles(cpu, vectors.place, vectors.value) * math.ceil(length / cpu.lanes) / length

    units = dict.fromkeys(free, 1)
    for var in sorted(hottest.loops, key=lambda var: (cycles(var), -hottest.names.index(var.name))):
        # Each trip of a reduction ends by folding its lanes, so it takes as many vectors as an addition has cycles.
        lanes = cpu.lanes * (1 if var in free else cpu.fma.latency)
        order = [each.name for each in free] if var in free[:-1] else []
        if (vectorized := attempted(p, partial(_vectorized, loop=var.name, lanes=lanes, order=order))) is not p:
            p, units[var] = vectorized, lanes
            break
    if not free:
        return p
    chosen = solve_rule([hottest.nest()], Body(tuple(units[each] for each in free), cycles(var)), cpu)
    dealt, tasks = free[chosen.loop].name, unused(p, f"{free[chosen.loop].name}o")
    others = [each.name for each in free if each.name != dealt]
    order = [tasks, *others, dealt] if chosen.is_blocked else [tasks, dealt, *others]

    def in_tasks(p: Scheduled) -> Scheduled:
        p = p.split(dealt, chosen.steps, names=(tasks, dealt))
        return (p.reorder(*order) if chosen.loop or chosen.is_blocked else p).parallel(tasks)

    return attempted(p, in_tasks)


def _vectorized(p: Scheduled, loop: str, lanes: int, order: list[str]) -> Scheduled:
    """Vectorise a loop. With an `order` of loops, its lanes first move inside all of those."""
    if not order:
        return p.vectorize(loop, lanes)
    inside = unused(p, f"{loop}_lane")
    return p.split(loop, lanes, names=(loop, inside)).reorder(*order, inside).vectorize(inside)


def _as_product(p: Scheduled, nest: For, cpu: Cpu) -> Scheduled:
    """Schedule a nest by the contraction template, if it is a batch of matrix products."""
    hottest = LoopNest.of((nest,))
    if not (hottest and _product(hottest)):
        return p
    shape, buffer = [*hottest.loops.values()], hottest.store.place.buffer.name

    def same(p: Scheduled) -> LoopNest | None:
        nests = (LoopNest.of((stmt,)) for stmt in kernel_of(p).body)
        return next(h for h in nests if h and h.store.place.buffer.name == buffer and [*h.loops.values()] == shape)

    p, hottest = isolated(p, same)
    found = _product(hottest)
    assert found
    others = [var.name for var in hottest.loops if var not in (found.rows + found.columns + found.depth).variables]
    blocked = attempted(p, partial(_in_blocks, found=found, batch=others, cpu=cpu))
    return _in_register_tiles(p, found, others, cpu) if blocked is p and hottest.store.place.dtype == f32 else blocked


def _in_blocks(p: Scheduled, found: Match, batch: list[str], cpu: Cpu) -> Scheduled:
    """Split a product into the template's tasks, and hand each to it. The sum stays whole, for the template to cut."""
    contraction, _ = as_contraction(found, plain_epilogue(found.definition), cpu)
    sides = Gemm(contraction).task(cpu) | {found.depth.variables[0]: static(found.depth.size)}
    inner, outer = (found.rows + found.columns + found.depth).variables, {}
    for var in inner:
        outer[var] = unused(p, f"{var.name}o")
        p = p.split(var.name, sides[var], names=(outer[var], var.name))
    *tasks, blocks = *batch, *(outer[var] for var in sides)
    return p.reorder(*tasks, blocks, *(var.name for var in inner)).parallel(*tasks).block(inner[0].name)


def _in_register_tiles(p: Scheduled, found: Match, batch: list[str], cpu: Cpu) -> Scheduled:
    """The template's tiles as plain steps, for a product that it cannot take: one with a guard, such as `k <= i`."""
    place = found.definition.place
    found = found if place.indices[-1] in variables(found.w) else found.swapped()
    factors = ArrayOperand(found.x), ArrayOperand(found.w)
    view = View(Contraction(*found.loops, *factors, plain_epilogue(found.definition)), cpu, cpu.fma)
    s, (i, j, k) = solve((view.product({}),), cpu), (loops.variables[0].name for loops in found.loops[1:])
    width, made = s.vectors * cpu.lanes, []
    for name, side in (i, s.task_rows), (j, s.panels * width), (k, s.depth), (j, width), (i, s.rows):
        made.append(unused(p, f"{name}o"))
        p = p.split(name, side, names=(made[-1], name))
    rows, columns, blocks, panels, tiles = made
    tasks = [*batch, *((columns, rows) if s.rows_first else (rows, columns))]
    p = p.reorder(*tasks, blocks, panels, tiles, k, i, j).parallel(*tasks)

    def in_vectors(p: Scheduled, loop: str) -> Scheduled:
        return p.vectorize(loop, cpu.lanes).unroll(loop)

    for operand in dict.fromkeys(load.buffer.name for load in loads(found.w) if load.indices):
        name = _new_buffer(p, f"{operand}_panel")
        p = attempted(p, lambda p: in_vectors(p.stage(operand, panels, name=name, order=(k, j)), f"{name}_in1"))  # noqa: B023
    sums = _new_buffer(p, f"{place.buffer.name}_sums")
    p = p.stage(place.buffer.name, tiles, memory="register", name=sums, order=(i, j))
    for row, column in ((f"{sums}_in0", f"{sums}_in1"), (i, j), (f"{sums}_out0", f"{sums}_out1")):
        p = in_vectors(p, column).unroll(row)
    step = unused(p, f"{k}_step")
    return p.split(k, min(view.trip, s.depth), names=(k, step)).unroll(step)


def _new_buffer(p: Scheduled, name: str) -> str:
    return name if name not in buffer_names(kernel_of(p)) else _new_buffer(p, f"{name}_2")


def _product(hottest: LoopNest) -> Match | None:
    is_sum = hottest.store.combine is Op.ADD and not any(load.buffer.format for load in loads(hottest.store))
    return match_matrices(terms_of(hottest.store, hottest.loops)) if is_sum else None
