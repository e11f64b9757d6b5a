"""Routers, which choose each token's experts and weigh them."""

import math
import operator
from dataclasses import dataclass
from functools import reduce as fold
from typing import Protocol

from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.sorting import top_k
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, exp, select, static
from bitlathe.ir.functions import sigmoid
from bitlathe.llm.network import Network


class Router(Protocol):
    @property
    def experts(self) -> int: ...

    def route(self, net: Network, name: str, x: Buffer) -> tuple[Buffer, Buffer]:
        """The chosen experts and their weights, both of [tokens, choices]."""


@dataclass(frozen=True, slots=True)
class SoftmaxRouter:
    """The experts with the highest scores, weighted by a softmax: over those if `is_normalised`, or else over all."""

    experts: int
    choices: int
    is_normalised: bool = True
    has_bias: bool = False

    def route(self, net: Network, name: str, x: Buffer) -> tuple[Buffer, Buffer]:
        g, scores = net.graph, net.scores(name, x, self.experts, self.has_bias)
        chosen = top_k(g, scores, self.choices)

        def share(token: Expr, expert: Expr) -> Expr:
            return exp(scores[token, expert] - scores[token, chosen[token, 0]])

        shares = g.compute("shares", chosen.shape, lambda token, j: share(token, chosen[token, j]))
        if self.is_normalised:
            return chosen, _divided(g, shares, _row_sums(g, shares))
        return chosen, _divided(g, shares, _row_sums(g, g.compute("shares", scores.shape, share)))


@dataclass(frozen=True, slots=True)
class ScaledRouter:
    """Gemma 4's: a `SoftmaxRouter` with a norm of its own, and a learned factor on each expert's weight."""

    experts: int
    choices: int
    epsilon: float

    def route(self, net: Network, name: str, x: Buffer) -> tuple[Buffer, Buffer]:
        g, width = net.graph, static(x.shape[1])
        gains, factors = net.vector(f"{name}.scale", width), net.vector(f"{name}.per_expert_scale", self.experts)
        normed = nn.elementwise(g, "scaled", lambda y: y * width**-0.5, nn.rms_norm(g, x, gains, self.epsilon))
        chosen, weights = SoftmaxRouter(self.experts, self.choices).route(net, name, normed)
        return chosen, g.compute("weights", chosen.shape, lambda *i: weights[i] * factors[chosen[i]])


@dataclass(frozen=True, slots=True)
class SigmoidRouter:
    """DeepSeek-V3's. A learned bias steers the choice, which is made within the best few of some groups of experts."""

    experts: int
    choices: int
    groups: int
    chosen_groups: int
    is_normalised: bool
    factor: float
    epsilon: float = 1e-20  # Added to the sum that normalises, since every sigmoid may underflow.

    def route(self, net: Network, name: str, x: Buffer) -> tuple[Buffer, Buffer]:
        g = net.graph
        scores = nn.elementwise(g, "scores", sigmoid, net.scores(name, x, self.experts))
        biased = nn.add(g, scores, net.vector(f"{name}.e_score_correction_bias", self.experts))
        chosen = top_k(g, biased if self.chosen_groups == self.groups else self._masked(g, biased), self.choices)
        weights = g.compute("shares", chosen.shape, lambda token, j: scores[token, chosen[token, j]])
        if self.is_normalised:
            totals = nn.elementwise(g, "total", lambda sum: sum + self.epsilon, _row_sums(g, weights))
            weights = _divided(g, weights, totals)
        return chosen, nn.elementwise(g, "weights", lambda weight: weight * self.factor, weights)

    def _masked(self, g: Graph, scores: Buffer) -> Buffer:
        """The scores, with minus infinity outside the groups whose two best have the largest sums."""
        size = self.experts // self.groups

        def best_pair(token: Expr, group: Expr) -> Expr:
            def pair(i: Expr, j: Expr) -> Expr:
                return select(i < j, scores[token, group * size + i] + scores[token, group * size + j], -math.inf)

            return reduce(Op.MAX, size, lambda i: reduce(Op.MAX, size, lambda j: pair(i, j), "j"), "i")

        best = top_k(g, g.compute("groups", (scores.shape[0], self.groups), best_pair), self.chosen_groups)

        def masked(token: Expr, expert: Expr) -> Expr:
            is_kept = fold(operator.or_, (best[token, j].equals(expert // size) for j in range(self.chosen_groups)))
            return select(is_kept, scores[token, expert], -math.inf)

        return g.compute("masked", scores.shape, masked)


def _row_sums(g: Graph, x: Buffer) -> Buffer:
    return g.compute("total", x.shape[:1], lambda token: reduce(Op.ADD, x.shape[1], lambda j: x[token, j]))


def _divided(g: Graph, x: Buffer, totals: Buffer) -> Buffer:
    return g.compute("weights", x.shape, lambda token, j: x[token, j] / totals[token])
