"""What a block is, the ways to combine blocks, and norms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from bitlathe.graph.ops import nn
from bitlathe.ir.expr import Buffer
from bitlathe.ir.functions import tanh
from bitlathe.llm.network import Network

# From a row for each token to another. The text is the scope of its tensors' names, such as "model.layers.3".
Block: TypeAlias = Callable[[Network, str, Buffer], Buffer]


def unchanged(net: Network, scope: str, x: Buffer) -> Buffer:
    return x


def chain(*blocks: Block) -> Block:
    """Each block on the result of the one before."""
    return lambda net, scope, x: reduce(lambda y, block: block(net, scope, y), blocks, x)


def parallel(*blocks: Block) -> Block:
    """The sum of the blocks' results on one input."""
    return lambda net, scope, x: reduce(net.add, [block(net, scope, x) for block in blocks])


def residual(*blocks: Block) -> Block:
    """The input, plus the result of a chain of blocks."""
    return parallel(unchanged, chain(*blocks))


def scaled(factor: float) -> Block:
    return lambda net, _, x: x if factor == 1 else nn.elementwise(net.graph, "scaled", lambda y: y * factor, x)


def weighted(name: str) -> Block:
    """Times the one number in the tensor of that name."""

    def block(net: Network, scope: str, x: Buffer) -> Buffer:
        weight = net.vector(within(scope, name), 1)
        return nn.elementwise(net.graph, "weighted", lambda y: y * weight[0], x)

    return block


def softcapped(cap: float | None) -> Block:
    return lambda net, _, x: nn.elementwise(net.graph, "capped", lambda y: tanh(y * (1 / cap)) * cap, x) if cap else x


@dataclass(frozen=True, slots=True)
class RmsNorm:
    """RMSNorm along the last axis. Its gain is its weight plus `offset`. One with no name has no gain."""

    name: str | None
    epsilon: float
    offset: float = 0

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        return net.rms_norm(self.name and within(scope, self.name), x, self.epsilon, self.offset)


@dataclass(frozen=True, slots=True)
class LayerNorm:
    name: str
    epsilon: float

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        return net.layer_norm(within(scope, self.name), x, self.epsilon)


def within(scope: str, name: str) -> str:
    """A module's full name. The outermost scope is empty."""
    return f"{scope}.{name}" if scope else name
