"""The gradients of `dense_attention`, a block of scores at a time, so that memory grows only as the length does."""

import math
from collections.abc import Callable
from typing import Final

from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.ops.attention import of_head, scale_of, scored
from bitlathe.ir.builder import MOST_TASKS, Builder, array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Load, Op, ceil_div, lift, minimum, round_up, select, static
from bitlathe.ir.functions import flushed_exp
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import LoopKind
from bitlathe.ir.types import f32

_TOKENS: Final = 48  # Of a block. They fill the lanes, and are whole register tiles of two or three vectors.
_POSITIONS: Final = 64


def attention_gradients(
    g: Graph,
    slopes: Buffer,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    attended: Buffer,
    scale: float | None,
    bias: Buffer | None,
    is_causal: bool,
) -> list[Buffer]:
    """The gradients of q, k and v, in f32, from the result's `slopes`. The sizes of the heads must be constants.

    A task owns a key head, so it adds up that head's gradients in order. For each block of tokens it keeps all their
    weights, with the tokens in the lanes, so no score is computed twice and no sum is across lanes.
    """
    (batch, heads, tokens, size), (_, key_heads, positions, value_size) = q.shape, v.shape
    w, count, factor = Builder(), batch * key_heads, scale_of(q, scale)
    tasks, room = minimum(count, MOST_TASKS), round_up(positions, _POSITIONS)
    of_q = array("of_queries", f32, batch, heads, round_up(tokens, _TOKENS), size)
    of_k, of_v = (array("of_keys", f32, batch, key_heads, room, width) for width in (size, value_size))
    weights = array("weights", f32, tasks, room, _TOKENS)

    def sweep(
        shape: tuple[Expr | int, ...], place: Callable[..., Load], value: Callable[..., Expr], op: Op | None = None
    ) -> None:
        for point in w.box([*map(lift, shape)], LoopKind.BLOCK):
            w.store(place(*point), simplify(value(*point)), op)

    def block(name: str, shape: tuple[Expr | int, ...], value: Callable[..., Expr]) -> Buffer:
        own = w.scratch(name, f32, *map(static, shape))
        sweep(shape, lambda *i: own[i], value)
        return own

    def token_block(task: Expr, b: Expr, key_head: Expr, head: Expr, first: Expr) -> None:
        def token(t: Expr) -> Expr:
            return minimum(first + t, tokens - 1)

        def row(x: Buffer, t: Expr, i: Expr) -> Expr:
            return select(first + t < tokens, x[b, head, token(t), i].cast(f32), 0)

        def cached(x: Buffer, start: Expr) -> Callable[[Expr, Expr], Expr]:
            return lambda p, i: of_head(x, q, b, head, minimum(start + p, positions - 1), i).cast(f32)

        queries = block("queries", (_TOKENS, size), lambda t, i: row(q, t, i))
        given = block("slopes", (_TOKENS, value_size), lambda t, i: row(slopes, t, i))
        queries_t = block("queries", (size, _TOKENS), lambda i, t: queries[t, i])
        given_t = block("slopes", (value_size, _TOKENS), lambda i, t: given[t, i])
        means = block("means", (_TOKENS,), lambda t: _dot(value_size, lambda i: given[t, i] * row(attended, t, i)))
        maxima = block("maxima", (_TOKENS,), lambda t: lift(-math.inf, f32))
        blocks = w.let("blocks", ceil_div(minimum(positions, first + _TOKENS) if is_causal else positions, _POSITIONS))
        pairs = _POSITIONS, _TOKENS

        def held(start: Expr) -> Callable[[Expr, Expr], Load]:
            return lambda p, t: weights[task, start + p, t]

        def score(start: Expr) -> None:
            keys, own = block("keys", (_POSITIONS, size), cached(k, start)), held(start)
            products = block("products", pairs, lambda p, t: _dot(size, lambda i: keys[p, i] * queries_t[i, t]))

            def element(p: Expr, t: Expr) -> Expr:
                value = scored(
                    products[p, t] * factor, bias, False, b, head, token(t), minimum(start + p, positions - 1)
                )
                is_seen = (start + p < positions) & (start + p <= first + t) if is_causal else start + p < positions
                return select(is_seen, value, -math.inf)

            sweep(pairs, own, element)
            sweep(
                (_TOKENS,),
                maxima.__getitem__,
                lambda t: reduce(Op.NAN_MAX, _POSITIONS, lambda p: own(p, t)),
                Op.NAN_MAX,
            )

        def weigh(start: Expr) -> None:
            own = held(start)
            sweep(pairs, own, lambda p, t: flushed_exp(own(p, t) - select(maxima[t].equals(-math.inf), 0, maxima[t])))
            sweep((_TOKENS,), sums.__getitem__, lambda t: _dot(_POSITIONS, lambda p: own(p, t)), Op.ADD)

        def differentiate(start: Expr) -> None:
            keys = block("keys", (_POSITIONS, size), cached(k, start))
            values = block("values", (_POSITIONS, value_size), cached(v, start))
            shares = block("shares", pairs, lambda p, t: held(start)(p, t) * inverses[t])

            def of_score(p: Expr, t: Expr) -> Expr:
                return (_dot(value_size, lambda i: values[p, i] * given_t[i, t]) - means[t]) * shares[p, t] * factor

            def add(total: Buffer, left: Buffer, right: Buffer) -> None:
                sweep(
                    (_POSITIONS, right.shape[1]),
                    lambda p, i: total[b, key_head, start + p, i],
                    lambda p, i: _dot(_TOKENS, lambda t: left[p, t] * right[t, i]),
                    Op.ADD,
                )

            of_scores = block("of_scores", pairs, of_score)
            add(of_v, shares, given)
            add(of_k, of_scores, queries)
            sweep((_TOKENS, size), own_q, lambda t, i: _dot(_POSITIONS, lambda p: of_scores[p, t] * keys[p, i]), Op.ADD)

        def own_q(t: Expr, i: Expr) -> Load:
            return of_q[b, head, first + t, i]

        for at in w.serial(blocks):
            score(at * _POSITIONS)
        sums = block("sums", (_TOKENS,), lambda t: lift(0, f32))
        for at in w.serial(blocks):
            weigh(at * _POSITIONS)
        inverses = block("inverses", (_TOKENS,), lambda t: select(sums[t].equals(0), 0, 1 / sums[t]))
        sweep((_TOKENS, size), own_q, lambda *_: lift(0, f32))
        for at in w.serial(blocks):
            differentiate(at * _POSITIONS)

    for task, item in w.in_tasks(count, tasks):
        b, key_head, group = w.let("b", item // key_heads), w.let("key_head", item % key_heads), heads // key_heads
        for total in (of_k, of_v):
            for position in w.serial(room):
                for (i,) in w.box(total.shape[3:], LoopKind.BLOCK):
                    w.store(total[b, key_head, position, i], 0)
        for member in w.serial(group):
            for at in w.serial(ceil_div(tokens, _TOKENS)):
                token_block(task, b, key_head, w.let("head", key_head * group + member), at * _TOKENS)
    g.create(KernelCall("attention_gradients", w.block()))
    pairs = zip((of_q, of_k, of_v), (q, k, v), strict=True)
    return [g.compute(own.name, x.shape, lambda *i, padded=own: padded[i]) for own, x in pairs]


def _dot(length: Expr | int, term: Callable[[Expr], Expr]) -> Expr:
    return reduce(Op.ADD, length, term)
