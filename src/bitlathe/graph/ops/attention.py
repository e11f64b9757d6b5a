"""Scaled dot-product attention of [batch, heads, length, size], written from its parts, as PyTorch defines it.

`find_attention` makes one kernel of them.
"""

import math

from bitlathe.graph.graph import Graph
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Const, Expr, Op, exp, lift, select, sqrt
from bitlathe.ir.types import boolean, f32


def dense_attention(
    g: Graph, q: Buffer, k: Buffer, v: Buffer, scale: float | None, bias: Buffer | None, is_causal: bool
) -> Buffer:
    """`softmax(q @ k.T * scale + bias) @ v`, in the type of `q`. A row that may attend to nothing gives zeros.

    Runs of query heads share a key head. A boolean `bias` says which positions are seen. With `is_causal`, token i sees
    positions 0 to i. `scale` defaults to the inverse root of the size.
    """
    shares = _shares(g, _scores(g, q, k, scale, bias, is_causal))

    def element(b: Expr, head: Expr, token: Expr, i: Expr) -> Expr:
        def term(position: Expr) -> Expr:
            return shares[b, head, token, position] * of_head(v, q, b, head, position, i).cast(f32)

        return reduce(Op.ADD, k.shape[2], term)

    sums = g.compute("attended", (*q.shape[:3], v.shape[3]), element)
    return sums if sums.dtype == q.dtype else g.compute("attended", sums.shape, lambda *i: sums[i].cast(q.dtype))


def _scores(g: Graph, q: Buffer, k: Buffer, scale: float | None, bias: Buffer | None, is_causal: bool) -> Buffer:
    shape, size = (*q.shape[:3], k.shape[2]), q.shape[3]

    def product(b: Expr, head: Expr, token: Expr, position: Expr) -> Expr:
        def term(i: Expr) -> Expr:
            return q[b, head, token, i].cast(f32) * of_head(k, q, b, head, position, i).cast(f32)

        return reduce(Op.ADD, size, term)

    products = g.compute("products", shape, product)
    return g.compute("scores", shape, lambda *i: scored(products[i] * scale_of(q, scale), bias, is_causal, *i))


def scale_of(q: Buffer, scale: float | None) -> Expr:
    size = q.shape[3]
    if scale is None and isinstance(size, Const):
        scale = max(size.value, 1) ** -0.5
    return 1 / sqrt(size.cast(f32)) if scale is None else lift(scale, f32)


def scored(value: Expr, bias: Buffer | None, is_causal: bool, *point: Expr) -> Expr:
    """A scaled product with the bias and the mask of its batch, head, token and position."""
    if bias is not None:
        term = _broadcast(bias, *point)
        value += select(term, lift(0, f32), -math.inf) if bias.dtype == boolean else term.cast(f32)
    return select(point[3] <= point[2], value, -math.inf) if is_causal else value


def _shares(g: Graph, scores: Buffer) -> Buffer:
    *rows, length = scores.shape
    maxima = g.compute("maxima", rows, lambda *row: reduce(Op.NAN_MAX, length, lambda at: scores[*row, at]))
    weights = g.compute("weights", scores.shape, lambda *i: exp(scores[i] - maxima[i[:-1]]))
    denominators = g.compute("denominators", rows, lambda *row: reduce(Op.ADD, length, lambda at: weights[*row, at]))

    def share(*point: Expr) -> Expr:
        return select(maxima[point[:-1]].equals(-math.inf), 0, weights[point] / denominators[point[:-1]])

    return g.compute("shares", scores.shape, share)


def of_head(x: Buffer, q: Buffer, b: Expr, head: Expr, position: Expr, i: Expr) -> Expr:
    """A key or a value, as a head of `q` sees it."""
    return _broadcast(x, b, head if x.shape[1] is q.shape[1] else head // (q.shape[1] // x.shape[1]), position, i)


def _broadcast(x: Buffer, *point: Expr) -> Expr:
    own = point[len(point) - len(x.shape) :]
    return x[tuple(lift(0) if extent is lift(1) else index for index, extent in zip(own, x.shape, strict=True))]
