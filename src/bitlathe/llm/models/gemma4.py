"""Gemma 4: plain gains, normed values, wider global heads, shared caches, per-layer embeddings and experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Final

from bitlathe.checkpoints.config import Config
from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block, RmsNorm, chain, parallel, residual, unchanged, weighted
from bitlathe.llm.layers.feed_forward import Experts, GatedMlp
from bitlathe.llm.layers.per_layer import PerLayerEmbeddings
from bitlathe.llm.layers.routing import ScaledRouter
from bitlathe.llm.models.decoder import FULL, Layer
from bitlathe.llm.models.gemma import Gemma3

_PER_LAYER_KEYS: Final = ("head_dim", "num_key_value_heads")


class Gemma4(Gemma3):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma3.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }
    norm_offset = 0
    causal_settings = None, "vision"  # Only an image's tokens would see later ones.

    def ends(self) -> tuple[Block, Block]:
        on_embeddings, on_logits = super().ends()
        per_layer = self._per_layer()
        return chain(on_embeddings, per_layer.prepare if per_layer else unchanged), on_logits

    def layer(self, index: int) -> Layer:
        layer, per_layer = super().layer(index), self._per_layer()
        rest = chain(layer.rest, residual(per_layer.block(index)) if per_layer else unchanged, weighted("layer_scalar"))
        # A layer that writes no cache is needed only for the tokens whose logits are wanted.
        return Layer(None, chain(layer.mixing or unchanged, rest)) if self._shares(index) else replace(layer, rest=rest)

    def attention(self, index: int) -> Attention:
        attention = replace(super().attention(index), scale=1, on_values=RmsNorm(None, self.epsilon))
        if not self._shares(index):
            return replace(attention, values_are_keys=self._values_are_keys(index))
        alike = [at for at in range(index) if self.layer_types[at] == self.layer_type(index) and not self._shares(at)]
        if not alike or self.attention(alike[-1]).size != attention.size:
            raise self.config.invalid(
                "num_kv_shared_layers", "such that each has an earlier layer of its type to share"
            )
        return replace(attention, source=f"model.layers.{alike[-1]}")

    def layer_config(self, index: int) -> Config:
        config = self.config
        if "per_layer_config" in config.values:
            own = self._overrides(index)
            return own.inheriting(config, *config.values)
        if self.layer_type(index) != FULL:
            return config
        values = {"head_dim": config.count("global_head_dim", 512)}
        if self._values_are_keys(index) and "num_global_key_value_heads" in config:
            values["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return replace(config, values={**config.values, **values})

    def read_layer_types(self) -> list[str]:
        return [*super().read_layer_types()[:-1], FULL]  # As in transformers, whatever the config says of the last.

    def feed_forward(self, index: int) -> Block:
        config = self.config
        is_wide = config.flag("use_double_wide_mlp", False) and self._shares(index)
        width = config.count("intermediate_size") * (2 if is_wide else 1)
        dense = chain(self.norm("pre_feedforward_layernorm"), GatedMlp(width, self.glu))
        if not config.flag("enable_moe_block", False):
            return dense
        router = ScaledRouter(*self.count_experts("num_experts", "top_k_experts"), self.epsilon)
        before = self.norm("pre_feedforward_layernorm_2")
        experts = Experts(router, config.count("moe_intermediate_size"), self.glu, before=before)
        return parallel(
            chain(dense, self.norm("post_feedforward_layernorm_1")),
            chain(experts, self.norm("post_feedforward_layernorm_2")),
        )

    def _overrides(self, index: int) -> Config:
        """A layer's entry in `per_layer_config`, whose keys are indices that may be padded with zeros."""
        layers = self.config.section("per_layer_config")
        keys = {key.lstrip("0") or "0": key for key in layers.values}
        for stray in sorted(keys.keys() - map(str, range(self.depth))):
            layers.require(keys[stray], None)
        own = layers.section(keys.get(str(index), str(index)))
        for key in sorted(own.values.keys() - _PER_LAYER_KEYS):
            own.require(key, None, [])
        return own

    def _shares(self, index: int) -> bool:
        return index >= self.depth - self.config.whole("num_kv_shared_layers", 0)

    def _values_are_keys(self, index: int) -> bool:
        return self.config.flag("attention_k_eq_v", False) and self.layer_type(index) == FULL

    def _per_layer(self) -> PerLayerEmbeddings | None:
        config = self.config
        if not (size := config.whole("hidden_size_per_layer_input", 0)):
            return None
        if (rows := config.count("vocab_size_per_layer_input")) < config.count("vocab_size"):
            raise config.invalid("vocab_size_per_layer_input", "at least vocab_size")
        return PerLayerEmbeddings(rows, self.depth, size, self.activation, self.epsilon)


class Gemma4Unified(Gemma4):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
