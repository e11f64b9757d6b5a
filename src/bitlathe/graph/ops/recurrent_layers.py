"""The layers whose step multiplies their whole state by a matrix: LSTM, GRU and Elman's, as PyTorch defines them."""

from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from bitlathe.graph.graph import Graph
from bitlathe.graph.loop import loop
from bitlathe.ir.builder import array
from bitlathe.ir.compute import scatter
from bitlathe.ir.expr import Buffer, Expr, select
from bitlathe.ir.functions import sigmoid, tanh
from bitlathe.ir.types import f32

Layer: TypeAlias = Callable[[Buffer], Buffer]  # A linear one, from a matrix to a matrix of f32.

GATES: Final = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


def recurrent_layer(
    g: Graph,
    kind: str,
    inputs: Buffer,
    initial: Sequence[Buffer],
    recur: Layer,
    project: Layer | None = None,
    is_reversed: bool = False,
) -> list[Buffer]:
    """The hidden state at every time, and then each part of the last state.

    `inputs` is [times, batch, gates], with the input's weight applied already. `initial` is the hidden state, and an
    LSTM's cells. `recur` takes the hidden state to the gates, and `project` makes an LSTM's narrower.
    """
    (times, batch, gates), dtype = inputs.shape, initial[0].dtype
    size, shape = gates // GATES[kind], initial[0].shape
    hidden = array("hidden", dtype, times + 1, *shape)
    g.create(scatter(shape, lambda b, j: hidden[0, b, j], lambda b, j: initial[0][b, j]))
    cells = [g.compute("cells", each.shape, lambda b, j, first=each: first[b, j].cast(f32)) for each in initial[1:]]

    def time(step: Expr) -> Expr:
        return times - 1 - step if is_reversed else step

    with loop(g, times, [hidden, *cells]) as step:
        recurred = recur(g.compute("state", shape, lambda b, j: hidden[step, b, j]))

        def given(number: int, b: Expr, j: Expr) -> Expr:
            return inputs[time(step), b, size * number + j].cast(f32)

        if kind != "GRU":  # Its last gate does not add the two.
            sums = g.compute("gates", recurred.shape, lambda b, j: given(0, b, j) + recurred[b, j])

        def gate(number: int, b: Expr, j: Expr) -> Expr:
            at = b, size * number + j
            return given(number, b, j) + recurred[at] if kind == "GRU" else sums[at]

        def cell(b: Expr, j: Expr) -> Expr:
            return sigmoid(gate(1, b, j)) * cells[0][b, j] + sigmoid(gate(0, b, j)) * tanh(gate(2, b, j))

        def following(b: Expr, j: Expr) -> Expr:
            match kind:
                case "LSTM":
                    return sigmoid(gate(3, b, j)) * tanh(cells[0][b, j])
                case "GRU":
                    new = tanh(given(2, b, j) + sigmoid(gate(0, b, j)) * recurred[b, 2 * size + j])
                    return new + sigmoid(gate(1, b, j)) * (hidden[step, b, j].cast(f32) - new)
            return tanh(gate(0, b, j)) if kind == "RNN_TANH" else select(gate(0, b, j) < 0, 0, gate(0, b, j))

        if cells:
            g.update(scatter((batch, size), lambda b, j: cells[0][b, j], cell))
        state = g.compute("state", (batch, size), lambda b, j: following(b, j).cast(dtype))
        state = project(state) if project else state
        g.update(scatter(shape, lambda b, j: hidden[step + 1, b, j], lambda b, j: state[b, j]))
    return [
        g.compute("states", (times, *shape), lambda t, b, j: hidden[time(t) + 1, b, j]),
        g.compute("last", shape, lambda b, j: hidden[times, b, j]),
        *(g.compute("last", each.shape, lambda b, j, last=each: last[b, j].cast(dtype)) for each in cells),
    ]
