"""GGUF's `llama` architecture in Hugging Face's terms: its config, its tensors' names, and its order of rows."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import numpy as np

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.file import File, Tensor
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array, Encoded, decode

_KEYS: Final = {
    "num_hidden_layers": "llama.block_count",
    "hidden_size": "llama.embedding_length",
    "intermediate_size": "llama.feed_forward_length",
    "num_attention_heads": "llama.attention.head_count",
    "num_key_value_heads": "llama.attention.head_count_kv",
    "head_dim": "llama.attention.key_length",
    "rms_norm_eps": "llama.attention.layer_norm_rms_epsilon",
    "max_position_embeddings": "llama.context_length",
    "rope_theta": "llama.rope.freq_base",
    "vocab_size": "llama.vocab_size",
}
_HEAD_SIZE_KEYS: Final = ("llama.attention.value_length", "llama.rope.dimension_count")
_ROPE_FACTOR_KEYS: Final = ("llama.rope.scaling.factor", "llama.rope.scale_linear")
_INERT_KEYS: Final = ("llama.rope.scaling.original_context_length", "llama.rope.scaling.finetuned")
_KNOWN_KEYS: Final = {*_KEYS.values(), *_HEAD_SIZE_KEYS, *_ROPE_FACTOR_KEYS, *_INERT_KEYS}
# Any other key of the architecture is refused, unless it has one of these values.
_IMPLEMENTED: Final[dict[str, tuple[Any, ...]]] = {
    "llama.rope.scaling.type": ("linear", "none"),
    "llama.attention.causal": (True,),
    "llama.expert_count": (0,),
    "llama.expert_used_count": (0,),
    "llama.pooling_type": (0,),
    "llama.tensor_data_layout": ("Meta AI original pth",),
}

_ROPE_DIVISORS: Final = "rope_freqs.weight"
_MODULES: Final = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES: Final = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class Llama:
    def __init__(self, file: File) -> None:
        self._file, metadata = file, file.metadata
        for key in metadata.values:
            if key.startswith("llama.") and key not in _KNOWN_KEYS:
                metadata.require(key, *_IMPLEMENTED.get(key, (None,)))
        width, heads = (metadata.count(_KEYS[key]) for key in ("hidden_size", "num_attention_heads"))
        self._head_size = metadata.count(_KEYS["head_dim"], width // heads)
        for key in _HEAD_SIZE_KEYS:
            metadata.require(key, self._head_size)

    def config(self) -> Config:
        metadata, tensors = self._file.metadata, self._file.tensors
        values: dict[str, Any] = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        if embedding := tensors.get("token_embd.weight"):
            values["vocab_size"] = embedding.shape[0]
        values |= {key: metadata.values[spelling] for key, spelling in _KEYS.items() if spelling in metadata}
        values |= {
            "rms_norm_eps": metadata.number(_KEYS["rms_norm_eps"]),  # Unlike config.json, GGUF gives it no default.
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_q.bias" in tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
            "rope_scaling": self._rope_scaling(),
        }
        return Config(metadata.source, values, lambda key: _KEYS.get(key, key))

    def tensors(self) -> Tensors:
        source, openers = self._file.metadata.source, dict[str, Callable[[], Stored]]()
        for name, tensor in self._file.tensors.items():
            if name == _ROPE_DIVISORS:
                continue
            if not (translated := _renamed(name, _MODULES, "blk", "model.layers", _LAYER_MODULES)):
                raise ModelError(f"{source} has the tensor {name}, which is not implemented. Use a model without it.")
            openers[translated] = partial(self._stored, name, tensor)
        return Tensors(openers, self._file.stamp, source, f"the metadata of {source}", _spelling)

    def _rope_scaling(self) -> dict[str, Any] | None:
        """Llama 3's scaling comes as its result, a divisor for each frequency."""
        metadata, tensor = self._file.metadata, self._file.tensors.get(_ROPE_DIVISORS)
        keys = [key for key in _ROPE_FACTOR_KEYS if metadata.values.get(key)]
        factor = metadata.number(keys[0]) if keys and metadata.values.get("llama.rope.scaling.type") != "none" else 1
        if tensor is None:
            return None if factor == 1 else {"rope_type": "linear", "factor": factor}
        if tensor.shape != (self._head_size // 2,):
            raise ModelError(f"{_ROPE_DIVISORS} in {metadata.source} does not fit the head size. Convert it again.")
        return {"rope_type": "divisors", "divisors": (decode(tensor.type.unpack(tensor.data))[0] * factor).tolist()}

    def _stored(self, name: str, tensor: Tensor) -> Stored:
        is_vector, is_rotated = len(tensor.shape) == 1, name.split(".")[-2] in ("attn_q", "attn_k")
        if (is_vector and tensor.type.values > 1) or (is_rotated and tensor.shape[0] % self._head_size):
            raise ModelError(
                f"{name} in {self._file.metadata.source} cannot be {tensor.type.name} of shape {tensor.shape}. "
                "Convert the model again."
            )
        entries = tensor.data.reshape(tensor.shape[0], -1)  # A matrix's rows, or a vector's values.

        def read(start: int, stop: int) -> Encoded:
            some = slice(None) if is_vector else slice(start, stop)
            data = entries[_halves(len(entries), self._head_size)[some] if is_rotated else some]
            return tensor.type.unpack(data.reshape(1, -1) if is_vector else data)

        return Stored(tensor.shape, tensor.type.format, read)


def _halves(rows: int, head_size: int) -> Array:
    """GGUF puts side by side the two rows that RoPE turns together. Hugging Face puts them half a head apart."""
    return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()


def _renamed(name: str, modules: dict[str, str], old: str, new: str, layer_modules: dict[str, str]) -> str | None:
    """Layer i's prefix goes from `old.i` to `new.i`, and modules go by the tables."""
    match = re.fullmatch(rf"(?:{old}\.([0-9]+)\.)?(.+)\.(weight|bias)", name)
    if not match:
        return None
    layer, module, kind = match.groups()
    prefix, table = ("", modules) if layer is None else (f"{new}.{layer}.", layer_modules)
    return f"{prefix}{table[module]}.{kind}" if module in table else None


def _spelling(name: str) -> str:
    modules, layer_modules = ({new: old for old, new in table.items()} for table in (_MODULES, _LAYER_MODULES))
    return _renamed(name, modules, "model.layers", "blk", layer_modules) or name
