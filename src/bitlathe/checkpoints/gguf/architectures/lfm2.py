"""LFM2, dense and with experts."""

from typing import Any, ClassVar

from bitlathe.checkpoints.gguf.architectures.decoder import EXPERT_WIDTH, EXPERTS, SIGMOID, Decoder
from bitlathe.checkpoints.gguf.translation import Names


class Lfm2(Decoder):
    model_type = "lfm2"
    keys: ClassVar[Names] = {
        **{key.removeprefix("rms_"): own for key, own in Decoder.keys.items()},
        "conv_L_cache": "shortconv.l_cache",
    }
    names: ClassVar[Names] = {
        **Decoder.names,
        **dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm"),
    }
    layer_names: ClassVar[Names] = {
        **Decoder.layer_names,
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
    }

    def derived(self) -> dict[str, Any]:
        values = {"conv_bias": self.has("shortconv.conv.bias"), "block_auto_adjust_ff_dim": False}
        return super().derived() | self.hybrid("conv") | values


class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"
    keys: ClassVar[Names] = {
        **Lfm2.keys,
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": EXPERT_WIDTH,
        "num_dense_layers": "leading_dense_block_count",
    }
    other_keys = (*Lfm2.other_keys, "expert_gating_func")
    layer_names: ClassVar[Names] = {
        **Lfm2.layer_names,
        **EXPERTS,
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    }

    def derived(self) -> dict[str, Any]:
        self.settings.require("expert_gating_func", SIGMOID)
        dense = self.settings.whole("leading_dense_block_count", 0)
        return super().derived() | {"num_dense_layers": dense, "use_expert_bias": self.has("exp_probs_b.bias")}
