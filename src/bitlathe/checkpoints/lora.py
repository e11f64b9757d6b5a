"""A LoRA adapter, as PEFT saves it, merged into a model's tensors while they are read."""

import json
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

import numpy as np

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.folder import CONV1D
from bitlathe.checkpoints.names import canonical_names
from bitlathe.checkpoints.open_file import OpenFile
from bitlathe.checkpoints.shards import WIDE_FLOATS, Raw, read_header
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.format import BF16, F16, F32, Format
from bitlathe.quantisers.encoder import encode

_FOLLOWED: Final = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"}
# These say how the adapter was trained, or which tensors its file holds. `fan_in_fan_out` follows from the model.
_INERT: Final = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_bias", "ensure_weight_tying", "fan_in_fan_out", "lora_dropout", "init_lora_weights", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
_PLAIN_STARTS: Final = (True, False, "gaussian", "eva", "orthogonal")  # Others, such as PiSSA, change the base model.
# PEFT's wrappers give a layer's own tensors these prefixes. Of several, the last is the one that runs.
_WRAPPED: Final = ("original_module.", "base_layer.", "modules_to_save.", "")
_NAME: Final = re.compile(
    rf"(?:base_model\.model\.)?(?P<module>.+?)\.(?P<part>lora_.+|(?:{'|'.join(_WRAPPED)})(?:weight|bias))"
)
_FACTORS: Final = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
_HEAD: Final = "lm_head.weight"
_EMBEDDINGS: Final = ("model.embed_tokens.weight", "transformer.wte.weight", "wte.weight")


def check_settings(settings: Config) -> None:
    """Refuse any kind of adapter but plain LoRA. Each variant, such as DoRA, has a setting of its own."""
    settings.choose("peft_type", {"LORA": None})
    settings.require("init_lora_weights", *_PLAIN_STARTS)
    for key, value in settings.values.items():
        if value and key not in _FOLLOWED | _INERT:
            settings.require(key, None)


class Lora:
    def __init__(self, settings: Config, file: OpenFile) -> None:
        self.settings, self.file = settings, file
        self.modules: dict[str, dict[str, Raw]] = {}  # Each module's tensors, by the ends of their names.
        for name, raw in read_header(file)[1].items():
            if not (match := _NAME.fullmatch(name)) or raw.dtype not in WIDE_FLOATS or len(raw.shape) not in (1, 2):
                raise self.unknown(name)
            self.modules.setdefault(match["module"], {})[match["part"]] = raw
        names = canonical_names([f"{module}." for module in self.modules])
        self.names = {old[:-1]: new[:-1] for old, new in names.items()}  # The canonical one of each text module.
        self._patterns = {table: _compiled_keys(settings, table) for table in ("rank_pattern", "alpha_pattern")}

    def vocabulary(self) -> int | None:
        """The number of rows of the embedding, if the adapter has its own. Training may have added tokens."""
        embeddings = (self.modules[module] for module, name in self.names.items() if f"{name}.weight" in _EMBEDDINGS)
        return next((raw.shape[0] for parts in embeddings for part, raw in parts.items() if "lora_" not in part), None)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._setting(module, "rank_pattern", "r", Config.count)
        alpha = self._setting(module, "alpha_pattern", "lora_alpha", Config.number)
        return rank, alpha / (math.sqrt(rank) if self.settings.flag("use_rslora", False) else rank)

    def unknown(self, name: str) -> ModelError:
        return ModelError(
            f"{self.file.path} has the tensor {name:.200}, which is no part of a LoRA adapter for this model. "
            "Use the model that it was trained on, or merge it with PEFT."
        )

    def _setting(self, module: str, table: str, key: str, read: Callable[[Config, str, int | None], Any]) -> Any:
        """The value of the first pattern in `table` that matches the end of the module's name, or else of `key`."""
        found = next((text for text, pattern in self._patterns[table].items() if pattern.fullmatch(module)), None)
        return read(self.settings, key, 8) if found is None else read(self.settings.section(table), found, None)


def _compiled_keys(settings: Config, table: str) -> dict[str, re.Pattern[str]]:
    """The patterns of a table. It may have one for each module, which is more than `re` caches."""
    wanted = "an object whose keys are regular expressions"
    return {text: settings.regex(table, rf"(.*\.)?({text})", wanted) for text in settings.section(table).values}


class MergedTensors(Tensors):
    """A base model's tensors plus an adapter's. As in training, adapting a tied embedding or head unties them."""

    def __init__(self, base: Tensors, lora: Lora, is_tied: bool) -> None:
        self._lora = lora
        self._adapted: dict[str, Callable[[], Stored]] = {name: partial(base.open, name) for name in base.openers}
        self._is_gpt2 = any(name.endswith(".c_attn.weight") for name in self._adapted)
        # A GPT-2 that was saved without its head has no prefix.
        prefix = "transformer." if "wte.weight" in base else ""
        self._names = {module: name.removeprefix(prefix) for module, name in lora.names.items()}
        embedding = next((name for name in _EMBEDDINGS if name in base), _EMBEDDINGS[0])
        shared = [name for name in (embedding, _HEAD) if name in base]
        if is_tied and len(shared) == 1:
            self._untie(embedding, *shared)
        for module in self._names:
            self._adapt(module, lora.modules[module])
        identity = json.dumps([base.identity, lora.file.stamp, lora.settings.values])
        super().__init__(self._adapted, identity, f"{base.source} with {lora.file.path}", base.config, base.spell)

    def _untie(self, embedding: str, stored: str) -> None:
        changed = {f"{name}.weight": self._lora.modules[module] for module, name in self._names.items()}
        if changed.keys() & {embedding, _HEAD}:
            # A wrapped layer's own weight is still the shared one.
            wrapped = (changed.get(name, {}).get("base_layer.weight") for name in (embedding, _HEAD))
            opener = next((raw.floats for raw in wrapped if raw), self._adapted[stored])
            self._adapted[embedding] = self._adapted[_HEAD] = opener

    def _adapt(self, module: str, tensors: Mapping[str, Raw]) -> None:
        parts, layer = dict(tensors), self._names[module]
        for kind in ("weight", "bias"):  # Whole tensors: `modules_to_save`, trained biases and resized embeddings.
            for part in (prefix + kind for prefix in _WRAPPED):
                if (name := f"{layer}.{kind}") in self._adapted and (raw := parts.pop(part, None)):
                    is_transposed = self._is_gpt2 and name.endswith(CONV1D) and len(raw.shape) == 2
                    self._adapted[name] = raw.transposed if is_transposed else raw.floats
        for first, second in _FACTORS:
            if (name := f"{layer}.weight") in self._adapted and first in parts and second in parts:
                factors = parts.pop(first), parts.pop(second), "embedding" in first
                self._adapted[name] = partial(self._weight, self._adapted[name], module, *factors)
        if (name := f"{layer}.bias") in self._adapted and "lora_B.bias" in parts:
            self._adapted[name] = partial(self._bias, self._adapted[name], module, parts.pop("lora_B.bias"))
        if parts:
            raise self._lora.unknown(f"{module}.{min(parts)}")

    def _weight(self, open_base: Callable[[], Stored], module: str, a: Raw, b: Raw, is_embedding: bool) -> Stored:
        base, (rank, scale) = open_base(), self._lora.rank_and_scale(module)
        outputs, inputs = (base.shape[-1], base.shape[0]) if is_embedding else (base.shape[0], base.shape[-1])
        self._check_shapes(module, [a.shape, b.shape], [(rank, inputs), (outputs, rank)])

        def delta(rows: slice) -> Array:
            left, right = (a.read().T[rows], b.read().T) if is_embedding else (b.rows(rows), a.read())
            return np.asarray(left.astype(np.float32) @ right.astype(np.float32) * np.float32(scale))

        return _sum(base, delta, f"{module}.weight")

    def _bias(self, open_base: Callable[[], Stored], module: str, bias: Raw) -> Stored:
        base, (_, scale) = open_base(), self._lora.rank_and_scale(module)
        self._check_shapes(module, [bias.shape], [base.shape])
        return _sum(base, lambda rows: bias.read().astype(np.float32) * np.float32(scale), f"{module}.bias")

    def _check_shapes(self, module: str, found: list[tuple[int, ...]], needed: list[tuple[int, ...]]) -> None:
        if found != needed:
            raise ModelError(
                f"the tensors of {module} in {self._lora.file.path} have shapes {found}, but the model and the rank "
                f"in {self._lora.settings.source} imply {needed}. Use the model that the adapter was trained on."
            )


def _sum(base: Stored, delta: Callable[[slice], Array], name: str) -> Stored:
    """`base` plus `delta`, in the type of `base`. A quantised one becomes f16, as its own steps would lose the sum."""

    def read(format: Format, start: int, stop: int) -> Encoded:
        values = base.values(start, stop, name)
        if base.order:
            values = values[:, np.argsort(base.order())]
        with np.errstate(all="ignore"):  # `encode` refuses a sum that is not finite.
            return encode(values + delta(slice(start, stop)), format, name=name)

    format = base.format if base.format in (F32, BF16, F16) else F16
    return Stored(base.shape, format, partial(read, format), unrounded=Stored(base.shape, F32, partial(read, F32)))
