"""A model's chat template, rendered as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Final, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bitlathe.checkpoints.checkpoint import CHAT_TEMPLATE, PROCESSOR_TEMPLATE, Checkpoint
from bitlathe.errors import BitlatheError, ModelError
from bitlathe.locks import cached_property

_NOT_GIVEN: Final = {"tools": None, "documents": None}  # To Jinja, a name that is undefined "is not none".
_REASONING_KEYS: Final = ("reasoning_content", "thinking", "reasoning")  # Templates read the first or the second.
_EXAMPLE: Final = '[{"role": "user", "content": "Hello"}]'


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise BitlatheError(f"messages must be a list of at least one message, such as {_EXAMPLE}.")
    return [_checked_message(index, message) for index, message in enumerate(messages)]


def _checked_message(index: int, message: Any) -> dict[str, Any]:
    """A message as transformers gives it to a template: with no null values, and its reasoning under both names."""
    given = {key: value for key, value in message.items() if value is not None} if isinstance(message, Mapping) else {}
    if isinstance(parts := given.get("content"), list | tuple):
        given["content"] = "".join(_text_of(index, part) for part in parts)
    if not all(isinstance(given.get(key), str) for key in ("role", "content")):
        raise BitlatheError(f"message {index} must have text for its role and its content, as in {_EXAMPLE}.")
    if reasoning := [given[key] for key in _REASONING_KEYS if key in given]:
        return {"thinking": reasoning[0], **given, "reasoning_content": reasoning[0]}
    return given


def _text_of(index: int, part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise BitlatheError(f"message {index} has a part of type {kind!r:.40}. Only text is implemented.")
    raise BitlatheError(f"message {index} must have text for its content, as in {_EXAMPLE}.")


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, named_tokens: Mapping[str, str]) -> None:
        self._model, self._tokens = checkpoint.path, named_tokens
        source = checkpoint.tokenizer_settings().values.get("chat_template")
        if checkpoint.has(CHAT_TEMPLATE):
            source = checkpoint.text(CHAT_TEMPLATE)
        elif isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next((entry.get("template") for entry in named), None)
        elif source is None:  # A model with a vision tower may keep it with its processor's files.
            source = checkpoint.settings(PROCESSOR_TEMPLATE, optional=True).values.get("chat_template")
        self._source = source if isinstance(source, str) else None

    @property
    def exists(self) -> bool:
        return self._source is not None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not self.exists:
            raise ModelError(f"{self._model} has no chat template. Use `generate`, or an instruction-tuned model.")
        try:
            given = {"messages": messages, "add_generation_prompt": True}
            return self._template.render({**self._tokens, **given, **_NOT_GIVEN})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ModelError(f"the chat template of {self._model} failed on these messages: {error}") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        extensions = loopcontrols, _GenerationTag
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self._source or "")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
