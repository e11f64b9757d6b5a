"""GPT-2: learned positions, one projection for attention's three inputs, LayerNorm and GELU."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bitlathe.ir.expr import Buffer
from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block, LayerNorm, residual, within
from bitlathe.llm.layers.feed_forward import Activation, Mlp, read_activation
from bitlathe.llm.models.decoder import Family, Layer
from bitlathe.llm.network import WIDEST_HEAD, Network
from bitlathe.llm.precision import Role


class Gpt2(Family):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    spellings: ClassVar[Mapping[str, str]] = {
        "num_hidden_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
    }

    def root(self, net: Network) -> str:
        return "" if "ln_f.weight" in net.tensors else "transformer"  # A model saved without its head has no prefix.

    def scope(self, net: Network, index: int) -> str:
        return within(self.root(net), f"h.{index}")

    def embed(self, net: Network) -> tuple[Buffer, Buffer]:
        tokens, positions = (within(self.root(net), f"{table}.weight") for table in ("wte", "wpe"))
        embedding, head = net.embeddings(tokens, "lm_head.weight", self.width, self.is_tied, Role.FRAGILE_HEAD)
        table = net.table(positions, self.context, self.width)
        return net.add(net.look_up(embedding, net.tokens), net.look_up(table, net.positions)), head

    def final_norm(self) -> Block:
        return self.norm("ln_f")

    def layer(self, index: int) -> Layer:
        mlp = Mlp(self.config.count("n_inner", 4 * self.width), self.activation, True, "mlp", ("c_fc", "c_proj"))
        return Layer(residual(self.norm("ln_1"), self.attention(index)), residual(self.norm("ln_2"), mlp))

    def norm(self, name: str) -> Block:
        return LayerNorm(name, self.epsilon)

    def read_activation(self) -> Activation:
        return read_activation(self.config, "activation_function", "gelu_new")

    def attention(self, index: int) -> Attention:
        config = self.layer_config(index)
        config.require("add_cross_attention", False)
        size, spare = divmod(self.width, heads := config.count("num_attention_heads"))
        if spare or size > WIDEST_HEAD:
            wanted = f"a divisor of the width, {self.width}, into heads of at most {WIDEST_HEAD}"
            raise config.invalid("num_attention_heads", wanted)
        scale = size**-0.5 if config.flag("scale_attn_weights", True) else 1
        scale /= index + 1 if config.flag("scale_attn_by_inverse_layer_idx", False) else 1
        plain = Attention(heads, heads, size, None, biased=("c_attn", "c_proj"), scale=scale)
        return replace(plain, name="attn", fused="c_attn", output="c_proj")
