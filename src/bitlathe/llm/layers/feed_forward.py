"""The blocks that treat each token alone: dense perceptrons, and mixtures of experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TypeAlias

from bitlathe.checkpoints.config import Config
from bitlathe.graph.ops import nn
from bitlathe.ir.expr import Buffer, Expr, static
from bitlathe.ir.functions import gelu, gelu_tanh, nan_maximum, sigmoid, silu
from bitlathe.llm.experts import mixture
from bitlathe.llm.layers.basic import Block, unchanged
from bitlathe.llm.layers.routing import Router
from bitlathe.llm.network import Network

Activation: TypeAlias = Callable[[Expr], Expr]
Glu: TypeAlias = Callable[[Expr, Expr], Expr]  # A gated linear unit: a function of a gate and a value.

_ACTIVATIONS: Final[dict[str, Activation]] = {
    **dict.fromkeys(("silu", "swish"), silu),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), gelu_tanh),
    "gelu": gelu,
    "relu": lambda x: nan_maximum(x, 0),
}


def read_activation(config: Config, key: str, default: str) -> Activation:
    return _ACTIVATIONS[config.require(key, *dict.fromkeys((default, *_ACTIVATIONS)))]


@dataclass(frozen=True, slots=True)
class Mlp:
    """`down(activation(up(x)))`."""

    width: int
    activation: Activation
    has_bias: bool
    name: str
    parts: tuple[str, str]  # The names of up and down.

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        up, down = (f"{scope}.{self.name}.{part}" for part in self.parts)
        hidden = nn.elementwise(net.graph, "hidden", self.activation, net.linear(up, x, self.width, self.has_bias))
        return net.linear(down, hidden, static(x.shape[1]), self.has_bias)


@dataclass(frozen=True, slots=True)
class GatedMlp:
    """`down(glu(gate(x), up(x)))`."""

    width: int
    glu: Glu
    has_bias: bool = False
    name: str = "mlp"
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # The names of one matrix for gate and up, and of down, unless the checkpoint has the three `parts`.
    fused: tuple[str, str] | None = None

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        def linear(part: str, y: Buffer, outputs: int) -> Buffer:
            return net.linear(f"{scope}.{self.name}.{part}", y, outputs, self.has_bias)

        if self.fused and f"{scope}.{self.name}.{self.parts[0]}.weight" not in net.tensors:
            both, down = self.fused
            gate, up = net.split(linear(both, x, 2 * self.width), self.width, self.width)
        else:
            *each, down = self.parts
            gate, up = (linear(part, x, self.width) for part in each)
        return linear(down, nn.elementwise(net.graph, "hidden", self.glu, gate, up), static(x.shape[1]))


@dataclass(frozen=True, slots=True)
class Experts:
    """A weighted sum of the gated perceptrons that the router chooses for each token."""

    router: Router
    width: int  # Of each expert.
    glu: Glu
    has_bias: bool = False
    before: Block = unchanged  # On the experts' input, and not on the router's.

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        chosen, weights = self.router.route(net, f"{scope}.mlp.gate", x)
        name, x = f"{scope}.mlp.experts", self.before(net, scope, x)
        return mixture(net, name, x, chosen, weights, self.router.experts, self.width, self.glu, self.has_bias)


@dataclass(frozen=True, slots=True)
class Gated:
    """A block's result times a sigmoid of one score for each token, as some models weigh their shared expert."""

    block: Block
    name: str

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        g, y, score = net.graph, self.block(net, scope, x), net.scores(f"{scope}.{self.name}", x, 1)
        gate = g.compute("gate", x.shape[:1], lambda token: sigmoid(score[token, 0]))
        return g.compute("gated", y.shape, lambda token, i: y[token, i] * gate[token])
