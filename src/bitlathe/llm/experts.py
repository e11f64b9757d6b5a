"""The routed experts of a feed-forward block."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array, decode
from bitlathe.formats.stacked import stacked
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.experts import combine, grouped_linear, source_row
from bitlathe.graph.ops.sorting import sort_into_runs
from bitlathe.graph.runs import MOST_KEYS
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, static
from bitlathe.ir.types import f32, i64
from bitlathe.llm.network import Network, checked_order
from bitlathe.llm.stacks import Stack


def mixture(
    net: Network,
    name: str,
    x: Buffer,
    chosen: Buffer,
    weights: Buffer,
    count: int,
    width: int,
    activate: Callable[[Expr, Expr], Expr],
    has_bias: bool,
) -> Buffer:
    """For each token, the sum of its `chosen` experts' results times their `weights`, both of [tokens, choices].

    Expert e, of `count`, is `down_proj(activate(gate_proj(x), up_proj(x)))`, with its tensors under `{name}.{e}`.
    """
    experts = _Experts(net, name, chosen, count, has_bias)
    gate, up = (experts.project(part, x, width, is_sorted=False) for part in ("gate_proj", "up_proj"))
    hidden = nn.elementwise(net.graph, "hidden", activate, gate, up)
    y = experts.project("down_proj", hidden, static(x.shape[1]), is_sorted=True)
    return combine(net.graph, y, weights, experts.runs)


class _Experts:
    def __init__(self, net: Network, name: str, chosen: Buffer, count: int, has_bias: bool) -> None:
        if count > MOST_KEYS:
            raise ModelError(f"{name} has {count:,} experts, and a layer can have at most {MOST_KEYS:,}.")
        _check_present(net, name, count)
        self.net, self.g, self.name, self.count, self.has_bias = net, net.graph, name, count, has_bias
        self.runs, self.choices = sort_into_runs(self.g, chosen, count), static(chosen.shape[1])
        self.chosen = nn.elementwise(self.g, "chosen", lambda expert: expert.cast(f32), chosen)
        self._by_token: dict[Buffer, Buffer] = {}

    def project(self, part: str, x: Buffer, outputs: int, is_sorted: bool) -> Buffer:
        """A row for each sorted pair of a token and an expert. `x` has the same, or else a row for each token."""
        net, g, runs, shape = self.net, self.g, self.runs, (outputs, static(x.shape[1]))
        members = tuple(net.matrix(f"{self.name}.{e}.{part}.weight", *shape) for e in range(self.count))
        _check_alike(members)
        if scaled := next((member for member in members if net.matrices[member].channels), None):
            raise ModelError(f"{scaled.name} has channel scales, which experts cannot. Quantise the model again.")
        assert members[0].format
        format, interval = stacked(members[0].format, shape)
        weight = nn.weight(f"{self.name}.{part}.weight", (self.count * interval, shape[1]), format)
        if any(net.matrices[member].order for member in members):
            x, is_sorted = self._in_order(x, is_sorted, weight, members), True
        net.stacks[weight] = Stack(members, self.choices, self.chosen, self._inputs(x, is_sorted))
        y = grouped_linear(g, net.rounded(x, members[0]), weight, outputs, runs, is_sorted)
        if not self.has_bias:
            return y
        vectors = [net.vectors[net.vector(f"{self.name}.{e}.{part}.bias", outputs)] for e in range(self.count)]
        biases = array(f"{self.name}.{part}.bias", f32, self.count, outputs)
        net.derived[biases] = lambda: np.vstack([decode(each.read(0, 1)) for each in vectors])
        return g.compute("biased", y.shape, lambda i, n: y[i, n] + biases[runs.keys[i].cast(i64), n])

    def _in_order(self, x: Buffer, is_sorted: bool, weight: Buffer, members: tuple[Buffer, ...]) -> Buffer:
        """Each sorted row with its columns in the order in which its expert's are stored."""
        runs, columns = self.runs, static(x.shape[1])
        orders = [(self.net.matrices[member].order or partial(np.arange, columns), member.name) for member in members]

        def stacked_orders() -> Array:
            return np.vstack([checked_order(*each) for each in orders])

        def element(i: Expr, j: Expr) -> Expr:
            return x[i if is_sorted else source_row(runs, i), table[runs.keys[i].cast(i64), j]]

        self.net.derived[table := array(f"the order of {weight.name}", i64, self.count, columns)] = stacked_orders
        return self.g.compute("columns", (runs.keys.shape[0], columns), element)

    def _inputs(self, x: Buffer, is_sorted: bool) -> Buffer:
        """The rows that each token's experts take, side by side."""
        places, columns = self.runs.places, static(x.shape[1])

        def element(token: Expr, j: Expr) -> Expr:
            return x[places[token, j // columns].cast(i64) if is_sorted else token, j % columns]

        if x not in self._by_token:
            self._by_token[x] = self.g.compute("inputs", (places.shape[0], self.choices * columns), element)
        return self._by_token[x]


def _check_present(net: Network, name: str, count: int) -> None:
    tensors, parts = net.tensors, ("gate_proj", "up_proj", "down_proj")
    if missing := [e for e in range(count) if not any(f"{name}.{e}.{part}.weight" in tensors for part in parts)]:
        raise ModelError(
            f"{tensors.source} lacks {len(missing)} of the {count} experts that {tensors.config} gives {name}, "
            f"such as expert {missing[0]}. Download the whole model, with the config that was published with it."
        )


def _check_alike(members: tuple[Buffer, ...]) -> None:
    first = members[0]
    if other := next((member for member in members if member.format != first.format), None):
        raise ModelError(
            f"{first.name} is in {first.format} and {other.name} in {other.format}, but the experts of a layer share "
            "one kernel for each projection. Choose one format for them all with `weights`."
        )
