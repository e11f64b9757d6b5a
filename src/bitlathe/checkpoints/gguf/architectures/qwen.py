"""Qwen2, Qwen3 and the text model of Qwen3-VL, and the hybrids Qwen3-Next and Qwen3.5."""

from collections.abc import Mapping
from typing import Any, ClassVar, Final

import numpy as np

from bitlathe.checkpoints.gguf.architectures.decoder import (
    EXPERT_WIDTH,
    EXPERTS,
    HEAD_NORMS,
    SHARED_WIDTH,
    WINDOW_KEYS,
    Decoder,
    perceptron,
)
from bitlathe.checkpoints.gguf.translation import MULTI_TOKEN_HEAD, Names, Step, cuts
from bitlathe.checkpoints.gguf.views import View
from bitlathe.locks import cached_property

_IMAGE_KEYS: Final = ("rope.dimension_sections", "n_deepstack_layers")  # They change nothing for text.
_RECURRENT: Final = "attention.recurrent_layers"
_EXPERT_KEYS: Final = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": EXPERT_WIDTH,
}


class Qwen2(Decoder):
    model_type = "qwen2"
    other_keys = (*Decoder.other_keys, *WINDOW_KEYS)

    def derived(self) -> dict[str, Any]:
        return super().derived() | self.windows() | {"use_sliding_window": True}


class Qwen3(Qwen2):
    model_type = "qwen3"
    other_keys = (*Qwen2.other_keys, *_IMAGE_KEYS)
    layer_names: ClassVar[Names] = {**Qwen2.layer_names, **HEAD_NORMS}


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    keys: ClassVar[Names] = {**Qwen3.keys, **_EXPERT_KEYS}
    layer_names: ClassVar[Names] = {**Qwen3.layer_names, **EXPERTS}

    def derived(self) -> dict[str, Any]:
        return super().derived() | {"norm_topk_prob": True}


class Qwen35(Decoder):
    """Each key head of a delta net serves several value heads, which the converter deals out in turns."""

    model_type = "qwen3_5_text"
    keys: ClassVar[Names] = {
        **Decoder.keys,
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    }
    other_keys = (*Decoder.other_keys, *_IMAGE_KEYS, _RECURRENT, "full_attention_interval", "ssm.inner_size")
    layer_names: ClassVar[Names] = {
        "post_attention_norm": "post_attention_layernorm",
        **Decoder.layer_names,
        **HEAD_NORMS,
        **MULTI_TOKEN_HEAD,
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
    has_partial_rope = folds_norm_offset = True
    deals_value_heads: ClassVar[bool] = True

    @cached_property
    def is_recurrent(self) -> list[bool]:
        return self.pattern(self.settings.either(_RECURRENT, "full_attention_interval"), 4)

    @cached_property
    def delta_net(self) -> tuple[int, int, int, int]:
        """The key heads, the value heads of each, and the sizes of the two kinds of head."""
        keys, values, width = (self.settings.count(f"ssm.{k}") for k in ("group_count", "time_step_rank", "inner_size"))
        if values % keys or width % values:
            raise self.settings.invalid("ssm.time_step_rank", f"a multiple of {keys} and a divisor of {width}")
        return keys, values // keys, self.settings.count("ssm.state_size"), width // values

    def derived(self) -> dict[str, Any]:
        types = ["linear_attention" if each else "full_attention" for each in self.is_recurrent]
        return super().derived() | {"layer_types": types, "linear_value_head_dim": self.delta_net[3]}

    def attention_widths(self, layer: int) -> tuple[int, int]:
        queries, keys = super().attention_widths(layer)
        return 2 * queries, keys  # Each query has a gate.

    def fused(self, module: str, layer: int) -> Mapping[str, Step]:
        heads, share, key_size, value_size = self.delta_net
        values = share * value_size
        match module:
            case "attn_qkv" if not self.is_recurrent[layer]:
                return self.attention_cuts(layer)
            case "attn_qkv_gate":
                return cuts((heads * (2 * key_size + values), heads * values), "attn_qkv", "attn_gate")
            case "ssm_beta_alpha":
                return cuts((heads * share, heads * share), "ssm_beta", "ssm_alpha")
            case "ssm_ba":  # This and the next hold each key head's rows together.
                return cuts((share, share), "ssm_beta", "ssm_alpha")
            case "ssm_in":
                sizes = key_size, key_size, values, values
                return {"attn_qkv": lambda x: x.segments(sizes, 0, 1, 2), "attn_gate": lambda x: x.segments(sizes, 3)}
        return super().fused(module, layer)

    def undo(self, name: str, view: View) -> View:
        heads, share, key_size, value_size = self.delta_net
        module = name.partition(".")[0]
        if module == "ssm_a":
            view = view.map(lambda rate: np.log(-rate))
        elif module == "ffn_gate_inp_shexp":  # llama.cpp's quantiser drops the axis of one row.
            view = view.reshaped(1, -1)
        match module if self.deals_value_heads and share > 1 else None:
            case "attn_qkv" | "ssm_conv1d":
                return view.swap_rows(share, heads, value_size, start=2 * heads * key_size)
            case "attn_gate":
                return view.swap_rows(share, heads, value_size)
            case "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt":
                return view.swap_rows(share, heads)
            case "ssm_out":
                return view.swap_columns(share, heads, value_size)
        return super().undo(name, view)


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    keys: ClassVar[Names] = {**Qwen35.keys, **_EXPERT_KEYS, "shared_expert_intermediate_size": SHARED_WIDTH}
    layer_names: ClassVar[Names] = {
        **Qwen35.layer_names,
        **EXPERTS,
        **perceptron("mlp.shared_expert", "_shexp"),
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }


class Qwen3Next(Qwen35Moe):
    """Its delta net's projections are given apart, as Qwen3.5 has them, since each may have its own block type."""

    model_type = "qwen3_next"
    deals_value_heads = False

    def derived(self) -> dict[str, Any]:
        return super().derived() | {"norm_topk_prob": True}
