"""A model in any container, seen as a Hugging Face folder."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Final

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.files import parse_json
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.locks import cached_property

CONFIG: Final = "config.json"
GENERATION_CONFIG: Final = "generation_config.json"
TOKENIZER: Final = "tokenizer.json"
TOKENIZER_CONFIG: Final = "tokenizer_config.json"
SPECIAL_TOKENS: Final = "special_tokens_map.json"
CHAT_TEMPLATE: Final = "chat_template.jinja"
DESCRIPTION: Final = (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE)


class Checkpoint(ABC):
    """The files of `DESCRIPTION`, and the tensors. Each is read when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    @abstractmethod
    def has(self, file: str) -> bool: ...

    @abstractmethod
    def text(self, file: str) -> str: ...

    @abstractmethod
    def origin(self, file: str) -> str:
        """Where a file's text comes from, for error messages."""

    def settings(self, file: str, optional: bool = False) -> Config:
        """A JSON file. An optional one that is absent has no keys."""
        origin = self.origin(file)
        return Config(origin, {} if optional and not self.has(file) else parse_json(self.text(file), origin))

    def tokenizer_settings(self) -> Config:
        """As in transformers, the map of special tokens overrides an old config, and a newer one has no use for it."""
        settings = self.settings(TOKENIZER_CONFIG, optional=True)
        if "added_tokens_decoder" in settings:
            return settings
        return replace(settings, values={**settings.values, **self.settings(SPECIAL_TOKENS, optional=True).values})

    @cached_property
    def config(self) -> Config:
        return self.settings(CONFIG)

    @cached_property
    def tensors(self) -> Tensors:
        return self._open_tensors()

    @abstractmethod
    def _open_tensors(self) -> Tensors: ...
