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
PROCESSOR_TEMPLATE: Final = "chat_template.json"
ADDED_TOKENS: Final = "added_tokens.json"
DESCRIPTION: Final = (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    PROCESSOR_TEMPLATE,
)

EXTRA_TOKENS: Final = "extra_special_tokens"
GGUF_CLASS: Final = "GgufTokenizer"  # A tokenizer.json that was made from a GGUF file. No config changes it.
_PLAIN_CLASS: Final = "TokenizersBackend"
# The tokenizer's class for each `model_type`, where the config names none.
_USUAL_CLASSES: Final = {
    "gpt2": "GPT2Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}
# The class that is taken whatever the config names.
_FIXED_CLASSES: Final = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mistral", "mistral3", "ministral", "ministral3", "mixtral", "phi3", "olmo2"), _PLAIN_CLASS),
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"), _PLAIN_CLASS),
}


class Checkpoint(ABC):
    """A model's config and tokenizer files, as they were when it was opened, and its tensors. All are parsed lazily."""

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
        """Parse one of the model's JSON files. An optional one that is absent has no keys."""
        origin = self.origin(file)
        return Config(origin, {} if optional and not self.has(file) else parse_json(self.text(file), origin))

    def tokenizer_settings(self) -> Config:
        """The tokenizer's config. As in transformers, special_tokens_map.json overrides only an old one."""
        settings = self.settings(TOKENIZER_CONFIG, optional=True)
        if "additional_special_tokens" in settings and not settings.values.get(EXTRA_TOKENS):  # Its older name.
            settings = replace(
                settings, values={**settings.values, EXTRA_TOKENS: settings.values["additional_special_tokens"]}
            )
        if "added_tokens_decoder" in settings:
            return settings
        return replace(settings, values={**settings.values, **self.settings(SPECIAL_TOKENS, optional=True).values})

    def tokenizer_class(self) -> str:
        """The name of the class that transformers' `AutoTokenizer` would choose."""
        config = self.settings(CONFIG, optional=True)
        sources = (each for each in (self.tokenizer_settings(), config) if "tokenizer_class" in each)
        named = next((each.text("tokenizer_class").removesuffix("Fast") for each in sources), None)
        model_type = str(config.values.get("model_type"))
        if named == GGUF_CLASS:
            return GGUF_CLASS
        return _FIXED_CLASSES.get(model_type) or named or _USUAL_CLASSES.get(model_type, _PLAIN_CLASS)

    @cached_property
    def config(self) -> Config:
        return self.settings(CONFIG)

    @cached_property
    def tensors(self) -> Tensors:
        return self._open_tensors()

    @abstractmethod
    def _open_tensors(self) -> Tensors: ...
