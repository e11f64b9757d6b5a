"""A model's chat template, rendered as transformers does, in Jinja's sandbox."""

import json
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Any, Final, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bitlathe.checkpoints.checkpoint import CHAT_TEMPLATE, PROCESSOR_TEMPLATE, Checkpoint
from bitlathe.errors import BitlatheError, ModelError
from bitlathe.llm.chat.calls import call_format
from bitlathe.llm.chat.messages import Message, checked_messages
from bitlathe.llm.chat.tools import Tools
from bitlathe.locks import cached_property

EFFORTS: Final = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THINKING_SWITCHES: Final = ("enable_thinking", "thinking")  # The names by which templates turn reasoning on.

_RESERVED: Final = ("messages", "tools", "add_generation_prompt")
_INSTRUCTIONS: Final = """You can call these functions, one of which is described in JSON on each line:
{}

To call a function, reply in exactly this form:
{}"""


@dataclass(frozen=True, slots=True)
class ChatOptions:
    """All but the messages that decides a chat's prompt."""

    tools: Tools | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    continues: bool = True  # Whether a final message of the assistant's is continued, and not answered.

    @staticmethod
    def of(tools: Tools | None, variables: Any = None, effort: Any = None, continues: bool = True) -> "ChatOptions":
        """From `chat_template_kwargs` and `reasoning_effort`. The effort also sets the templates' usual switches."""
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping) or not all(isinstance(k, str) and k not in _RESERVED for k in variables):
            raise BitlatheError(
                f"chat_template_kwargs is {variables!r:.80}. Use a dictionary of names, without {', '.join(_RESERVED)}."
            )
        if effort is None:
            return ChatOptions(tools, variables, continues)
        if effort not in EFFORTS:
            raise BitlatheError(f"reasoning_effort is {effort!r:.40}. Use one of {', '.join(EFFORTS)}.")
        switches = dict.fromkeys(THINKING_SWITCHES, effort != "none")
        return ChatOptions(tools, {"reasoning_effort": effort, **switches, **variables}, continues)

    def continued(self, messages: Sequence[Message]) -> str | None:
        """The text that the reply goes on from, if any."""
        last = messages[-1]
        is_open = self.continues and last["role"] == "assistant" and "tool_calls" not in last
        return str(last["content"]) if is_open else None


PLAIN_CHAT: Final = ChatOptions()


class _Places(NamedTuple):
    """What a template has a place for."""

    system: bool
    tools: bool
    calls: bool
    results: bool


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
        self.exists, self.source = isinstance(source, str), source if isinstance(source, str) else ""
        self.calls = call_format(self.source)

    def render(self, messages: Sequence[Message], options: ChatOptions = PLAIN_CHAT) -> str:
        """The prompt for checked messages. What the template has no place for is written into their text."""
        if not self.exists:
            raise ModelError(f"{self._model} has no chat template. Use `generate`, or an instruction-tuned model.")
        tools = options.tools.definitions if options.tools else None
        if tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages, tools = self._adapted(messages, tools), tools if self._places.tools else None
        if (continued := options.continued(messages)) is None:
            return self._rendered(messages, tools, options.variables)
        end = str(uuid.uuid4().int)  # After it comes whatever the template closes a message with.
        marked = [*messages[:-1], {**messages[-1], "content": continued + end}]
        text, found, _ = self._rendered(marked, tools, {**options.variables, "add_generation_prompt": False}).partition(
            end
        )
        if not found:
            raise ModelError(f"the chat template of {self._model} drops the final message. End with the user's.")
        return text

    def _rendered(self, messages: Sequence[Message], tools: object, variables: Mapping[str, Any]) -> str:
        try:  # To Jinja, a name that is undefined "is not none", so `tools` and `documents` are always given.
            given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": True}
            return self._template.render({**self._tokens, **given, **variables})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ModelError(f"the chat template of {self._model} failed on these messages: {error}") from error

    def _adapted(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
        places, adapted = self._places, list[Message]()
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool" and not places.results):
            if is_result:
                results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
                adapted.append({"role": "user", "content": "\n".join(results)})
            else:
                adapted += (message if places.calls else self._with_calls_as_text(message) for message in run)
        if tools and not places.tools:
            lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            text = _INSTRUCTIONS.format(lines, self.calls.write([{"name": "NAME", "arguments": {"KEY": "VALUE"}}]))
            first = adapted[0]
            if first["role"] == "system":
                adapted[0] = {**first, "content": f"{first['content']}\n\n{text}"}
            elif places.system:
                adapted.insert(0, {"role": "system", "content": text})
            else:
                adapted[0] = {**first, "content": f"{text}\n\n{first['content']}"}
        return adapted

    def _with_calls_as_text(self, message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        text = "\n".join(filter(None, (message["content"], self.calls.write(call["function"] for call in calls))))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}

    @cached_property
    def _places(self) -> _Places:
        """Found by trying: a word that only one part of a chat has must show in the prompt."""

        def shows(word: str, *messages: Message, tools: object = None) -> bool:
            with suppress(ModelError):
                return word in self._rendered(checked_messages(messages), tools, {})
            return False

        schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
        tools = [{"type": "function", "function": {"name": "probe", "description": "Probes.", "parameters": schema}}]
        user, said = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
        call = {
            "role": "assistant",
            "tool_calls": [{"id": 1, "function": {"name": "probe", "arguments": {"key": "4711"}}}],
        }
        result = {"role": "tool", "tool_call_id": 1, "name": "probe", "content": "1147"}
        has_calls = shows("4711", user, call, result, tools=tools)
        return _Places(
            system=shows("1147", {"role": "system", "content": "1147"}, user),
            tools=shows("probe", user, tools=tools),
            calls=has_calls,
            # One that never mentions tools would show any role, though its model knows no such one.
            results="tool" in self.source and shows("1147", user, call if has_calls else said, result, tools=tools),
        )

    @cached_property
    def _template(self) -> jinja2.Template:
        extensions = loopcontrols, _GenerationTag
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self.source)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
