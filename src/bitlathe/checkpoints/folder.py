"""A Hugging Face folder: plain, quantised by another tool, or saved by Bitlathe."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Final

from bitlathe.checkpoints import layout
from bitlathe.checkpoints.byte_pairs import MERGES, VOCABULARY, byte_pair_tokenizer, has_byte_pairs
from bitlathe.checkpoints.checkpoint import CONFIG, DESCRIPTION, TOKENIZER, Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.experts import unfused, unstacked
from bitlathe.checkpoints.files import model_text, read_bytes, unreadable
from bitlathe.checkpoints.methods import METHODS, QUANTIZATION_KEYS, QuantMethod
from bitlathe.checkpoints.names import canonical_names
from bitlathe.checkpoints.shards import WIDE_FLOATS, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Openers, Tensors
from bitlathe.errors import ModelError
from bitlathe.locks import cached_property

GPTQ_CONFIG: Final = "quantize_config.json"

# Old checkpoints store RoPE's frequencies, which the config gives. The rest say how to round activations and the KV
# cache, which follow the user's choice of formats and not the checkpoint's.
_IGNORED: Final = {"inv_freq", "input_global_scale", "activation_scale"} | {
    f"{subject}_{part}" for subject in ("input", "output", "q", "k", "v", "kv") for part in ("scale", "zero_point")
}
_CAUSAL_MASKS: Final = (".attn.bias", ".attn.masked_bias")  # Old checkpoints of GPT-2 store these constants.
# GPT-2's Conv1D layers hold [inputs, outputs]. Whatever quantises one turns it round, as GGUF's converter does.
CONV1D: Final = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")


class Folder(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # The bytes are read now, so that a later change to the folder cannot mix two models. Parsing is the slow part.
        files = (*DESCRIPTION, GPTQ_CONFIG, *(() if (path / TOKENIZER).exists() else (VOCABULARY, MERGES)))
        self._contents = {file: read_bytes(path / file) for file in files if (path / file).exists()}

    def has(self, file: str) -> bool:
        return file in self._contents or self._is_derived(file)

    def text(self, file: str) -> str:
        if self._is_derived(file):
            return json.dumps(byte_pair_tokenizer(self))
        if file not in self._contents:
            raise unreadable(self.path / file, FileNotFoundError())
        return model_text(self._contents[file], self.path / file)

    def origin(self, file: str) -> str:
        return str(self.path / (MERGES if self._is_derived(file) else file))

    def _is_derived(self, file: str) -> bool:
        return file == TOKENIZER and file not in self._contents and has_byte_pairs(self)

    def method(self) -> QuantMethod | None:
        """How another tool quantised the weights, if one did. Only the config is read."""
        settings = self._quantization
        is_foreign = settings.values and settings.values != layout.QUANTIZATION_CONFIG
        return settings.choose("quant_method", METHODS)(settings) if is_foreign else None

    @cached_property
    def _quantization(self) -> Config:
        if key := next((key for key in QUANTIZATION_KEYS if key in self.config), None):
            return self.config.section(key)
        beside = self.settings(GPTQ_CONFIG, optional=True)
        return Config(beside.source, {"quant_method": "gptq", **beside.values}) if beside.values else beside

    def _open_tensors(self) -> Tensors:
        method, shards = self.method(), Shards(self.path)
        identity = json.dumps([[file.stamp for file in shards.files], self._quantization.values], sort_keys=True)
        if layout.VERSION_KEY in shards.metadata:
            return Tensors(layout.openers(shards), identity, str(self), self.origin(CONFIG))
        _rename(shards)
        model_type, origins = self.config.values.get("model_type"), shards.origins
        openers = _openers(shards, method, CONV1D if model_type == "gpt2" else ())
        openers = dict(unfused(openers, shards, is_interleaved=model_type == "gpt_oss"))

        def spell(name: str) -> str:
            origin = origins.get(name) or origins.get(re.sub(r"\.(gate|up)_proj\.", ".gate_up_proj.", name), name)
            return name if origin == name else f"{name} (stored in {origin})"

        return Tensors(openers, identity, str(self), self.origin(CONFIG), spell)


def _rename(shards: Shards) -> None:
    """Give the tensors their canonical names, with each expert's apart."""
    stored, shards.tensors, origins = shards.tensors, {}, shards.origins
    for old, new in canonical_names(stored).items():
        for name, raw in unstacked(new, stored[old]):
            if origins.setdefault(name, old) != old:
                raise ModelError(f"{shards.folder} has {name} twice, as {origins[name]} and {old}. Remove one.")
            shards.tensors[name] = raw


def _openers(shards: Shards, method: QuantMethod | None, transposed: tuple[str, ...]) -> Openers:
    """An opener per weight. A quantised layer's tensors make one; those that end in `transposed` are transposed."""

    def plain(name: str) -> Stored:
        raw = shards.get(name, WIDE_FLOATS)
        if raw.shape[1:-1] == (1,):  # A depthwise convolution's filters, as [channels, 1, taps].
            raw = replace(raw, shape=raw.shape[::2])
        return raw.transposed() if name.endswith(transposed) else raw.floats()

    floats, quantised = {}, {}
    for name in shards.tensors:
        part = next((part for part in method.parts if name.endswith(f".{part}")), None) if method else None
        if method and part:
            layer = name.removesuffix(f".{part}")
            quantised[f"{layer}.weight"] = partial(method.weight, shards, layer)
        elif name.rpartition(".")[2] not in _IGNORED and not name.endswith(_CAUSAL_MASKS):
            floats[name] = partial(plain, name)
    return floats | quantised
