"""One file per architecture, named as in a checkpoint's `model_type`."""

from collections.abc import Callable
from typing import Final, Protocol

from bitlathe.checkpoints.checkpoint import Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.ir.expr import Buffer
from bitlathe.llm.models.llama import Llama
from bitlathe.llm.network import Geometry, Network


class Architecture(Protocol):
    geometry: Geometry

    def logits(self, net: Network) -> Buffer:
        """Add one step to the network's graph, and return the logits of its picked tokens."""


ARCHITECTURES: Final[dict[str, Callable[[Config], Architecture]]] = {"llama": Llama}


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    return checkpoint.config.choose("model_type", ARCHITECTURES)(checkpoint.config)
