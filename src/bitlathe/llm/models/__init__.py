"""The families of models, each a short declaration on the one decoder, by their names in a config's `model_type`."""

from dataclasses import replace
from typing import Final

from bitlathe.checkpoints.checkpoint import Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.ir.expr import Buffer
from bitlathe.llm.models.decoder import Family
from bitlathe.llm.models.deepseek import DeepseekV3
from bitlathe.llm.models.gemma import Gemma2, Gemma3
from bitlathe.llm.models.gemma4 import Gemma4, Gemma4Unified
from bitlathe.llm.models.gpt2 import Gpt2
from bitlathe.llm.models.gpt_oss import GptOss
from bitlathe.llm.models.granite import Granite, GraniteMoe, GraniteMoeHybrid, GraniteMoeShared
from bitlathe.llm.models.lfm import Lfm2, Lfm2Moe
from bitlathe.llm.models.llama import Llama, SmolLm3
from bitlathe.llm.models.mistral import Ministral3, Mistral, Mixtral
from bitlathe.llm.models.olmo import Olmo2
from bitlathe.llm.models.phi import Phi3
from bitlathe.llm.models.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3Vl, Qwen3VlMoe
from bitlathe.llm.models.qwen_next import Qwen3Next, Qwen35, Qwen35Moe
from bitlathe.llm.network import Network
from bitlathe.llm.precision import Precision
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

ARCHITECTURES: Final[dict[str, type[Family]]] = {
    "deepseek_v3": DeepseekV3,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteMoeHybrid,
    "granitemoeshared": GraniteMoeShared,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_vl_moe_text": Qwen3VlMoe,
    "qwen3_vl_text": Qwen3Vl,
    "smollm3": SmolLm3,
}
# The models that wrap a text model with towers for other media, and its type where its own config names none.
WRAPPERS: Final = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
_MEDIA: Final = ("image", "video", "audio")


def read_architecture(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    if config.choose("model_type", ARCHITECTURES | WRAPPERS) in WRAPPERS.values():
        config = _text_config(config)
    return config.choose("model_type", ARCHITECTURES)(config)


def _text_config(outer: Config) -> Config:
    config = outer.section("text_config").with_defaults({"model_type": outer.choose("model_type", WRAPPERS)})
    # Either config may tie the head. Every outer one but Qwen's does so by default.
    is_usual = not outer.text("model_type").startswith("qwen")
    is_tied = outer.flag("tie_word_embeddings", is_usual) or config.flag("tie_word_embeddings", False)
    return replace(config, values={**config.values, "tie_word_embeddings": is_tied})


def media_tokens(config: Config) -> dict[int, str]:
    """The tokens that hold the place of other media than text, each with the name of its medium."""
    keys = {medium: config.either(f"{medium}_token_id", f"{medium}_token_index") for medium in _MEDIA}
    return {config.whole(key): medium for medium, key in keys.items() if key in config and "text_config" in config}


def build_network(
    architecture: Family,
    tensors: Tensors,
    precision: Precision,
    target: Cpu | Gpu,
    context: int | None = None,
    keeps_hidden: bool = False,
) -> tuple[Network, Buffer]:
    """The graph of one step, and its logits. No weight is read. `context` may shorten the model's own."""
    geometry = replace(architecture.geometry, context=context or architecture.geometry.context)
    net = Network(geometry, tensors, precision, target)
    net.keeps_hidden = keeps_hidden
    logits = architecture.logits(net)
    precision.check_patterns([matrix.name for matrix in net.matrices])
    tensors.check_unused([buffer.name for buffer in net.matrices | net.vectors])
    return net, logits
