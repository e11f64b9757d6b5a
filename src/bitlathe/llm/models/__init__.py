"""One file per architecture, named as in a checkpoint's `model_type`."""

from collections.abc import Callable
from pathlib import Path
from typing import Final, Protocol

from bitlathe.checkpoints.files import read_json
from bitlathe.ir.expr import Buffer
from bitlathe.llm.config import Config
from bitlathe.llm.models.llama import Llama
from bitlathe.llm.network import Geometry, Network


class Architecture(Protocol):
    geometry: Geometry

    def logits(self, net: Network) -> Buffer:
        """Add one step to the network's graph, and return the logits of its picked tokens."""


ARCHITECTURES: Final[dict[str, Callable[[Config], Architecture]]] = {"llama": Llama}


def read_architecture(folder: Path) -> Architecture:
    config = Config(folder / "config.json", read_json(folder / "config.json"))
    if config.values.get("model_type") is None:
        raise config.invalid("model_type", " or ".join(map(repr, ARCHITECTURES)))
    config.require("model_type", *ARCHITECTURES)
    config.require("quantization_config", None)
    return ARCHITECTURES[config.values["model_type"]](config)
