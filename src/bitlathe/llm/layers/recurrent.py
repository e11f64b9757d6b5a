"""The blocks that mix tokens through a state of fixed size, which each sequence carries from step to step."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from bitlathe.graph.ops import arrays, nn, recurrences
from bitlathe.graph.ops.scans import Recurrence, scan_sequences
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, exp, static
from bitlathe.ir.functions import flushed_exp, rsqrt, sigmoid, softplus
from bitlathe.llm.layers.feed_forward import Activation
from bitlathe.llm.network import Network

_LENGTH_EPSILON: Final = 1e-6  # Added to the squared length of the delta rule's queries and keys.


@dataclass(frozen=True, slots=True)
class ShortConvolution:
    """LFM2's mixer: a causal convolution of each channel, with a gate before it and another after."""

    taps: int
    has_bias: bool

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        name, width = f"{scope}.conv", static(x.shape[1])
        before, after, values = net.split(net.linear(f"{name}.in_proj", x, 3 * width, self.has_bias), *[width] * 3)
        gated = nn.elementwise(net.graph, "gated", operator.mul, before, values)
        y = _convolved(net, f"{name}.conv", gated, self.taps, self.has_bias, lambda y: y)
        gated = nn.elementwise(net.graph, "gated", operator.mul, y, after)
        return net.linear(f"{name}.out_proj", gated, width, self.has_bias)


@dataclass(frozen=True, slots=True)
class GatedDeltaNet:
    """Qwen3-Next's mixer: a short convolution, the gated delta rule, and a gated norm of each head."""

    heads: int  # Of values. Runs of them share one head of queries and keys.
    key_heads: int
    size: int  # Of a value.
    key_size: int
    taps: int
    activation: Activation  # After the convolution.
    epsilon: float

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        g, name, run = net.graph, f"{scope}.linear_attn", self.heads // self.key_heads
        mixed, gates = self._projected(net, name, x)
        mixed = _convolved(net, f"{name}.conv1d", mixed, self.taps, False, self.activation)
        rate_scores, step_scores = self._scores(net, name, x)
        rates, (_, decays) = nn.elementwise(g, "rates", sigmoid, rate_scores), _steps_and_decays(net, name, step_scores)

        def element(token: Expr, head: Expr, i: Expr) -> Expr:
            """An element of a query or a key. The keys' heads are numbered after the queries'."""
            return mixed[token, head * self.key_size + i]

        def inverse_length(token: Expr, head: Expr) -> Expr:
            squares = reduce(Op.ADD, self.key_size, lambda i: element(token, head, i) * element(token, head, i))
            return rsqrt(squares + _LENGTH_EPSILON)

        scales = g.compute("inverse_length", (x.shape[0], 2 * self.key_heads), inverse_length)
        rule = recurrences.gated_delta_rule(
            self.key_size,
            queries=lambda token, head, i: element(token, head // run, i),
            keys=lambda token, head, i: element(token, self.key_heads + head // run, i),
            values=lambda token, head, i: mixed[token, 2 * self.key_heads * self.key_size + head * self.size + i],
            decay=lambda *at: decays[at],
            rate=lambda *at: rates[at],
            query_scale=lambda token, head: scales[token, head // run] * self.key_size**-0.5,
            key_scale=lambda token, head: scales[token, self.key_heads + head // run],
        )
        y = _scanned(net, "delta rule", (self.heads, self.size), rule)
        gated = nn.swiglu(g, gates, net.merge_heads(net.rms_norm(f"{name}.norm", y, self.epsilon)))
        return net.linear(f"{name}.out_proj", gated, static(x.shape[1]), False)

    def _projected(self, net: Network, name: str, x: Buffer) -> tuple[Buffer, Buffer]:
        """Each token's queries, keys and values in one row, and its gates in another."""
        sizes = [self.key_size] * 2 + [self.heads // self.key_heads * self.size] * 2
        *widths, gates = (self.key_heads * size for size in sizes)
        if f"{name}.in_proj_qkvz.weight" not in net.tensors:
            mixed = net.linear(f"{name}.in_proj_qkv", x, sum(widths), False)
            return mixed, net.linear(f"{name}.in_proj_z", x, gates, False)
        by_head = net.heads(net.linear(f"{name}.in_proj_qkvz", x, sum(widths) + gates, False), sum(sizes))
        *parts, last = map(net.merge_heads, net.split(by_head, *sizes))
        return arrays.concatenate(net.graph, parts, 1), last

    def _scores(self, net: Network, name: str, x: Buffer) -> list[Buffer]:
        """The scores of the rates and of the decays, each of [tokens, heads]."""
        if f"{name}.in_proj_ba.weight" not in net.tensors:
            return [net.scores(f"{name}.in_proj_{part}", x, self.heads) for part in "ba"]
        run, both = self.heads // self.key_heads, net.scores(f"{name}.in_proj_ba", x, 2 * self.heads)
        return list(map(net.merge_heads, net.split(net.heads(both, 2 * run), run, run)))


@dataclass(frozen=True, slots=True)
class Mamba2:
    """A short convolution, a selective state space, and a gated norm."""

    heads: int
    size: int  # Of a head.
    groups: int  # Each is a run of heads that share the state space's B and C, and the norm's mean.
    state_size: int
    taps: int
    activation: Activation  # After the convolution.
    epsilon: float
    has_bias: bool  # In the projections.
    has_convolution_bias: bool

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        g, name, run = net.graph, f"{scope}.mamba", self.heads // self.groups
        width, shared = self.heads * self.size, self.groups * self.state_size
        widths = width, width + 2 * shared, self.heads
        gates, mixed, scores = net.split(net.linear(f"{name}.in_proj", x, sum(widths), self.has_bias), *widths)
        mixed = _convolved(net, f"{name}.conv1d", mixed, self.taps, self.has_convolution_bias, self.activation)
        (steps, decays), skips = _steps_and_decays(net, name, scores), net.vector(f"{name}.D", self.heads)
        space = recurrences.state_space(
            self.state_size,
            x=lambda token, head, i: mixed[token, head * self.size + i],
            b=lambda token, head, i: mixed[token, width + head // run * self.state_size + i],
            c=lambda token, head, i: mixed[token, width + shared + head // run * self.state_size + i],
            decay=lambda *at: decays[at],
            step=lambda *at: steps[at],
            skip=lambda head: skips[head],
        )
        y = net.merge_heads(_scanned(net, "state space", (self.heads, self.size), space))
        grouped = net.heads(nn.swiglu(g, gates, y), run * self.size)
        normed = net.merge_heads(net.rms_norm(None, grouped, self.epsilon))
        gained = nn.elementwise(g, "normed", operator.mul, normed, net.vector(f"{name}.norm.weight", width))
        return net.linear(f"{name}.out_proj", gained, static(x.shape[1]), self.has_bias)


def _scanned(net: Network, name: str, shape: Sequence[int], recurrence: Recurrence) -> Buffer:
    return scan_sequences(net.graph, name, (*net.tokens.shape, *shape), recurrence, net.caches.recurrent)


def _convolved(net: Network, name: str, x: Buffer, taps: int, has_bias: bool, activation: Activation) -> Buffer:
    """A causal convolution of each channel by itself."""
    channels = static(x.shape[1])
    weights = net.filters(f"{name}.weight", channels, taps)
    biases = net.vector(f"{name}.bias", channels) if has_bias else None

    def finish(total: Expr, channel: Expr) -> Expr:
        return activation(total + biases[channel] if biases else total)

    recurrence = recurrences.causal_convolution(lambda *i: x[i], lambda *i: weights[i], taps, finish)
    return _scanned(net, "convolution", (channels,), recurrence)


def _steps_and_decays(net: Network, name: str, scores: Buffer) -> tuple[Buffer, Buffer]:
    """Each token's time step in each head, and the factor by which the state decays over that step."""
    g, heads = net.graph, static(scores.shape[1])
    biases, logs = net.vector(f"{name}.dt_bias", heads), net.vector(f"{name}.A_log", heads)
    steps = nn.elementwise(g, "steps", lambda score, bias: softplus(score + bias), scores, biases)
    return steps, nn.elementwise(g, "decays", lambda step, log: flushed_exp(-exp(log) * step), steps, logs)
