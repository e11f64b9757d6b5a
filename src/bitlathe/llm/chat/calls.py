"""How each family of models writes its tool calls. One declaration gives the writer, the reader and the grammar."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Final

from bitlathe.llm.chat.arguments import GEMMA, JSON, PYTHON, XML, Json, read_value
from bitlathe.llm.chat.tools import NAME, ToolCall, Tools
from bitlathe.llm.constraints import Grammar


@dataclass(frozen=True, slots=True)
class CallFormat:
    """`opening`, the calls with a `separator` between them, and `closing`. A call is its name and its arguments."""

    triggers: tuple[str, ...]  # Any of these starts the calls. What is written starts with the first.
    around: tuple[str, str, str]  # Before a call's name, after that, and after its arguments.
    head: str | None = None  # What is read up to the arguments, with {} for the name. None if a call is a JSON object.
    arguments: Json = JSON
    opening: str = ""
    separator: str | None = ""  # None if a reply holds only one call.
    closing: str = ""

    @property
    def spelled(self) -> str:
        """A text that holds all the markers that the reader needs to see."""
        example = self.write([{"name": "f", "arguments": {"key": "value"}}])
        return example + (self.head or "").replace("\\", "")

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        before, between, after = self.around
        texts = (f"{before}{call['name']}{between}{self.arguments.write(call['arguments'])}{after}" for call in calls)
        return self.opening + (self.separator or "").join(texts) + self.closing

    def read(self, text: str, tools: Tools) -> tuple[list[ToolCall], str]:
        """The whole calls of known tools that a text starts with, and any text that is left."""
        calls, end = list[ToolCall](), 0
        head = re.compile(self.head.replace("{}", f"({NAME})") if self.head else r"(?=\{)")
        with suppress(ValueError):
            while found := head.search(text, end):
                name, arguments, stop = self._call(text, found, tools)
                if not (isinstance(name, str) and name in tools.schemas and isinstance(arguments, dict)):
                    break
                calls, end = [*calls, ToolCall(name, arguments)], stop
        rest = text[end:]
        for marker in (self.around[2].removeprefix("}" * (not self.head)), self.closing) if calls else ():
            for piece in marker.split():
                rest = rest.lstrip().removeprefix(piece)
        return calls[: None if tools.is_parallel else 1], rest.strip() if calls else rest

    def _call(self, text: str, head: re.Match[str], tools: Tools) -> tuple[Any, Any, int]:
        if self.head:
            return head[1], *self.arguments.read(text, head.end(), tools.schemas.get(head[1], {}))
        call, end = read_value(text, head.end())
        arguments = call.get("arguments", call.get("parameters"))
        return call.get("name"), read_value(arguments, 0)[0] if isinstance(arguments, str) else arguments, end

    def rule(self, grammar: Grammar, tools: Tools, is_triggered: bool = False) -> str:
        """Calls that fit their schemas. If `is_triggered`, the first trigger has been read already."""
        before, between, after = self.around
        named = (
            f"{grammar.literal(name + between)} {self.arguments.rule(grammar, schema)} {grammar.literal(after)}"
            for name, schema in tools.schemas.items()
        )
        call = grammar.rule(*named)
        start = (self.opening + before).removeprefix(self.triggers[0] if is_triggered else "")
        has_more = tools.is_parallel and self.separator is not None
        more = f"({grammar.literal(f'{self.separator}{before}')} {call})*" if has_more else ""
        return f"{grammar.literal(start)} {call} {more} {grammar.literal(self.closing)}"


_OBJECT: Final = '{"name": "', '", "arguments": ', "}"
_BEGIN, _END, _SEPARATOR = (f"<\uff5ctool\u2581{word}\uff5c>" for word in ("call\u2581begin", "call\u2581end", "sep"))
_ALL_BEGIN, _ALL_END = (marker.replace("call", "calls") for marker in (_BEGIN, _END))
_DEEPSEEK: Final = CallFormat(
    (_ALL_BEGIN,),
    (_BEGIN, _SEPARATOR, _END),
    f"{_BEGIN}(?:function{_SEPARATOR})?{{}}(?:{_SEPARATOR}|\\s*```json)",
    opening=_ALL_BEGIN,
    closing=_ALL_END,
)
_HARMONY: Final = "<|channel|>commentary to="
_LFM: Final = "<|tool_call_start|>"
_MISTRAL: Final = "[TOOL_CALLS]"

# Qwen2 and Qwen3, Granite 4 and SmolLM3. Any model whose template shows no other is asked for this.
GENERIC: Final = CallFormat(
    ("<tool_call>",), (f"<tool_call>\n{_OBJECT[0]}", _OBJECT[1], "}\n</tool_call>"), separator="\n"
)
# By what reveals each in the source of a chat template. The first that does wins.
_FORMATS: Final = {
    "<parameter=": CallFormat(  # Qwen3-Coder and Qwen3.5.
        ("<tool_call>", "<function="),
        ("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"),
        "<function={}>",
        XML,
        separator="\n",
    ),
    "<|tool_call>": CallFormat(("<|tool_call>",), ("<|tool_call>call:", "", "<tool_call|>"), "call:{}", GEMMA),
    "<|channel|>": CallFormat(  # gpt-oss.
        (_HARMONY, f"</think>{_HARMONY}", "to=functions."),
        (f"{_HARMONY}functions.", " <|constrain|>json<|message|>", ""),
        r"to=functions\.{}[^{]*",
        separator=None,
    ),
    "[ARGS]": CallFormat((_MISTRAL,), (_MISTRAL, "[ARGS]", ""), r"\[TOOL_CALLS]{}(?:\[CALL_ID]\w*)?\[ARGS]"),
    _MISTRAL: CallFormat((_MISTRAL,), _OBJECT, opening=f"{_MISTRAL}[", separator=", ", closing="]"),
    "<|tool_call|>": CallFormat(("<|tool_call|>",), _OBJECT, opening="<|tool_call|>[", separator=", ", closing="]"),
    "List of tools: ": CallFormat((_LFM,), ("", "", ""), r"{}(?=\()", PYTHON, f"{_LFM}[", ", ", "]<|tool_call_end|>"),
    "ipython": CallFormat(  # Llama 3.
        ('{"name": "', '{"name":"', '{"type": "function"'), ('{"name": "', '", "parameters": ', "}"), separator=None
    ),
    "```json": replace(
        _DEEPSEEK, around=(f"{_BEGIN}function{_SEPARATOR}", "\n```json\n", f"\n```{_END}"), separator="\n"
    ),
    _ALL_BEGIN: _DEEPSEEK,
}


def call_format(template: str) -> CallFormat:
    """The format of calls that a chat template's source shows."""
    signs = (sign for sign in _FORMATS if sign in template and (sign != "```json" or _ALL_BEGIN in template))
    return _FORMATS.get(next(signs, ""), GENERIC)
