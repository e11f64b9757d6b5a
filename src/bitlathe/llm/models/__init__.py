"""One file per architecture, named as in a checkpoint's `model_type`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final, Protocol

from bitlathe.checkpoints.checkpoint import Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.ir.expr import Buffer, Size
from bitlathe.llm.models.llama import Llama
from bitlathe.llm.network import Geometry, Network
from bitlathe.llm.precision import Precision
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


class Architecture(Protocol):
    geometry: Geometry

    def logits(self, net: Network) -> Buffer:
        """Add one step to the network's graph, and return the logits of its picked tokens."""


ARCHITECTURES: Final[dict[str, Callable[[Config], Architecture]]] = {"llama": Llama}


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    return checkpoint.config.choose("model_type", ARCHITECTURES)(checkpoint.config)


def build_network(
    architecture: Architecture,
    tensors: Tensors,
    precision: Precision,
    target: Cpu | Gpu,
    context: int | None = None,
    pages: int | Size | None = None,
) -> tuple[Network, Buffer]:
    """The graph of one step, and its logits. No weight is read. `context` may shorten the model's own."""
    geometry = replace(architecture.geometry, context=context or architecture.geometry.context)
    net = Network(geometry, tensors, precision, target, pages)
    logits = architecture.logits(net)
    precision.check_patterns([matrix.name for matrix in net.matrices])
    tensors.check_unused([buffer.name for buffer in net.matrices | net.vectors])
    return net, logits
