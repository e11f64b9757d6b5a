"""A base model and a folder with a PEFT adapter, seen as the merged model."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Final

from bitlathe.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.files import parse_json, read_text
from bitlathe.checkpoints.folder import Folder
from bitlathe.checkpoints.lora import Lora, MergedTensors, check_settings
from bitlathe.checkpoints.open_file import OpenFile
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.errors import ModelError

ADAPTER_CONFIG: Final = "adapter_config.json"
ADAPTER_WEIGHTS: Final = "adapter_model.safetensors"


def has_adapter(folder: Path) -> bool:
    return any((folder / file).exists() for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))


def adapter_settings(folder: Path) -> Config:
    """Read an adapter's config, and refuse any kind but plain LoRA."""
    path = folder / ADAPTER_CONFIG
    check_settings(settings := Config(str(path), parse_json(read_text(path), path)))
    return settings


class Adapted(Checkpoint):
    """A base model with a LoRA adapter merged in. The adapter's tokenizer and generation config win, if it has them."""

    def __init__(self, folder: Path, settings: Config, base: Checkpoint) -> None:
        super().__init__(folder)
        if not (weights := folder / ADAPTER_WEIGHTS).is_file():
            raise ModelError(f"{weights} is missing. Download the whole adapter; its weights must be safetensors.")
        self.base, self._own, self._lora = base, Folder(folder), Lora(settings, OpenFile(weights))
        self.config = base.config
        if vocabulary := self._lora.vocabulary():
            resized: dict[str, object] = {"vocab_size": vocabulary}
            if "text_config" in base.config:
                resized = {"text_config": {**base.config.section("text_config").values, **resized}}
            self.config = replace(base.config, values={**base.config.values, **resized})

    def has(self, file: str) -> bool:
        return self._holder(file).has(file)

    def text(self, file: str) -> str:
        return json.dumps(self.config.values, indent=2) if file == CONFIG else self._holder(file).text(file)

    def origin(self, file: str) -> str:
        return self._holder(file).origin(file)

    def _holder(self, file: str) -> Checkpoint:
        """The checkpoint that supplies a file. A tokenizer's side files come from the same one as its config."""
        goes_with_config = file not in (GENERATION_CONFIG, TOKENIZER) and self._own.has(TOKENIZER_CONFIG)
        return self._own if file != CONFIG and (self._own.has(file) or goes_with_config) else self.base

    def _open_tensors(self) -> Tensors:
        # Families differ in their default, but a model that lacks a head can only run tied.
        is_tied = self.config.flag("tie_word_embeddings", True) or "text_config" in self.config
        return MergedTensors(self.base.tensors, self._lora, is_tied)
