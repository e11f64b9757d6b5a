"""The solver's own choices for a procedure's nests, as steps that a user can read and change."""

import math
from functools import partial

from bitlathe.dsl.accesses import Scope
from bitlathe.dsl.dependences import races
from bitlathe.errors import TargetError
from bitlathe.ir.expr import Binary, Const, Expr, Op, Var, iota
from bitlathe.ir.stmt import For, LoopKind, Store
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, substitute, variables
from bitlathe.kernels.custom import directly_nested
from bitlathe.kernels.gpu.rules import THREADS
from bitlathe.kernels.nests import nominal, vector_cycles
from bitlathe.kernels.product import Epilogue, Loops, View
from bitlathe.lang.nests import Heart, attempted, isolated, steps_between, unused
from bitlathe.lang.procedures import Procedure, kernel_of
from bitlathe.lang.schedules import Schedule
from bitlathe.lang.steps import buffer_names
from bitlathe.solver.contraction import solve
from bitlathe.solver.rules import Body, solve_rule
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import describe_target
from bitlathe.targets.nvidia import Gpu


def automatic(procedure: Procedure, name: str | None) -> Schedule:
    p, target, done = procedure, describe_target(name), set[str]()
    if not isinstance(target, Cpu | Gpu):
        raise TargetError(f"no code is generated for {target.name}. Use Schedule.mip for its tiles.")
    while nest := next(
        (s for s in kernel_of(p).body if Heart.of((s,)) and isinstance(s, For) and s.var.name not in done), None
    ):
        if isinstance(target, Gpu):
            result = _on_threads(p, nest)
        else:
            result = attempted(p, partial(_as_product, nest=nest, cpu=target))
            result = _by_rule(p, nest, target) if result is p else result
        p = result
        done.add(nest.var.name)
    return steps_between(procedure, p)


def _independent(nest: For) -> list[For]:
    """Its outermost loops, as far as their iterations may run side by side."""
    loops, scope = list[For](), Scope()
    for loop in directly_nested((nest,), LoopKind.SERIAL)[0]:
        if next(races(loop, scope), None) or not variables(loop.extent).isdisjoint(scope.variables):
            break
        loops.append(loop)
        scope = scope.over(loop.var, loop.extent)
    return loops


def _on_threads(p: Procedure, nest: For) -> Procedure:
    """Neighbouring threads take neighbouring elements."""
    if not (names := [loop.var.name for loop in _independent(nest)]):
        return p
    *outer, last = names
    blocks = unused(p, f"{last}o")
    threads = min(THREADS, max(int(nominal(_independent(nest)[-1].extent)), 1))
    return attempted(
        p, lambda p: p.split(last, threads, names=(blocks, last)).parallel(*outer, blocks).bind(last, "thread")
    )


def _by_rule(p: Procedure, nest: For, cpu: Cpu) -> Procedure:
    """The loop that walks memory most nearly in order goes in the lanes, and the outermost is dealt to tasks."""
    heart, free = Heart.of((nest,)), [loop.var for loop in _independent(nest)]
    assert heart

    def cycles(var: Var) -> float:
        length = max(nominal(heart.loops[var]), 1)
        vectors = substitute(heart.store, {var: var * cpu.lanes + iota(cpu.lanes)})
        return vector_cycles(cpu, vectors.place, vectors.value) * math.ceil(length / cpu.lanes) / length

    units = dict.fromkeys(free, 1)
    for var in sorted(heart.loops, key=lambda var: (cycles(var), -heart.names.index(var.name))):
        # Each trip of a reduction ends by folding its lanes, so it takes as many vectors as an addition has cycles.
        lanes, inside = cpu.lanes * (1 if var in free else cpu.fma.latency), unused(p, f"{var.name}_lane")
        steps = Schedule().vectorize(var.name, lanes)
        if var in free[:-1]:
            steps = Schedule().split(var.name, lanes, names=(var.name, inside))
            steps = steps.reorder(*(each.name for each in free), inside).vectorize(inside)
        if (vectorized := attempted(p, partial(Procedure.apply, schedule=steps))) is not p:
            p, units[var] = vectorized, lanes
            break
    if not free:
        return p
    chosen = solve_rule([heart.nest()], Body(tuple(units[each] for each in free), cycles(var)), cpu)
    dealt, tasks = free[chosen.loop].name, unused(p, f"{free[chosen.loop].name}o")
    others = [each.name for each in free if each.name != dealt]
    order = [tasks, *others, dealt] if chosen.is_blocked else [tasks, dealt, *others]
    steps = Schedule().split(dealt, chosen.steps, names=(tasks, dealt))
    steps = steps.reorder(*order) if chosen.loop or chosen.is_blocked else steps
    return attempted(p, partial(Procedure.apply, schedule=steps.parallel(tasks)))


def _as_product(p: Procedure, nest: For, cpu: Cpu) -> Procedure:
    """The tiles of the contraction template, if the nest is a batch of matrix products."""
    heart = Heart.of((nest,))
    if not (heart and (view := _view(heart))):
        return p
    shape, buffer = [*heart.loops.values()], heart.store.place.buffer.name

    def product(p: Procedure) -> Heart | None:
        hearts = (Heart.of((stmt,)) for stmt in kernel_of(p).body)
        return next(h for h in hearts if h and h.store.place.buffer.name == buffer and [*h.loops.values()] == shape)

    p, heart = isolated(p, product)
    view = _view(heart)
    assert view and isinstance(view.w, Expr)
    s = solve((view.product({}, cpu),), cpu)
    batch, (i,), (j,), (k,) = ([var.name for var in loops.variables] for loops in view.groups)
    width = s.vectors * cpu.lanes
    cuts = [(i, s.task_rows), (j, s.panels * width), (k, s.depth), (j, width), (i, s.rows)]
    made = []
    for name, side in cuts:
        made.append(unused(p, f"{name}o"))
        p = p.split(name, side, names=(made[-1], name))
    rows, columns, blocks, panels, tiles = made
    tasks = [*batch, *((columns, rows) if s.rows_first else (rows, columns))]
    p = p.reorder(*tasks, blocks, panels, tiles, k, i, j).parallel(*tasks)

    def in_vectors(p: Procedure, loop: str) -> Procedure:
        return p.vectorize(loop, cpu.lanes).unroll(loop)

    for operand in dict.fromkeys(load.buffer.name for load in loads(view.w) if load.indices):
        name = _new_buffer(p, f"{operand}_panel")
        p = attempted(p, lambda p: in_vectors(p.stage(operand, panels, name=name, order=(k, j)), f"{name}_in1"))  # noqa: B023
    sums = _new_buffer(p, f"{buffer}_sums")
    p = p.stage(buffer, tiles, memory="register", name=sums, order=(i, j))
    for row, column in ((f"{sums}_in0", f"{sums}_in1"), (i, j), (f"{sums}_out0", f"{sums}_out1")):
        p = in_vectors(p, column).unroll(row)
    step = unused(p, f"{k}_step")
    return p.split(k, min(view.trip(cpu), s.depth), names=(k, step)).unroll(step)


def _view(heart: Heart) -> View | None:
    match heart.store:
        case Store(place, Binary(Op.MUL, x, w), Op.ADD) if place.dtype == f32 and place.indices:
            x, w = (x, w) if place.indices[-1] in variables(w) else (w, x)
        case _:
            return None

    def loops(*wanted: bool) -> Loops:
        found = [var for var in heart.loops if tuple(var in variables(each) for each in (place, x, w)) == wanted]
        return Loops(tuple(found), tuple(heart.loops[var] for var in found))

    groups = loops(True, True, True), loops(True, True, False), loops(True, False, True), loops(False, True, True)
    counts = [len(group.variables) for group in groups]
    is_static = all(isinstance(extent, Const) and extent.value > 0 for extent in heart.loops.values())
    is_plain = loads(x) and loads(w) and not any(load.buffer.format for load in loads(x, w))
    if counts[1:] != [1, 1, 1] or sum(counts) != len(heart.loops) or not is_static or not is_plain:
        return None
    total = Var("total", f32)
    return View(*groups, x, w, Epilogue(total, place, total))


def _new_buffer(p: Procedure, name: str) -> str:
    return name if name not in buffer_names(kernel_of(p)) else _new_buffer(p, f"{name}_2")
