"""One file per quantisation method of safetensors checkpoints, named as in a config's `quant_method`."""

from collections.abc import Callable
from typing import ClassVar, Final, Protocol

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.methods.awq import Awq
from bitlathe.checkpoints.methods.bitsandbytes import BitsAndBytes
from bitlathe.checkpoints.methods.compressed_tensors import CompressedTensors
from bitlathe.checkpoints.methods.fp8 import Fp8
from bitlathe.checkpoints.methods.gptq import Gptq
from bitlathe.checkpoints.methods.mxfp4 import Mxfp4
from bitlathe.checkpoints.shards import Shards
from bitlathe.checkpoints.stored import Stored

QUANTIZATION_KEYS: Final = ("quantization_config", "compression_config")  # The second is compressed-tensors' old one.


class QuantMethod(Protocol):
    parts: ClassVar[tuple[str, ...]]  # A layer with any tensor of these names is quantised.

    def weight(self, shards: Shards, layer: str) -> Stored: ...


METHODS: Final[dict[str, Callable[[Config], QuantMethod]]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
