"""The translation of each GGUF architecture, by its name in `general.architecture`."""

from typing import Final

from bitlathe.checkpoints.gguf.architectures.deepseek import DeepSeek
from bitlathe.checkpoints.gguf.architectures.gemma import Gemma2, Gemma3, Gemma4
from bitlathe.checkpoints.gguf.architectures.granite import Granite
from bitlathe.checkpoints.gguf.architectures.lfm2 import Lfm2, Lfm2Moe
from bitlathe.checkpoints.gguf.architectures.llama import Llama, Mistral3, SmolLm3
from bitlathe.checkpoints.gguf.architectures.others import Gpt2, GptOss, Olmo2, Phi3
from bitlathe.checkpoints.gguf.architectures.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3Next, Qwen35, Qwen35Moe
from bitlathe.checkpoints.gguf.file import File
from bitlathe.checkpoints.gguf.translation import Translation

ARCHITECTURES: Final[dict[str, type[Translation]]] = {
    "deepseek2": DeepSeek,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gpt-oss": GptOss,
    "gpt2": Gpt2,
    "granite": Granite,
    "granitehybrid": Granite,
    "granitemoe": Granite,
    "lfm2": Lfm2,
    "lfm2moe": Lfm2Moe,
    "llama": Llama,
    "mistral3": Mistral3,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "qwen3moe": Qwen3Moe,
    "qwen3next": Qwen3Next,
    "qwen3vl": Qwen3,
    "qwen3vlmoe": Qwen3Moe,
    "smollm3": SmolLm3,
}


def translate(file: File) -> Translation:
    metadata = file.metadata
    rotations = metadata.under("prism.")  # The weights of such a file expect their inputs rotated.
    for key in rotations.values:
        rotations.require(key, None)
    architecture = metadata.choose("general.architecture", ARCHITECTURES)
    return architecture(file, metadata.under(f"{metadata.text('general.architecture')}."))
