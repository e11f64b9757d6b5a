"""The one decoder, which is assembled from blocks. As it stands it is Llama; a family overrides what differs."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Final, NamedTuple

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.arrays import concatenate
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.llm.layers.attention import PROJECTIONS, Attention
from bitlathe.llm.layers.basic import Block, RmsNorm, residual, unchanged
from bitlathe.llm.layers.feed_forward import Activation, GatedMlp, read_activation
from bitlathe.llm.network import WIDEST_HEAD, Geometry, Network
from bitlathe.llm.rope import ORIGINAL, Rope, read_rope, rope_settings

FULL: Final = "full_attention"
SLIDING: Final = "sliding_attention"
LINEAR: Final = "linear_attention"
_OLD_TYPES: Final = {"attention": FULL, "mamba": LINEAR}
_MOST_LAYERS: Final = 1024
_DEFAULTS: Final = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}


@dataclass(frozen=True, slots=True)
class Layer:
    mixing: Block | None  # Attention or a recurrence, which keeps values for later tokens.
    rest: Block  # What follows, which treats each token alone.


class HeadNames(NamedTuple):
    """The modules of a multi-token head."""

    layer: str
    on_embedding: str
    on_hidden: str
    projection: str  # Of those two norms' results, side by side.
    on_result: str


class Family:
    """A decoder-only model, as its config describes it. Reading a config checks it, and touches no tensor.

    `layer`, and the methods that it calls, each declare one part of the layer with that index.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}  # Those of transformers, for the keys that a config leaves out.
    spellings: ClassVar[Mapping[str, str]] = {}  # The family's own names for Llama's keys.
    other_mixers: ClassVar[tuple[str, ...]] = ()  # The entries of `layer_types` that are not attention.
    has_partial_rope: ClassVar[bool] = False
    may_have_head: ClassVar[bool] = False  # A multi-token head, whose layer has full attention.
    norm_offset: ClassVar[float] = 0  # A norm's gain is its weight plus this.

    def __init__(self, config: Config) -> None:
        usual = {**_DEFAULTS, **self.defaults}
        if "rope_parameters" not in config:  # Here, null does not mean none.
            config = replace(config, values={**config.values, "rope_parameters": usual.get("rope_parameters")})
        self.config = config = config.respelled(self.spellings).with_defaults(usual)
        config.require("is_causal", True)
        config.require("rope_interleaved", False)
        self.depth, self.width = config.count("num_hidden_layers"), config.count("hidden_size")
        if self.depth > _MOST_LAYERS:
            raise config.invalid("num_hidden_layers", f"at most {_MOST_LAYERS}")
        self.context = config.count("max_position_embeddings", usual["max_position_embeddings"])
        self.epsilon = config.number("rms_norm_eps", usual["rms_norm_eps"])
        self.activation = self.read_activation()
        self.is_tied = config.flag("tie_word_embeddings", usual.get("tie_word_embeddings", False))
        self._ropes: dict[tuple[str, int], Rope] = {}
        self.layer_types = self.read_layer_types()
        self.layers = [self.layer(index) for index in range(self.depth)]
        self.on_embeddings, self.on_logits = self.ends()
        ropes = tuple(self._ropes.values())
        context = min((rope.context for rope in ropes), default=self.context)
        self.geometry = Geometry(config.count("vocab_size"), context, ropes)

    def logits(self, net: Network) -> Buffer:
        """Add one step to the network's graph, and return the logits of its picked tokens."""
        extra = self.depth
        while self.may_have_head and f"model.layers.{extra}.eh_proj.weight" in net.tensors:  # Multi-token heads.
            net.tensors.waive(f"model.layers.{extra}.")
            extra += 1
        x, head = self.embed(net)
        x = self.on_embeddings(net, self.root(net), x)
        last = max(index for index, layer in enumerate(self.layers) if layer.mixing)
        for index, layer in enumerate(self.layers):
            x = layer.mixing(net, self.scope(net, index), x) if layer.mixing else x
            if index == last and not net.keeps_hidden:  # From here on, tokens no longer affect each other.
                x = nn.take_rows(net.graph, x, net.picks)
            x = layer.rest(net, self.scope(net, index), x)
        if net.keeps_hidden:
            net.hidden, x = self.final_norm()(net, self.root(net), x), nn.take_rows(net.graph, x, net.picks)
        return self.on_logits(net, "", net.project(self.final_norm()(net, self.root(net), x), head))

    def head_names(self, tensors: Tensors) -> HeadNames | None:
        """The modules of the checkpoint's multi-token head, if it has one. Of several, only the first is used."""
        layer = f"model.layers.{self.depth}"
        spellings = (
            HeadNames(layer, *(f"{layer}.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))),
            HeadNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
        )
        found = (names for names in spellings if all(f"{name}.weight" in tensors for name in names[1:]))
        return next(found, None) if self.may_have_head else None

    def head_logits(self, net: Network, names: HeadNames, hidden: Buffer) -> Buffer:
        """Add a step of the multi-token head, which takes each token with the `hidden` state that predicted it."""
        x, head = self.embed(net)
        both = [self.norm(names.on_embedding)(net, "", x), self.norm(names.on_hidden)(net, "", hidden)]
        x = net.linear(names.projection, concatenate(net.graph, both, 1), self.width, has_bias=False)
        layer = self.layer(self.depth)
        assert layer.mixing
        x = layer.rest(net, names.layer, nn.take_rows(net.graph, layer.mixing(net, names.layer, x), net.picks))
        net.hidden = self.norm(names.on_result)(net, "", x)
        return self.on_logits(net, "", net.project(net.hidden, head))

    def root(self, net: Network) -> str:
        """The scope of all but the output head."""
        return "model"

    def scope(self, net: Network, index: int) -> str:
        return f"model.layers.{index}"

    def embed(self, net: Network) -> tuple[Buffer, Buffer]:
        """The tokens' embeddings, and the output head."""
        embedding, head = net.embeddings("model.embed_tokens.weight", "lm_head.weight", self.width, self.is_tied)
        return net.look_up(embedding, net.tokens), head

    def ends(self) -> tuple[Block, Block]:
        """What is done to the embeddings, and to the logits."""
        return unchanged, unchanged

    def final_norm(self) -> Block:
        return self.norm("norm")

    def layer(self, index: int) -> Layer:
        return Layer(
            residual(self.norm("input_layernorm"), self.mixer(index)),
            residual(self.norm("post_attention_layernorm"), self.feed_forward(index)),
        )

    def norm(self, name: str) -> Block:
        return RmsNorm(name, self.epsilon, self.norm_offset)

    def mixer(self, index: int) -> Block:
        return self.attention(index)

    def attention(self, index: int) -> Attention:
        config = self.layer_config(index)
        heads = config.count("num_attention_heads")
        key_heads, size = config.count("num_key_value_heads", heads), config.count("head_dim", self.width // heads)
        if heads % key_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
        if size > WIDEST_HEAD:
            raise config.invalid("head_dim", f"at most {WIDEST_HEAD}")
        window = self.window() if self.layer_type(index) == SLIDING else None
        return Attention(heads, key_heads, size, self.rope(index, size), window, self.biased())

    def with_head_norms(self, attention: Attention, queries: str = "q_norm", keys: str = "k_norm") -> Attention:
        return replace(attention, on_queries=self.norm(queries), on_keys=self.norm(keys))

    def biased(self) -> Container[str]:
        """Attention's projections that have a bias."""
        return PROJECTIONS if self.config.flag("attention_bias", False) else ()

    def layer_config(self, index: int) -> Config:
        self.config.require("per_layer_config", None, {})
        return self.config

    def rope(self, index: int, size: int) -> Rope | None:
        if size % 2:
            raise self.layer_config(index).invalid("head_dim", "even")
        settings = self.rope_settings(index)
        if (key := (repr(settings.values), size)) not in self._ropes:
            self._ropes[key] = read_rope(settings, size, self.context, self.has_partial_rope)
        return self._ropes[key]

    def rope_settings(self, index: int) -> Config:
        settings = rope_settings(self.config)
        if ORIGINAL in settings:  # Where the two differ, transformers' versions disagree on which wins.
            self.config.require(ORIGINAL, settings.count(ORIGINAL))
        return settings

    def window(self) -> int | None:
        """The positions that a token sees in a sliding layer, if the model can have such layers."""
        return None

    def usual_layer_type(self, index: int) -> str:
        """A layer's type if the config does not list them."""
        return SLIDING if self.window() else FULL

    def layer_type(self, index: int) -> str:
        """A multi-token head's layer follows the last, and has full attention."""
        return self.layer_types[index] if index < self.depth else FULL

    def read_layer_types(self) -> list[str]:
        config, allowed = self.config, (FULL, *(SLIDING,) * bool(self.window()), *self.other_mixers)
        if "layer_types" not in config:
            return [each if each in allowed else FULL for each in map(self.usual_layer_type, range(self.depth))]
        types = [_OLD_TYPES.get(each, each) for each in config.items("layer_types", str, self.depth)]
        if not set(types) <= set(allowed):
            reason = "" if self.window() or SLIDING not in types else ", as no sliding window is in use"
            raise config.invalid("layer_types", f"{' or '.join(map(repr, allowed))} for each layer{reason}")
        return types

    def feed_forward(self, index: int) -> Block:
        return GatedMlp(self.config.count("intermediate_size"), self.glu)

    def read_activation(self) -> Activation:
        return read_activation(self.config, "hidden_act", "silu")

    def glu(self, gate: Expr, up: Expr) -> Expr:
        return self.activation(gate) * up

    def count_experts(self, experts: str, choices: str = "num_experts_per_tok") -> tuple[int, int]:
        """The experts of a layer and those of a token, from the settings with these names."""
        count = self.config.count(experts)
        if self.config.count(choices) > count:
            raise self.config.invalid(choices, f"at most the number of experts, {count}")
        return count, self.config.count(choices)
