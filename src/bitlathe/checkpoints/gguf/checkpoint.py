"""A GGUF model as the Hugging Face folder that it was converted from."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Final

from bitlathe.checkpoints.checkpoint import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Checkpoint,
)
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.architectures import translate
from bitlathe.checkpoints.gguf.parts import read_model
from bitlathe.checkpoints.gguf.tokenizer import Vocabulary
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.errors import ModelError
from bitlathe.locks import cached_property

_TEMPLATE_KEY: Final = "tokenizer.chat_template"
_SAMPLING: Final = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "repetition_window",
    **{key: key for key in ("top_k", "top_p", "min_p")},
}


class Gguf(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        file = read_model(path)
        metadata = file.metadata
        if metadata.values.get("general.architecture") == "clip":
            raise ModelError(f"{path} is a model's projector for images or sound. Name the language model's own file.")
        metadata.require("general.type", "model")
        self._translation = translate(file)
        vocabulary = Vocabulary(metadata.under("tokenizer.ggml."), metadata.text("general.architecture"))
        self._files: dict[str, Callable[[], str]] = {CONFIG: lambda: json.dumps(self.config.values, indent=2)}
        if vocabulary.exists:
            given = metadata.under("general.sampling.").values
            sampling = {name: given[key] for key, name in _SAMPLING.items() if isinstance(given.get(key), int | float)}
            self._files[GENERATION_CONFIG] = lambda: json.dumps({"eos_token_id": vocabulary.stop_tokens()} | sampling)
            self._files[TOKENIZER] = lambda: json.dumps(vocabulary.tokenizer())
            self._files[TOKENIZER_CONFIG] = lambda: json.dumps(vocabulary.tokenizer_config())
        if _TEMPLATE_KEY in metadata:
            self._files[CHAT_TEMPLATE] = lambda: metadata.text(_TEMPLATE_KEY).replace("\r\n", "\n")

    def has(self, file: str) -> bool:
        return file in self._files

    def text(self, file: str) -> str:
        if not self.has(file):
            raise ModelError(f"{self.origin(file)} is missing. Convert the model again, from a folder with {file}.")
        return self._files[file]()

    def origin(self, file: str) -> str:
        return f"the {Path(file).stem.replace('_', ' ')} in {self.path}"

    @cached_property
    def config(self) -> Config:
        return self._translation.config()

    def _open_tensors(self) -> Tensors:
        return self._translation.tensors()
