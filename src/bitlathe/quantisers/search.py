"""The kernel that finds codes: the nearest number or vector, or a trellis's best path, with any error feedback.

A vector's lanes are rows. The columns come in the order in which they are rounded, a *run* of 32 at a time. With
feedback, a column aims at its weight plus a share of each earlier column's error. In a trellis, every survivor of
Viterbi's algorithm carries its own errors, so the feedback is as exact there as it is for numbers.
"""

import math
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Final

from bitlathe.decode.lanewise import nearest_code, ratio_to
from bitlathe.decode.packing import as_packed
from bitlathe.decode.vectors import level_at
from bitlathe.formats.codebooks import RUN, Codebook, Tables, Trellis
from bitlathe.formats.elements import Element
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Buffer, Expr, Load, Op, Size, fma, iota, lift, select, sqrt
from bitlathe.ir.functions import fabs
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import DType, f32, i64, u32

TASK_ROWS: Final = 16  # A cache line of each column.
PANEL: Final = 128  # The most columns of a call with feedback.

_SUMS: Final = 8  # Independent ones, which hide a multiply-add's latency.
_MOST_UNROLLED: Final = 32


def search_kernel(element: Element, has_feedback: bool, lanes: int) -> Kernel:
    """The kernel for one element. Its parameters are the attributes of `_Arrays`, in their order."""
    k, a = Builder(), _Arrays(element)
    for task in k.parallel(a.rows // TASK_ROWS):
        for part in k.serial(TASK_ROWS // lanes, "part"):
            earlier = k.scratch("earlier", f32.vector(lanes), PANEL) if has_feedback else None
            for number in k.serial(a.columns // RUN, "run"):
                run = _Run(k, a, task * TASK_ROWS + part * lanes + iota(lanes), number * RUN, earlier)
                if isinstance(element, Trellis):
                    _viterbi(run, element)
                else:
                    _in_turn(run, element)
    return k.kernel("search", tuple(vars(a).values()))


class _Arrays:
    def __init__(self, element: Element) -> None:
        self.columns, self.rows, self.group_count = columns, rows, groups = [*map(Size, ("columns", "rows", "groups"))]
        self.table = array("table", f32, element.size << element.index_bits)
        self.weights = array("weights", f32, columns, rows)
        self.importance = array("importance", f32, columns)  # What a column's squared error counts for.
        self.groups = array("groups", i64, columns)
        self.scales, self.origins = (array(name, f32, groups, rows) for name in ("scales", "origins"))
        self.choices = array("choices", u32, groups, rows)
        self.offsets = array("offsets", f32, columns, rows)  # The feedback from before these columns.
        self.shares = array("shares", f32, columns, columns)  # [the column that takes it, the one that erred]
        self.codes = array("codes", u32, columns // element.size, rows)
        self.errors = array("errors", f32, columns, rows)  # Each weight less its rounded value.


class _Run:
    """One run of some rows. Its methods count columns from the run's first."""

    def __init__(self, k: Builder, a: _Arrays, rows: Expr, first: Expr, earlier: Buffer | None) -> None:
        self.k, self.a, self.rows, self.first, self.earlier = k, a, rows, first, earlier
        self.targets, self.weights = self.scratch("targets", f32, RUN), self.scratch("weights", f32, RUN)
        largest = self.variable(0, f32)
        for column in k.serial(RUN, "column"):
            k.store(self.weights[column], a.weights[first + column, rows])
            k.store(self.targets[column], self.weights[column] + (a.offsets[first + column, rows] if earlier else 0))
            k.store(largest, fabs(self.shared(a.scales, column)), Op.MAX)
        self.largest = k.let("largest", largest)
        for some in k.serial(RUN // _SUMS, "some") if earlier else ():
            assert earlier
            columns = [some * _SUMS + at for at in range(_SUMS)]
            sums = [k.variable("sum", self.targets[column]) for column in columns]
            for source in k.serial(first, "source"):
                for column, total in zip(columns, sums, strict=True):
                    k.store(total, fma(earlier[source], a.shares[first + column, source], total))
            for column, total in zip(columns, sums, strict=True):
                k.store(self.targets[column], total)

    def scratch(self, name: str, dtype: DType, *shape: int) -> Buffer:
        return self.k.scratch(name, dtype.vector(self.rows.lanes), *shape)

    def variable(self, initial: float, dtype: DType) -> Load:
        return self.k.variable("best", lift(initial, dtype).broadcast(self.rows.lanes))

    def shared(self, part: Buffer, column: Expr) -> Expr:
        return part[self.a.groups[self.first + column], self.rows]

    def ratio(self, target: Expr, column: Expr) -> Expr:
        return ratio_to(self.shared(self.a.scales, column), target - self.shared(self.a.origins, column))

    def emphasis(self, column: Expr) -> Expr:
        """What a column's distance from a level is multiplied by. It is relative, so that squares stay in range."""
        return sqrt(self.a.importance[self.first + column]) * ratio_to(self.largest, self.shared(self.a.scales, column))

    def error(self, level: Expr, column: Expr) -> Expr:
        value = fma(level, self.shared(self.a.scales, column), self.shared(self.a.origins, column))
        return self.k.let("error", self.weights[column] - value)

    def finish(self, level: Expr, column: Expr) -> Expr:
        error = self.error(level, column)
        self.k.store(self.a.errors[self.first + column, self.rows], error)
        if self.earlier:
            self.k.store(self.earlier[self.first + column], error)
        return error

    def later(self, column: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Each column after this one that takes feedback, with its share of this one's error."""
        for step in self.k.serial(RUN - 1 - column, "later") if self.earlier else ():
            yield column + 1 + step, self.a.shares[self.first + column + 1 + step, self.first + column]

    def keep_least(self, least: Load, cost: Expr, *updates: tuple[Load, Expr]) -> None:
        is_less = self.k.let("is_less", (cost := self.k.let("cost", cost)) < least)
        for place, value in (*updates, (least, cost)):
            self.k.store(place, select(is_less, value, place))


def _in_turn(run: _Run, element: Element) -> None:
    """Round one code after another."""
    k = run.k
    for step in k.serial(RUN // element.size, "step"):
        columns = [step * element.size + at for at in range(element.size)]
        ratios = [k.let("ratio", run.ratio(run.targets[column], column)) for column in columns]
        code = index = k.let("code", _nearest(run, element, ratios, columns))
        k.store(run.a.codes[run.first // element.size + step, run.rows], code)
        if isinstance(element, Tables):
            index = code | run.shared(run.a.choices, step) << element.bits
        for at, column in enumerate(columns):
            error = run.finish(level_at(as_packed(index, element), element, lift(at)), column)
            for later, share in run.later(column):
                k.store(run.targets[later], fma(error, share, run.targets[later]))


def _nearest(run: _Run, element: Element, ratios: list[Expr], columns: list[Expr]) -> Expr:
    if element.is_scalar:
        return nearest_code(ratios[0], element).bitcast(u32) & (1 << element.bits) - 1
    if isinstance(element, Tables):
        code, *others = (nearest_code(ratios[0], table).bitcast(u32) for table in element.tables)
        for number, other in enumerate(others, start=1):
            code = select(run.shared(run.a.choices, columns[0]).equals(number), other, code)
        return code
    emphases = [run.k.let("emphasis", run.emphasis(column)) for column in columns]
    if not isinstance(element, Codebook):
        return _nearest_entry(run, ratios, emphases, 1 << element.bits)
    code = lift(0, u32)
    if element.signs:
        signs = _signs(run, element, ratios, emphases)
        ratios = [(ratio.bitcast(u32) ^ signs >> at << 31).bitcast(f32) for at, ratio in enumerate(ratios)]
        code = (signs & (1 << element.bits - element.first_sign) - 1) << element.first_sign
    for number, start in enumerate(range(0, element.size, element.length)):
        own = slice(start, start + element.length)
        code |= _nearest_entry(run, ratios[own], emphases[own], len(element.vectors)) << number * element.index_bits
    return code


def _signs(run: _Run, element: Codebook, ratios: list[Expr], emphases: list[Expr]) -> Expr:
    """A bit for each negative value. If those must be even and are not, the value that matters least is flipped."""
    negatives = [ratio.bitcast(u32) >> 31 for ratio in ratios]
    signs = reduce(operator.or_, (negative << at for at, negative in enumerate(negatives)))
    if element.signs == "even":
        least, bit = run.variable(math.inf, f32), run.variable(1, u32)
        for at, (ratio, emphasis) in enumerate(zip(ratios, emphases, strict=True)):
            run.keep_least(least, fabs(ratio) * emphasis * emphasis, (bit, lift(1 << at, u32)))
        signs ^= bit * reduce(operator.xor, negatives)
    return run.k.let("signs", signs)


def _nearest_entry(run: _Run, ratios: list[Expr], emphases: list[Expr], entries: int) -> Expr:
    k, least, best = run.k, run.variable(math.inf, f32), run.variable(0, u32)
    aims = [k.let("aim", ratio * -emphasis) for ratio, emphasis in zip(ratios, emphases, strict=True)]
    for entry in k.serial(entries, "entry"):
        cost = lift(0, f32)
        for at, (aim, emphasis) in enumerate(zip(aims, emphases, strict=True)):
            miss = fma(run.a.table[entry * len(aims) + at], emphasis, aim)
            cost = fma(miss, miss, cost)
        run.keep_least(least, cost, (best, entry.cast(u32)))
    return k.let("entry", best)


def _viterbi(run: _Run, element: Trellis) -> None:
    """From a stream's end, where the state is 0. A window is a code under the state; its low bits are the next."""
    k, bits, states = run.k, element.bits, 1 << element.index_bits - element.bits
    costs, aims = run.scratch("costs", f32, 2, states), run.scratch("aims", f32, states)
    targets = run.scratch("targets", f32, 2, states, RUN) if run.earlier else None
    windows, lane = k.scratch("windows", u32, RUN, states, run.rows.lanes), iota(run.rows.lanes)
    for state in k.serial(states, "state"):
        k.store(costs[0, state], select(state < 1, lift(0, f32), math.inf))
        for column in k.serial(RUN, "column") if targets else ():
            assert targets
            k.store(targets[0, state, column], run.targets[column])

    for column in k.serial(RUN, "column"):
        now, then, emphasis = column % 2, (column + 1) % 2, k.let("emphasis", run.emphasis(column))
        for state in k.serial(states, "state"):
            k.store(
                aims[state],
                run.ratio(targets[now, state, column] if targets else run.targets[column], column) * -emphasis,
            )
        for state in k.serial(states, "state"):
            least, best, level = run.variable(math.inf, f32), run.variable(0, u32), run.variable(0, f32)
            for branch in (k.unrolled if 1 << bits <= _MOST_UNROLLED else k.serial)(1 << bits, "branch"):
                window = branch * states + state
                miss = fma(run.a.table[window], emphasis, aims[window // (1 << bits)])
                kept = [(best, branch.cast(u32)), *[(level, run.a.table[window])] * bool(targets)]
                run.keep_least(least, fma(miss, miss, costs[now, window // (1 << bits)]), *kept)
            k.store(costs[then, state], least)
            k.store(windows[column, state, lane], window := k.let("window", best * states + state.cast(u32)))
            if targets:
                # The states that lead to this one. Each lane goes on from the targets of its own.
                count = min(states, 1 << bits)
                sources = [(at * ((1 << bits) // count) * states + state) // (1 << bits) for at in range(count)]
                are_own = [k.let("is_own", (window >> bits).equals(source.cast(u32))) for source in sources[1:]]
                error = run.error(level, column)
                for later, share in run.later(column):
                    target: Expr = targets[now, sources[0], later]
                    for source, is_own in zip(sources[1:], are_own, strict=True):
                        target = select(is_own, targets[now, source, later], target)
                    k.store(targets[then, state, later], fma(error, share, target))

    least, last = run.variable(math.inf, f32), run.variable(0, u32)
    for state in k.serial(states, "state"):
        run.keep_least(least, costs[RUN % 2, state], (last, state.cast(u32)))
    for back in k.serial(RUN, "back"):
        column = RUN - 1 - back
        window = k.let("window", windows[column, last.cast(i64), lane])
        k.store(run.a.codes[run.first + column, run.rows], window & (1 << bits) - 1)
        run.finish(run.a.table[window.cast(i64)], column)
        k.store(last, window >> bits)
