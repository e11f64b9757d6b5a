"""DeepSeek-V3."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Final

import numpy as np

from bitlathe.checkpoints.assemble import assemble
from bitlathe.checkpoints.gguf.architectures.decoder import EXPERT_WIDTH, EXPERTS, SIGMOID, Decoder, perceptron
from bitlathe.checkpoints.gguf.rope import rope_parameters
from bitlathe.checkpoints.gguf.translation import MULTI_TOKEN_HEAD, Names
from bitlathe.checkpoints.gguf.views import View
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError, ModelError
from bitlathe.formats.codec import Array, decode
from bitlathe.formats.elements import Float
from bitlathe.formats.format import BF16, F16, F32

_SIZE_KEYS: Final = tuple(f"attention.{kind}_length{mla}" for kind in ("key", "value") for mla in ("", "_mla"))


class DeepSeek(Decoder):
    """Newer files have `kv_b_proj` as two tensors, and give the sizes of heads in keys that end in `_mla`."""

    model_type = "deepseek_v3"
    keys: ClassVar[Names] = {
        **Decoder.keys,
        "kv_lora_rank": "attention.kv_lora_rank",
        "q_lora_rank": "attention.q_lora_rank",
        "qk_rope_head_dim": "rope.dimension_count",
        "first_k_dense_replace": "leading_dense_block_count",
        "moe_intermediate_size": EXPERT_WIDTH,
        "n_routed_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "n_shared_experts": "expert_shared_count",
        "n_group": "expert_group_count",
        "topk_group": "expert_group_used_count",
        "routed_scaling_factor": "expert_weights_scale",
        "norm_topk_prob": "expert_weights_norm",
    }
    other_keys = (*Decoder.other_keys, *_SIZE_KEYS, "expert_gating_func")
    layer_names: ClassVar[Names] = {
        **Decoder.layer_names,
        **EXPERTS,
        **MULTI_TOKEN_HEAD,
        **perceptron("mlp.shared_experts", "_shexp"),
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
    }

    def derived(self) -> dict[str, Any]:
        settings = self.settings
        # V2 has this architecture too. Its router is a softmax, with no bias, and its files may lack the key.
        if self.has("ffn_gate_inp.weight") and not self.has("exp_probs_b.bias"):
            settings = settings.with_defaults({"expert_gating_func": 1})
        settings.require("expert_gating_func", SIGMOID)
        turned = settings.count("rope.dimension_count")
        rope = rope_parameters(settings, self.file.tensors, turned)
        if "mscale_all_dim" in rope:  # The converter stores a tenth of it, and the two are equal in DeepSeek's models.
            rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * rope["mscale_all_dim"])
        key_size, value_size = self._sizes()
        return {
            "rope_parameters": rope,
            "head_dim": turned,
            "qk_nope_head_dim": key_size,
            "v_head_dim": value_size,
            "num_key_value_heads": self.heads,
            "attention_bias": self.has("attn_kv_a_mqa.bias"),
            "q_lora_rank": settings.whole("attention.q_lora_rank", 0) or None,
            "first_k_dense_replace": settings.whole("leading_dense_block_count", 0),
            "n_group": settings.whole("expert_group_count", 0) or 1,
            "topk_group": settings.whole("expert_group_used_count", 0) or 1,
            "routed_scaling_factor": settings.values.get("expert_weights_scale") or 1,
            "norm_topk_prob": settings.flag("expert_weights_norm", False),
        }

    def _sizes(self) -> tuple[int, int]:
        """The part of a head's key that RoPE leaves alone, and a head's value."""
        settings = self.settings
        keys, values = (settings.count(settings.either(f"{key}_mla", key)) for key in _SIZE_KEYS[::2])
        return keys - settings.count("rope.dimension_count"), values

    def openers(self, own: str) -> Iterator[tuple[str, Callable[[], Stored]]]:
        stem, _, module = own.removesuffix(".weight").rpartition(".")
        halves = [f"{stem}.attn_{half}_b.weight" for half in "kv"]
        if own not in halves:
            yield from super().openers(own)
        elif missing := [each for each in halves if each not in self.file.tensors]:
            raise ModelError(f"{self.settings.source} has no tensor {missing[0]}. Download or convert the model again.")
        elif module == "attn_k_b":
            for name, _opener in super().openers(f"{stem}.attn_kv_b.weight"):
                yield name, partial(self._joined, *halves)

    def _joined(self, *halves: str) -> Stored:
        """`kv_b_proj`, as floats: the keys' half is stored transposed, so its blocks would run down the columns."""
        keys, values = (View.of(self.file.tensors[each]) for each in halves)
        (key_size, value_size), rank = self._sizes(), self.settings.count("attention.kv_lora_rank")
        if (keys.shape, values.shape) != (wanted := ((self.heads, rank, key_size), (self.heads, value_size, rank))):
            raise FormatError(f"{' and '.join(halves)} must have the shapes {wanted}. Convert the model again.")
        size, formats = key_size + value_size, {each.tensor.type.format for each in (keys, values)}
        # The engine would hold a quantised one in f16 too.
        element = (BF16 if formats == {BF16} else F32 if formats & {F32, BF16} else F16).element
        assert isinstance(element, Float)

        def head(index: int) -> Array:
            transposed, value = (decode(each.at(index).stored().read(0, each.shape[1])) for each in (keys, values))
            return np.vstack([transposed.T, value])

        def rows(some: slice) -> Array:
            whole_heads = np.vstack([head(index) for index in range(some.start // size, -(-some.stop // size))])
            with np.errstate(over="ignore"):  # What is not finite is refused when it is loaded.
                return whole_heads[some.start % size :][: some.stop - some.start].astype(element.numpy)

        return assemble((self.heads * size, rank), element, rows)
