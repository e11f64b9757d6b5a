"""The recurrences of language models' layers, each as one step of one column of its state."""

from bitlathe.graph.ops.scans import Element, Recurrence
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, fma, minimum, select


def causal_convolution(x: Element, weight: Element, taps: int, finish: Element) -> Recurrence:
    """A depthwise convolution of `x(token, channel)`, whose last tap meets the token itself.

    `weight` takes a tap and a channel, and `finish` the sum and a channel.
    """

    def shifted(window: Buffer, tap: Expr, token: Expr, channel: Expr) -> Expr:
        return select(tap.equals(taps - 1), x(token, channel), window[minimum(tap + 1, taps - 1)])

    def result(window: Buffer, token: Expr, channel: Expr) -> Expr:
        return finish(reduce(Op.ADD, taps, lambda tap: window[tap] * weight(tap, channel)), channel)

    return Recurrence(taps, shifted, result)


def gated_delta_rule(
    size: int,
    queries: Element,
    keys: Element,
    values: Element,
    decay: Element,
    rate: Element,
    query_scale: Element,
    key_scale: Element,
) -> Recurrence:
    """Each head's state maps keys to values. It decays, moves by `rate` towards the token's pair, and is then queried.

    `queries`, `keys` and `values` take a token, a head and an element, and the others a token and a head. The scales
    multiply a query and a key, so that normalising them needs no copy.
    """

    def corrected(state: Buffer, row: Expr, token: Expr, head: Expr, column: Expr) -> Expr:
        kept, scale = decay(token, head), key_scale(token, head)
        recalled = reduce(Op.ADD, size, lambda i: state[i] * keys(token, head, i)) * (kept * scale)
        error = (values(token, head, column) - recalled) * (rate(token, head) * scale)
        return fma(keys(token, head, row), error, state[row] * kept)

    def result(state: Buffer, token: Expr, head: Expr, column: Expr) -> Expr:
        return reduce(Op.ADD, size, lambda i: state[i] * queries(token, head, i)) * query_scale(token, head)

    return Recurrence(size, corrected, result)


def state_space(
    size: int, x: Element, b: Element, c: Element, decay: Element, step: Element, skip: Element
) -> Recurrence:
    """Mamba2's selective state space: `state = decay * state + step * b * x`, and the result is `c @ state + skip * x`.

    `x`, `b` and `c` take a token, a head and an element, `decay` and `step` a token and a head, and `skip` a head.
    """

    def advanced(state: Buffer, row: Expr, token: Expr, head: Expr, column: Expr) -> Expr:
        return fma(b(token, head, row), x(token, head, column) * step(token, head), state[row] * decay(token, head))

    def result(state: Buffer, token: Expr, head: Expr, column: Expr) -> Expr:
        return fma(x(token, head, column), skip(head), reduce(Op.ADD, size, lambda i: state[i] * c(token, head, i)))

    return Recurrence(size, advanced, result)
