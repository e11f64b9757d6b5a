"""The solver's own choices for a procedure's nests, as steps that a user can read and change."""

import math
from functools import partial

from bitlathe.analysis.access_patterns import nominal
from bitlathe.analysis.accesses import Scope
from bitlathe.analysis.dependences import races
from bitlathe.backends.cpu.gemm.cost import solve
from bitlathe.backends.cpu.gemm.view import View
from bitlathe.backends.cpu.summary import vector_cycles
from bitlathe.backends.gpu.loops import THREADS
from bitlathe.backends.registry import has_backend
from bitlathe.decode.operands import ArrayOperand
from bitlathe.errors import TargetError
from bitlathe.graph.contraction import Contraction, Epilogue
from bitlathe.ir.expr import Binary, Const, Op, Var, iota
from bitlathe.ir.loops import Loops
from bitlathe.ir.stmt import For, LoopKind, Store
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, substitute, variables
from bitlathe.lang.nests import LoopNest, attempted, isolated, unused
from bitlathe.lang.primitives import Scheduled, kernel_of
from bitlathe.lang.steps import buffer_names
from bitlathe.schedule.loop_tasks import Body, solve_rule
from bitlathe.schedule.sweeps import directly_nested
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
    """Give a nest the tiles of the contraction template, if it is a batch of matrix products."""
    hottest = LoopNest.of((nest,))
    if not (hottest and _view(hottest)):
        return p
    shape, buffer = [*hottest.loops.values()], hottest.store.place.buffer.name

    def product(p: Scheduled) -> LoopNest | None:
        nests = (LoopNest.of((stmt,)) for stmt in kernel_of(p).body)
        return next(h for h in nests if h and h.store.place.buffer.name == buffer and [*h.loops.values()] == shape)

    p, hottest = isolated(p, product)
    c = _view(hottest)
    assert c and isinstance(c.w, ArrayOperand)
    view = View(c, cpu, cpu.fma)
    s = solve((view.product({}),), cpu)
    batch, (i,), (j,), (k,) = ([var.name for var in loops.variables] for loops in c.loops)
    width = s.vectors * cpu.lanes
    cuts = [(i, s.task_rows), (j, s.panels * width), (k, s.depth), (j, width), (i, s.rows)]
    made = []
    for name, side in cuts:
        made.append(unused(p, f"{name}o"))
        p = p.split(name, side, names=(made[-1], name))
    rows, columns, blocks, panels, tiles = made
    tasks = [*batch, *((columns, rows) if s.rows_first else (rows, columns))]
    p = p.reorder(*tasks, blocks, panels, tiles, k, i, j).parallel(*tasks)

    def in_vectors(p: Scheduled, loop: str) -> Scheduled:
        return p.vectorize(loop, cpu.lanes).unroll(loop)

    for operand in dict.fromkeys(load.buffer.name for load in loads(c.w.value) if load.indices):
        name = _new_buffer(p, f"{operand}_panel")
        p = attempted(p, lambda p: in_vectors(p.stage(operand, panels, name=name, order=(k, j)), f"{name}_in1"))  # noqa: B023
    sums = _new_buffer(p, f"{buffer}_sums")
    p = p.stage(buffer, tiles, memory="register", name=sums, order=(i, j))
    for row, column in ((f"{sums}_in0", f"{sums}_in1"), (i, j), (f"{sums}_out0", f"{sums}_out1")):
        p = in_vectors(p, column).unroll(row)
    step = unused(p, f"{k}_step")
    return p.split(k, min(view.trip, s.depth), names=(k, step)).unroll(step)


def _view(hottest: LoopNest) -> Contraction | None:
    match hottest.store:
        case Store(place, Binary(Op.MUL, x, w), Op.ADD) if place.dtype == f32 and place.indices:
            x, w = (x, w) if place.indices[-1] in variables(w) else (w, x)
        case _:
            return None

    def loops(*wanted: bool) -> Loops:
        found = [var for var in hottest.loops if tuple(var in variables(each) for each in (place, x, w)) == wanted]
        return Loops(tuple(found), tuple(hottest.loops[var] for var in found))

    groups = loops(True, True, True), loops(True, True, False), loops(True, False, True), loops(False, True, True)
    counts = [len(group.variables) for group in groups]
    is_static = all(isinstance(extent, Const) and extent.value > 0 for extent in hottest.loops.values())
    is_plain = loads(x) and loads(w) and not any(load.buffer.format for load in loads(x, w))
    if counts[1:] != [1, 1, 1] or sum(counts) != len(hottest.loops) or not is_static or not is_plain:
        return None
    total = Var("total", f32)
    return Contraction(*groups, ArrayOperand(x), ArrayOperand(w), Epilogue(total, place, total))


def _new_buffer(p: Scheduled, name: str) -> str:
    return name if name not in buffer_names(kernel_of(p)) else _new_buffer(p, f"{name}_2")
