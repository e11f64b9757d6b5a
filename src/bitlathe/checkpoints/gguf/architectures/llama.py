"""Llama, Mistral, Mixtral, Ministral 3 and SmolLM3."""

from typing import Any, ClassVar, Final

from bitlathe.checkpoints.gguf.architectures.decoder import EXPERT_KEYS, EXPERTS, WINDOW_KEYS, Decoder
from bitlathe.checkpoints.gguf.translation import Names

_TEMPERATURE: Final = "attention.temperature_scale"
_ROPE_PATTERN: Final = "attention.rope_pattern"


class Llama(Decoder):
    """Mistral and Mixtral are converted to this architecture too. A window or experts tell them apart."""

    model_type = "llama"
    keys: ClassVar[Names] = {**Decoder.keys, **EXPERT_KEYS}
    other_keys = (*Decoder.other_keys, *WINDOW_KEYS)
    layer_names: ClassVar[Names] = {**Decoder.layer_names, **EXPERTS}
    interleaves_rope = True

    def derived(self) -> dict[str, Any]:
        values = super().derived() | self.windows() | {"mlp_bias": self.has("ffn_up.bias")}
        if self.settings.whole("expert_count", 0):
            return values | {"model_type": "mixtral", "num_experts_per_tok": self.settings.count("expert_used_count")}
        return values | ({"model_type": "mistral"} if values["sliding_window"] else {})


class Mistral3(Llama):
    """Mistral Small 3 or, if its queries grow with their position, Ministral 3."""

    other_keys = (*Llama.other_keys, _TEMPERATURE)

    def derived(self) -> dict[str, Any]:
        values = super().derived()
        if self.settings.values.get(_TEMPERATURE):
            self.settings.require("expert_count", 0)
            values["model_type"] = "ministral3"
            values["rope_parameters"]["llama_4_scaling_beta"] = self.settings.number(_TEMPERATURE)
        return values


class SmolLm3(Decoder):
    model_type = "smollm3"
    other_keys = (*Decoder.other_keys, *WINDOW_KEYS, _ROPE_PATTERN)
    interleaves_rope = True

    def derived(self) -> dict[str, Any]:
        values = {"no_rope_layers": [*map(int, self.pattern(_ROPE_PATTERN, 4))], "mlp_bias": self.has("ffn_up.bias")}
        return super().derived() | self.windows() | values | {"use_sliding_window": True}
