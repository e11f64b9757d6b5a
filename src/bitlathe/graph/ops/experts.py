"""A mixture of experts: each token's row is gathered for its experts, multiplied in groups, and combined again."""

from bitlathe.graph.graph import Graph
from bitlathe.graph.runs import SortIntoRuns
from bitlathe.ir.compute import compute, reduce
from bitlathe.ir.expr import Buffer, Expr, Op, fma, static
from bitlathe.ir.types import i64


def grouped_linear(g: Graph, x: Buffer, w: Buffer, outputs: int, runs: SortIntoRuns, is_sorted: bool) -> Buffer:
    """Each sorted row times the matrix that its key picks, of those that `w` stacks at equal intervals.

    `x` has a row for each sorted row if it `is_sorted`, and otherwise one for each row of the keys.
    """
    interval = static(w.shape[0]) // runs.count

    def element(i: Expr, n: Expr) -> Expr:
        row, first = i if is_sorted else source_row(runs, i), runs.keys[i].cast(i64) * interval
        return reduce(Op.ADD, w.shape[1], lambda k: x[row, k] * w[first + n, k], "k")

    return g.create(compute("product", (runs.keys.shape[0], outputs), element, "mn"))


def source_row(runs: SortIntoRuns, row: Expr) -> Expr:
    """The row of the keys that a sorted row came from."""
    return runs.order[row].cast(i64) // runs.source.shape[1]


def combine(g: Graph, y: Buffer, weights: Buffer, runs: SortIntoRuns) -> Buffer:
    """Scatter sorted rows back to their tokens, as a weighted sum.

    Each token gathers its own rows, in the order of its keys. So nothing is added atomically, and its bits do not
    depend on the other tokens.
    """

    def element(token: Expr, column: Expr) -> Expr:
        def term(choice: int) -> tuple[Expr, Expr]:
            return y[runs.places[token, choice].cast(i64), column], weights[token, choice]

        (value, weight), *others = map(term, range(static(weights.shape[1])))
        total = value * weight
        for value, weight in others:
            total = fma(value, weight, total)
        return total

    return g.compute("mixed", (weights.shape[0], y.shape[1]), element)
