"""One file per architecture, named as in a checkpoint's `model_type`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final, Protocol

from bitlathe.checkpoints.checkpoint import Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.ir.expr import Buffer
from bitlathe.llm.models.gpt2 import Gpt2
from bitlathe.llm.models.llama import Llama
from bitlathe.llm.models.mistral import Mistral
from bitlathe.llm.models.qwen2 import Qwen2
from bitlathe.llm.models.qwen3 import Qwen3
from bitlathe.llm.network import Geometry, Network
from bitlathe.llm.precision import Precision
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


class Architecture(Protocol):
    geometry: Geometry

    def logits(self, net: Network) -> Buffer:
        """Add one step to the network's graph, and return the logits of its picked tokens."""


ARCHITECTURES: Final[dict[str, Callable[[Config], Architecture]]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": Gpt2,
}


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.config
    architecture = config.choose("model_type", ARCHITECTURES)
    config.require("is_causal", True)  # transformers honours these two in any model.
    config.require("per_layer_config", None, {})
    return architecture(config)


def build_network(
    architecture: Architecture,
    tensors: Tensors,
    precision: Precision,
    target: Cpu | Gpu,
    context: int | None = None,
) -> tuple[Network, Buffer]:
    """The graph of one step, and its logits. No weight is read. `context` may shorten the model's own."""
    geometry = replace(architecture.geometry, context=context or architecture.geometry.context)
    net = Network(geometry, tensors, precision, target)
    logits = architecture.logits(net)
    precision.check_patterns([matrix.name for matrix in net.matrices])
    tensors.check_unused([buffer.name for buffer in net.matrices | net.vectors])
    return net, logits
