"""A model's chat template, rendered as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bitlathe.checkpoints.checkpoint import CHAT_TEMPLATE, SPECIAL_TOKENS, TOKENIZER_CONFIG, Checkpoint
from bitlathe.errors import BitlatheError, ModelError
from bitlathe.locks import cached_property


def checked_messages(messages: Any) -> Sequence[Mapping[str, Any]]:
    example = '[{"role": "user", "content": "Hello"}]'
    if not isinstance(messages, list | tuple) or not messages:
        raise BitlatheError(f"messages must be a list of at least one message, such as {example}.")
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in ("role", "content"))):
            raise BitlatheError(f"message {index} must have text for its role and its content, as in {example}.")
    return messages


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = checkpoint.path
        config = checkpoint.settings(TOKENIZER_CONFIG, optional=True).values
        source = config.get("chat_template")
        if checkpoint.has(CHAT_TEMPLATE):
            source = checkpoint.text(CHAT_TEMPLATE)
        elif isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next((entry.get("template") for entry in named), None)
        self._source = source if isinstance(source, str) else None
        tokens = {**checkpoint.settings(SPECIAL_TOKENS, optional=True).values, **config}
        self._tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in tokens.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

    @property
    def exists(self) -> bool:
        return self._source is not None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not self.exists:
            raise ModelError(f"{self._model} has no chat template. Use `generate`, or an instruction-tuned model.")
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, **self._tokens)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ModelError(f"the chat template of {self._model} failed on these messages: {error}") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self._source or "")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
