"""Selecting and sorting, as routing tokens to experts needs them."""

from typing import Final

from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.runs import SortIntoRuns
from bitlathe.ir.builder import Builder, array, loop_variable
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, lift, select, static
from bitlathe.ir.functions import is_nan
from bitlathe.ir.stmt import LoopKind
from bitlathe.ir.types import f32, i32, i64

_TAKEN: Final = -(1 << 31)  # Below the rank of every float.


def top_k(g: Graph, x: Buffer, count: int) -> Buffer:
    """The indices of each row's `count` largest elements, largest first.

    Ties go to the lower index, and NaN is largest. So whatever a row holds, its indices are distinct and in bounds.
    """
    k, (rows, _), width = Builder(), x.shape, static(x.shape[1])
    assert 0 < count <= width
    chosen = array("chosen", i64, rows, count)
    for row in k.parallel(rows):
        ranks, best, index = k.shared("ranks", i32, width), k.shared("best", i32, 1), k.shared("index", i32, 1)
        for column in k.loop(loop_variable("column", width), width, LoopKind.BLOCK):
            k.store(ranks[column], _rank(x[row, column].cast(f32)))
        for turn in k.serial(count, "turn"):
            for one in k.loop(loop_variable("one", 1), 1, LoopKind.BLOCK):
                k.store(best[one], reduce(Op.MAX, width, ranks.__getitem__))
            for one in k.loop(loop_variable("one", 1), 1, LoopKind.BLOCK):
                first = reduce(Op.MIN, width, lambda j: select(ranks[j].equals(best[0]), j.cast(i32), width))
                k.store(index[one], first)
            k.store(chosen[row, turn], index[0].cast(i64))
            k.store(ranks[index[0].cast(i64)], _TAKEN)
    return g.create(KernelCall("top_k", k.block()))


def sort_into_runs(g: Graph, keys: Buffer, count: int) -> SortIntoRuns:
    """Sort the entries of a matrix of keys, which the caller promises are below `count`."""
    g.create(runs := SortIntoRuns.of(keys, count))
    return runs


def _rank(value: Expr) -> Expr:
    """An integer that orders floats, with the two zeros equal."""
    bits = value.bitcast(i32)
    magnitude = bits & 0x7FFFFFFF
    return select(is_nan(value), lift(0x7FFFFFFF, i32), select(bits < 0, -magnitude, magnitude))
