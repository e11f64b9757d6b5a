"""A GGUF model in Hugging Face's terms: its config, its tensors' names, and its order of rows."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

import numpy as np

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.architectures import ARCHITECTURES
from bitlathe.checkpoints.gguf.file import File, Tensor
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array, Encoded, decode

_HEAD_SIZE_KEYS: Final = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_ROPE_FACTOR_KEYS: Final = ("rope.scaling.factor", "rope.scale_linear")
_ORIGINAL_CONTEXT: Final = "rope.scaling.original_context_length"
_ROPE_KEYS: Final = (*_HEAD_SIZE_KEYS, *_ROPE_FACTOR_KEYS, _ORIGINAL_CONTEXT, "rope.scaling.finetuned")
# Any other key of the architecture is refused, unless it has one of these values.
_IMPLEMENTED: Final[dict[str, tuple[Any, ...]]] = {
    "rope.scaling.type": ("linear", "none"),
    "attention.causal": (True,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "pooling_type": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}
_ROPE_DIVISORS: Final = "rope_freqs.weight"


class Translation:
    def __init__(self, file: File) -> None:
        self._file, self._architecture = file, file.metadata.choose("general.architecture", ARCHITECTURES)
        self._name = file.metadata.text("general.architecture")
        self._settings = settings = file.metadata.under(f"{self._name}.")
        known = {*self._architecture.keys.values(), *(_ROPE_KEYS if self._architecture.has_rope else ())}
        for key in settings.values:
            if key not in known:
                settings.require(key, *_IMPLEMENTED.get(key, (None,)))
        self._heads = settings.count("attention.head_count")
        self._head_size = settings.count("attention.key_length", settings.count("embedding_length") // self._heads)
        for key in _HEAD_SIZE_KEYS:
            settings.require(key, self._head_size)

    def config(self) -> Config:
        architecture, settings, tensors = self._architecture, self._settings, self._file.tensors
        values: dict[str, Any] = {"architectures": [architecture.class_name], "model_type": self._name}
        if embedding := tensors.get("token_embd.weight"):
            values["vocab_size"] = embedding.shape[0]
        if architecture.has_rope:  # GGUF's defaults, which are not those of every config.json.
            values |= {"num_key_value_heads": self._heads, "head_dim": self._head_size}
            values["rope_scaling"] = self._rope_scaling()
        for key, spelling in architecture.keys.items():
            if spelling.endswith("epsilon"):  # Unlike config.json, GGUF gives it no default.
                values[key] = settings.number(spelling)
            elif spelling in settings:
                values[key] = settings.values[spelling]
        values["tie_word_embeddings"] = "output.weight" not in tensors
        values |= {flag: tensor in tensors for flag, tensor in architecture.flags.items()}
        spellings = {key: settings.spell(spelling) for key, spelling in architecture.keys.items()}
        return Config(settings.source, values, lambda key: spellings.get(key, key))

    def tensors(self) -> Tensors:
        architecture, source, openers = self._architecture, self._settings.source, dict[str, Callable[[], Stored]]()
        for name, tensor in self._file.tensors.items():
            if name == _ROPE_DIVISORS and architecture.has_rope:
                continue
            translated = _renamed(name, architecture.modules, "blk", architecture.layers, architecture.layer_modules)
            if not translated or (name == "output.bias" and "output.weight" not in self._file.tensors):
                raise ModelError(f"{source} has the tensor {name}, which is not implemented. Use a model without it.")
            openers[translated] = partial(self._stored, name, tensor)
        identity = " ".join(part.stamp for part in self._file.parts)
        return Tensors(openers, identity, source, f"the metadata of {source}", self._spelling)

    def _spelling(self, name: str) -> str:
        tables = self._architecture.modules, self._architecture.layer_modules
        modules, layer_modules = ({new: old for old, new in table.items()} for table in tables)
        return _renamed(name, modules, self._architecture.layers, "blk", layer_modules) or name

    def _rope_scaling(self) -> dict[str, Any] | None:
        """The config's `rope_scaling`. GGUF stores Llama 3's as its result, a divisor for each frequency."""
        settings, tensor = self._settings, self._file.tensors.get(_ROPE_DIVISORS)
        keys = [key for key in _ROPE_FACTOR_KEYS if settings.values.get(key)]
        factor = settings.number(keys[0]) if keys and settings.values.get("rope.scaling.type") != "none" else 1
        scaling: dict[str, Any] = {} if factor == 1 else {"factor": factor}
        if scaling and settings.values.get(_ORIGINAL_CONTEXT):
            scaling["original_max_position_embeddings"] = settings.count(_ORIGINAL_CONTEXT)
        if tensor is None:
            return {"rope_type": "linear", **scaling} if scaling else None
        if tensor.shape != (self._head_size // 2,):
            raise ModelError(f"{_ROPE_DIVISORS} in {settings.source} does not fit the head size. Convert it again.")
        divisors = decode(tensor.type.unpack(tensor.rows(0, 1)))[0] * factor
        return {"rope_type": "divisors", "divisors": divisors.tolist(), **scaling}

    def _stored(self, name: str, tensor: Tensor) -> Stored:
        is_vector, is_interleaved = len(tensor.shape) == 1, name.split(".")[-2] in self._architecture.interleaved
        if (is_vector and tensor.type.values > 1) or (is_interleaved and tensor.shape[0] % self._head_size):
            raise ModelError(
                f"{name} in {self._settings.source} cannot be {tensor.type.name} of shape {tensor.shape}. "
                "Convert the model again."
            )
        head = self._head_size

        def read(start: int, stop: int) -> Encoded:
            if not is_interleaved:
                return tensor.type.unpack(tensor.rows(start, stop))
            if is_vector:
                values = tensor.rows(0, 1).reshape(tensor.shape[0], -1)
                return tensor.type.unpack(values[_halves(len(values), head)].reshape(1, -1))
            first = start - start % head
            heads = tensor.rows(first, stop + -stop % head)
            return tensor.type.unpack(heads[_halves(len(heads), head)[start - first : stop - first]])

        return Stored(tensor.shape, tensor.type.format, read)


def _halves(rows: int, head_size: int) -> Array:
    """The row permutation from GGUF's interleaved RoPE pairs to Hugging Face's, which lie half a head apart."""
    return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()


def _renamed(name: str, modules: Mapping[str, str], old: str, new: str, layer_modules: Mapping[str, str]) -> str | None:
    """Translate a tensor's name: layer i's prefix from `old.i` to `new.i`, and its module by the tables."""
    match = re.fullmatch(rf"(?:{old}\.([0-9]+)\.)?(.+)\.(weight|bias)", name)
    if not match:
        return None
    layer, module, kind = match.groups()
    prefix, table = ("", modules) if layer is None else (f"{new}.{layer}.", layer_modules)
    return f"{prefix}{table[module]}.{kind}" if module in table else None
