"""Everything that is not a template. Neighbouring threads take neighbouring elements, or share out a reduction."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Final

from bitlathe.analysis.access_patterns import gathers
from bitlathe.backends.gpu.launch import Launch
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder, loop_variable
from bitlathe.ir.compute import Compute, serial_reduction, without_reductions
from bitlathe.ir.expr import Const, Expr, Load, Op, Reduce, binary, ceil_div, iota, lift, minimum, static, unflatten
from bitlathe.ir.reductions import identity
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.walk import substitute, walk
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu

THREADS: Final = 256
_RESIDENT_THREADS: Final = 512
_IN_FLIGHT: Final = 4  # Elements that a thread loads before it stores any.
_OVERLAPPED: Final = 8  # The same, for a thread that walks along a row with its team.
_LEAST_TERMS: Final = 4  # Of a reduction, for each thread that takes part.


def by_rule(definition: Compute, elements: int, gpu: Gpu) -> Launch:
    team = team_size(definition, elements, gpu)
    return Launch(_kernel(definition, team, gpu.warp), "f32 scalars", {"element": {"thread": team}})


def team_size(definition: Compute, elements: int, gpu: Gpu) -> int:
    """The threads for one element: a warp if its terms lie side by side, and more if elements alone are too few."""
    least, most = _team_limits(definition, gpu.warp)
    wanted = min(max(gpu.multiprocessors * THREADS / max(elements, 1), least), most)
    return next((size for size in (1024, THREADS, gpu.warp) if size <= wanted), 1)


@lru_cache(maxsize=256)
def _team_limits(definition: Compute, warp: int) -> tuple[float, float]:
    """The fewest threads that read an element's terms well, and the most that the terms keep busy."""
    reduction = next((node for node in walk(definition.value) if isinstance(node, Reduce)), None)
    if reduction is None or reduction.dtype.bits != 32:
        return 1, 1
    reduction = _flattened(reduction)
    terms = bounds(reduction.extent).high
    along_last = substitute(reduction.body, {axis: iota(warp) for axis in definition.axes[-1:]})
    is_in_order = gathers(substitute(reduction.body, {reduction.axis: iota(warp)})) < gathers(along_last)
    most = max(terms / _LEAST_TERMS, min(terms, warp))
    return warp * is_in_order, min(most, warp * warp)  # One warp joins the results of all of a team's.


def resident_blocks(threads: int) -> int:
    """The blocks of so many threads that a multiprocessor must be able to hold, which limits their registers."""
    return max(_RESIDENT_THREADS // threads, 1)


def across_warp(k: Builder, op: Op, value: Expr, threads: int) -> Expr:
    """Reduce a value over so many neighbouring threads. Each of them gets the result."""
    for distance in (threads >> shift for shift in range(1, threads.bit_length())):
        value = k.let("combined", binary(op, value, ptx.exchange(value, distance)))
    return value


@lru_cache(maxsize=256)
def _kernel(definition: Compute, team: int, warp: int) -> Kernel:
    k, threads, total = Builder(), max(team, THREADS), math.prod(definition.shape, start=lift(1))
    each, teams = 1 if definition.reduces else _IN_FLIGHT, threads // team

    def element(index: Expr) -> tuple[Load, Expr]:
        below = int(total.value) if isinstance(total, Const) else None
        point = unflatten(k.let("index", index, below), definition.shape)
        if below is None and isinstance(first := definition.shape[0], Const):  # No quotient of sizes has a bound.
            point = (k.let("outermost", point[0], int(first.value)), *point[1:])
        return definition.at(*point)

    for block, thread in k.grid(ceil_div(total, each * teams), threads):
        results, first = k.registers("results", definition.value.dtype, each), block * each * teams + thread // team
        lower = partial(in_team, thread=thread, team=team, warp=warp)
        # A thread past the end repeats the last element, so that no load and no barrier is under a branch.
        for turn in k.unrolled(each):
            _, value = element(minimum(first + turn * teams, total - 1))
            k.store(results[turn], without_reductions(k, value, lower))
        for turn in k.unrolled(each):
            with k.when((first + turn * teams < total) & (thread % team).equals(0)):
                place, _ = element(first + turn * teams)
                k.store(place, results[turn])
    return replace(k.kernel("rule"), resident=resident_blocks(threads))


def own_indices(k: Builder, extent: Expr, member: Expr, team: int) -> Iterator[list[Expr]]:
    """Loop over a member's share of a range. Where shares are equal, a trip has several, whose loads can overlap."""
    limit, is_even = bounds(extent).high, isinstance(extent, Const) and static(extent) % team == 0
    if 0 < limit < team:  # Out of a loop of one trip, ptxas would hoist more than the registers hold.
        with k.when(member < extent):
            yield [k.let("index", member, int(limit))]
        return
    together = math.gcd(static(extent) // team, _OVERLAPPED) if is_even else 1
    for trip in k.serial(extent // (team * together) if is_even else ceil_div(extent - member, team), "trip"):
        indices = ((trip * together + at) * team + member for at in range(together))
        yield [k.let("index", index, int(limit) if math.isfinite(limit) else None) for index in indices]


def in_team(k: Builder, reduction: Reduce, thread: Expr, team: int, warp: int) -> Expr:
    """Each thread takes every so many terms. A tree joins those of a warp, and then the warps' by shared memory."""
    if team == 1 or reduction.dtype.bits != 32:  # Threads exchange nothing else, so each takes all the terms.
        return serial_reduction(k, reduction)
    reduction, member = _flattened(reduction), thread % team
    op, nothing = reduction.op, identity(reduction.op, reduction.dtype)
    total = k.variable("total", nothing)
    for terms in own_indices(k, reduction.extent, member, team):
        for term in terms:
            k.store(total, without_reductions(k, substitute(reduction.body, {reduction.axis: term})), op)
    combined = across_warp(k, op, k.let("own", total), warp)
    if team == warp:
        return combined
    of_warps = k.shared("of_warps", reduction.dtype, max(team, THREADS) // warp)
    with k.when((thread % warp).equals(0)):
        k.store(of_warps[thread // warp], combined)
    k.run(ptx.block_barrier())
    k.store(total, nothing)
    with k.when(thread % warp < team // warp):
        k.store(total, of_warps[thread % warp])
    return across_warp(k, op, k.let("own", total), warp)


def _flattened(reduction: Reduce) -> Reduce:
    """Reductions of one kind and of fixed sizes that only hold each other, as one."""
    match reduction:
        case Reduce(op, outer, Const(int(rows)), Reduce(inner_op, inner, Const(int(columns)), body)) if op is inner_op:
            both = loop_variable(outer.name, rows * columns)
            body = substitute(body, {outer: both // max(columns, 1), inner: both % max(columns, 1)})
            return _flattened(Reduce(op, both, lift(rows * columns), body))
    return reduction
