"""Granite: dense, with experts, and with Mamba2 layers."""

from typing import Any, ClassVar

import numpy as np

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.architectures.decoder import EXPERT_KEYS, EXPERTS, SHARED_WIDTH, Decoder, perceptron
from bitlathe.checkpoints.gguf.file import File
from bitlathe.checkpoints.gguf.translation import Names
from bitlathe.checkpoints.gguf.views import View


class Granite(Decoder):
    """The converter may give a model any of three architectures, so the file's content decides its type."""

    model_type = "granite"
    keys: ClassVar[Names] = {
        **Decoder.keys,
        **EXPERT_KEYS,
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
        "shared_intermediate_size": SHARED_WIDTH,
        "mamba_d_conv": "ssm.conv_kernel",
        "mamba_d_state": "ssm.state_size",
        "mamba_n_groups": "ssm.group_count",
        "mamba_n_heads": "ssm.time_step_rank",
    }
    other_keys = (*Decoder.other_keys, "ssm.inner_size", "deepstack_mapping")
    layer_names: ClassVar[Names] = {
        **Decoder.layer_names,
        **EXPERTS,
        **perceptron("shared_mlp", "_shexp"),
        "ssm_in": "mamba.in_proj",
        "ssm_conv1d": "mamba.conv1d",
        "ssm_dt.bias": "mamba.dt_bias",
        "ssm_a": "mamba.A_log",
        "ssm_d": "mamba.D",
        "ssm_norm": "mamba.norm",
        "ssm_out": "mamba.out_proj",
    }
    interleaves_rope = True

    def __init__(self, file: File, settings: Config) -> None:
        super().__init__(file, settings)
        self._experts = settings.whole("expert_count", 0)
        self._rotates = settings.flag("rope.scaling.finetuned", True)  # llama.cpp uses this key as a switch.
        self._is_hybrid = self.has("ssm_in.weight") or not self._rotates or settings.whole(SHARED_WIDTH, 0) > 0

    def inner_names(self) -> Names:
        is_dense_hybrid = self._is_hybrid and not self._experts
        return {**self.layer_names, **perceptron("shared_mlp")} if is_dense_hybrid else self.layer_names

    def derived(self) -> dict[str, Any]:
        settings = self.settings
        values = super().derived() | self.hybrid("linear_attention")
        values["attention_multiplier"] = settings.number("attention.scale", self.head_size**-0.5)
        if not self._is_hybrid:
            return values | ({"model_type": "granitemoe"} if self._experts else {"mlp_bias": self.has("ffn_up.bias")})
        if self.has("ssm_in.weight"):
            inner, heads = settings.count("ssm.inner_size"), settings.count("ssm.time_step_rank")
            values |= {"mamba_expand": inner // self.width, "mamba_d_head": inner // heads}
            values |= {"mamba_conv_bias": self.has("ssm_conv1d.bias"), "mamba_proj_bias": self.has("ssm_in.bias")}
        usual_width = 0 if self._experts else settings.count("feed_forward_length")
        return values | {
            "model_type": "granitemoehybrid",
            "position_embedding_type": "rope" if self._rotates else "nope",
            "num_local_experts": self._experts,
            "shared_intermediate_size": settings.whole(SHARED_WIDTH, usual_width),
        }

    def undo(self, name: str, view: View) -> View:
        match name:
            case "ssm_a":
                return view.reshaped(-1).map(lambda rate: np.log(-rate))
            case "ssm_d" | "ssm_norm.weight":
                return view.reshaped(-1)
        return super().undo(name, view)
