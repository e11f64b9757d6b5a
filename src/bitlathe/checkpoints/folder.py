"""A Hugging Face folder: plain, quantised by another tool, or saved by Bitlathe."""

import json
from functools import cached_property, partial
from typing import Final

from bitlathe.checkpoints import layout
from bitlathe.checkpoints.checkpoint import CONFIG, Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.files import read_text
from bitlathe.checkpoints.methods import QUANTIZATION_KEYS, Method, read_method
from bitlathe.checkpoints.shards import WIDE_FLOATS, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Openers, Tensors

GPTQ_CONFIG: Final = "quantize_config.json"

# Old checkpoints store RoPE's frequencies, which the config gives. The rest say how to round activations and the KV
# cache, which follow the user's choice of formats and not the checkpoint's.
_IGNORED: Final = {"inv_freq", "input_global_scale"} | {
    f"{subject}_{part}" for subject in ("input", "output", "q", "k", "v", "kv") for part in ("scale", "zero_point")
}


class Folder(Checkpoint):
    def has(self, file: str) -> bool:
        return (self.path / file).exists()

    def text(self, file: str) -> str:
        return read_text(self.path / file)

    def origin(self, file: str) -> str:
        return str(self.path / file)

    def method(self) -> Method | None:
        """How another tool quantised the weights, if one did. This reads none of them."""
        settings = self._quantization
        is_foreign = settings.values and settings.values != layout.QUANTIZATION_CONFIG
        return read_method(settings) if is_foreign else None

    @cached_property
    def _quantization(self) -> Config:
        if key := next((key for key in QUANTIZATION_KEYS if key in self.config), None):
            return self.config.section(key)
        beside = self.settings(GPTQ_CONFIG, optional=True)
        return Config(beside.source, {"quant_method": "gptq", **beside.values}) if beside.values else beside

    def _open_tensors(self) -> Tensors:
        method, shards = self.method(), Shards(self.path)
        openers = layout.openers(shards) if layout.VERSION_KEY in shards.metadata else _openers(shards, method)
        identity = json.dumps([shards.stamps, self._quantization.values], sort_keys=True)
        return Tensors(openers, identity, str(self), self.origin(CONFIG))


def _openers(shards: Shards, method: Method | None) -> Openers:
    """The tensors of a quantised layer make one weight. Any other tensor is plain."""

    def plain(name: str) -> Stored:
        return shards.get(name, WIDE_FLOATS).floats()

    floats, quantised = {}, {}
    for name in shards.tensors:
        part = next((part for part in method.parts if name.endswith(f".{part}")), None) if method else None
        if method and part:
            layer = name.removesuffix(f".{part}")
            quantised[f"{layer}.weight"] = partial(method.weight, shards, layer)
        elif name.rpartition(".")[2] not in _IGNORED:
            floats[name] = partial(plain, name)
    return floats | quantised
