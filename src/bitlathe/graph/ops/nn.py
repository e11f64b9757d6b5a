"""The operators of a language model's layers: norms, linear layers, gathers and RoPE."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bitlathe.formats.format import F32, Format
from bitlathe.formats.names import is_encoded
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.rounding import rounded
from bitlathe.ir.builder import array
from bitlathe.ir.compute import compute, reduce
from bitlathe.ir.expr import Buffer, Expr, Op, flatten, lift, select, sqrt, static, unflatten
from bitlathe.ir.functions import silu
from bitlathe.ir.types import f32


def weight(name: str, shape: tuple[int, int], format: Format) -> Buffer:
    return replace(array(name, f32, *shape), format=format)


def elementwise(g: Graph, name: str, function: Callable[..., Expr], *inputs: Buffer) -> Buffer:
    """An input with fewer dimensions than the first is repeated along the leading ones."""
    return g.compute(name, inputs[0].shape, lambda *i: function(*(x[i[len(i) - len(x.shape) :]] for x in inputs)))


def add(g: Graph, a: Buffer, b: Buffer) -> Buffer:
    return elementwise(g, "sum", lambda x, y: x + y.cast(x.dtype), a, b)


def swiglu(g: Graph, gate: Buffer, up: Buffer) -> Buffer:
    return elementwise(g, "swiglu", lambda x, y: silu(x) * y, gate, up)


def reshape_rows(g: Graph, x: Buffer, *row_shape: int) -> Buffer:
    """Each row with another shape."""
    shape = tuple(map(lift, row_shape))
    return g.compute(x.name, (x.shape[0], *shape), lambda row, *i: x[row, *unflatten(flatten(i, shape), x.shape[1:])])


def take_rows(g: Graph, table: Buffer, rows: Buffer) -> Buffer:
    """The caller promises that `rows` are in bounds."""
    return g.compute("rows", (rows.shape[0], table.shape[1]), lambda i, j: table[rows[i], j])


def take_columns(g: Graph, x: Buffer, columns: Buffer) -> Buffer:
    """The caller promises that `columns` are in bounds."""
    return g.compute("columns", (x.shape[0], columns.shape[0]), lambda i, j: x[i, columns[j]])


def rms_norm(g: Graph, x: Buffer, gain: Buffer | None, epsilon: float, offset: float = 0) -> Buffer:
    """Along the last axis, times any `gain` plus `offset`."""
    inverse = _inverse_rms(g, x, lambda *i: x[i], epsilon)

    def element(*i: Expr) -> Expr:
        normed = x[i] * inverse[i[:-1]]
        return normed if gain is None else normed * (gain[i[-1]] + offset if offset else gain[i[-1]])

    return g.compute("normed", x.shape, element)


def layer_norm(g: Graph, x: Buffer, gain: Buffer, bias: Buffer, epsilon: float) -> Buffer:
    """Along the last axis. The variance is taken about the mean, so a large mean cancels nothing."""
    width = static(x.shape[-1])
    mean = g.compute("mean", x.shape[:-1], lambda *row: reduce(Op.ADD, width, lambda j: x[*row, j]) / width)

    def centred(*i: Expr) -> Expr:
        return x[i] - mean[i[:-1]]

    inverse = _inverse_rms(g, x, centred, epsilon)
    return g.compute("normed", x.shape, lambda *i: centred(*i) * inverse[i[:-1]] * gain[i[-1]] + bias[i[-1]])


def _inverse_rms(g: Graph, x: Buffer, element: Callable[..., Expr], epsilon: float) -> Buffer:
    """The inverse root mean square of `element` along each row of x."""
    width = static(x.shape[-1])

    def inverse(*row: Expr) -> Expr:
        return 1 / sqrt(reduce(Op.ADD, width, lambda j: element(*row, j) * element(*row, j)) / width + epsilon)

    return g.compute("inverse_rms", x.shape[:-1], inverse)


def convert(g: Graph, x: Buffer, format: Format) -> Buffer:
    """A matrix rounded to `format`, and stored as the contractions that read it want."""
    if not is_encoded(format):
        x, format = rounded(g, x, format), F32
    copy = compute("activations", x.shape, lambda i, j: x[i, j].cast(f32))
    return g.create(replace(copy, place=replace(copy.output, format=format)[copy.axes]))


def linear(g: Graph, x: Buffer, w: Buffer, bias: Buffer | None = None, loops: Sequence[str] = "mnk") -> Buffer:
    """`x @ w.T + bias`. It takes the contraction template if `x` comes from `convert` and `w` from `weight`."""

    def element(m: Expr, n: Expr) -> Expr:
        return reduce(Op.ADD, w.shape[1], lambda k: x[m, k] * w[n, k], loops[2])

    y = g.create(compute("product", (x.shape[0], w.shape[0]), element, loops[:2]))
    return y if bias is None else add(g, y, bias)


def linear_by_head(g: Graph, x: Buffer, w: Buffer, outputs: int, format: Format) -> Buffer:
    """Each of [tokens, heads, size], rounded to `format`, times its own matrix. `w` stacks them at equal intervals."""
    tokens, (heads, size) = x.shape[0], map(static, x.shape[1:])
    rows = convert(g, g.compute(x.name, (tokens * heads, size), lambda i, k: x[i // heads, i % heads, k]), format)
    interval = static(w.shape[0]) // heads

    def element(m: Expr, h: Expr, n: Expr) -> Expr:
        return reduce(Op.ADD, size, lambda k: rows[m * heads + h, k] * w[h * interval + n, k], "k")

    return g.create(compute("product", (tokens, heads, outputs), element, "mhn"))


def rotate(g: Graph, x: Buffer, positions: Buffer, turns: Buffer, first: int, pairs: int) -> Buffer:
    """RoPE on [tokens, heads, size], pairing element i with i + `pairs`. The elements after those stay as they are.

    From its column `first`, `turns[position]` has the pairs' cosines and then their sines.
    """

    def element(token: Expr, head: Expr, i: Expr) -> Expr:
        cosine, sine = (turns[positions[token], start + i % pairs] for start in (first, first + pairs))
        y = x[token, head, i] * cosine + x[token, head, (i + pairs) % (2 * pairs)] * select(i < pairs, -sine, sine)
        return y if 2 * pairs == static(x.shape[2]) else select(i < 2 * pairs, y, x[token, head, i])

    return g.compute("rotated", x.shape, element)
