"""DeepSeek-V3: latent attention, and after the first layers routed experts in groups, beside shared ones."""

from collections.abc import Mapping
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.llm.layers.basic import Block, parallel
from bitlathe.llm.layers.feed_forward import Experts, GatedMlp
from bitlathe.llm.layers.latent import LatentAttention
from bitlathe.llm.layers.routing import SigmoidRouter
from bitlathe.llm.models.decoder import Family
from bitlathe.llm.network import WIDEST_HEAD
from bitlathe.llm.rope import rope_kind, yarn_gain


class DeepseekV3(Family):
    defaults: ClassVar[Mapping[str, Any]] = {
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
    }
    may_have_head = True

    def mixer(self, index: int) -> Block:
        config, settings = self.layer_config(index), self.rope_settings(index)
        rank, rotary, plain = map(config.count, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"))
        if rotary % 2 or rank + rotary > WIDEST_HEAD:
            raise config.invalid("qk_rope_head_dim", f"even, and with kv_lora_rank at most {WIDEST_HEAD}")
        scale, rope = (plain + rotary) ** -0.5, self.rope(index, rotary)
        if settings.values.get("mscale_all_dim") and rope_kind(settings) != "default":
            scale *= yarn_gain(settings.number("factor"), settings.number("mscale_all_dim")) ** 2
        assert rope
        return LatentAttention(
            heads=config.count("num_attention_heads"),
            rank=rank,
            query_rank=config.optional("q_lora_rank", Config.count),
            plain_size=plain,
            value_size=config.count("v_head_dim"),
            rope=rope,
            is_interleaved=config.flag("rope_interleave", "rope_interleave" not in config.values),
            scale=scale,
            has_bias=config.flag("attention_bias", False),
        )

    def feed_forward(self, index: int) -> Block:
        config = self.config
        if index < config.whole("first_k_dense_replace"):
            return super().feed_forward(index)
        width, shared = config.count("moe_intermediate_size"), config.whole("n_shared_experts")
        routed = Experts(self._router(), width, self.glu)
        return parallel(routed, GatedMlp(shared * width, self.glu, name="mlp.shared_experts")) if shared else routed

    def _router(self) -> SigmoidRouter:
        config = self.config
        for key, value in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
            config.require(key, value)
        experts, choices = self.count_experts(config.either("num_local_experts", "n_routed_experts"))
        groups, chosen = config.count("n_group"), config.count("topk_group")
        if experts % groups or 2 * groups > experts:
            raise config.invalid("n_group", f"a divisor of the {experts} experts into groups of two or more")
        if chosen > groups or chosen * (experts // groups) < choices:
            raise config.invalid("topk_group", f"at most n_group, and enough groups to hold {choices} experts")
        is_normalised, factor = config.flag("norm_topk_prob", False), config.number("routed_scaling_factor", 2.5)
        return SigmoidRouter(experts, choices, groups, chosen, is_normalised, factor)
