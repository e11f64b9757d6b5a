"""The tools that a chat offers, and a call of one."""

import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from bitlathe.errors import BitlatheError
from bitlathe.llm.chat.messages import short_id
from bitlathe.llm.schemas import check_schema

NAME: Final = r"[\w.-]{1,128}"

_EXAMPLE: Final = '{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}'
_NO_PARAMETERS: Final = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: short_id(uuid.uuid4()), compare=False)

    def as_json(self) -> dict[str, Any]:
        """As OpenAI writes it in a message."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Tools:
    definitions: list[dict[str, Any]]  # For the template.
    schemas: dict[str, Mapping[str, Any]]  # Of the arguments of those that may be called now.
    is_required: bool  # Whether the reply must be a call.
    is_strict: bool  # Whether even a call that the model volunteers must fit its schema.
    is_parallel: bool

    @staticmethod
    def of(tools: Any, choice: Any = None, parallel: bool = True) -> "Tools | None":
        """From `tools`, `tool_choice` and `parallel_tool_calls`, as OpenAI has them. None if nothing can be called."""
        if not isinstance(tools := tools or [], list | tuple):
            raise BitlatheError(f"tools is {tools!r:.80}. Use a list of objects such as {_EXAMPLE}.")
        functions = [_checked(index, tool) for index, tool in enumerate(tools)]
        schemas = {function["name"]: function["parameters"] for function in functions}
        if len(schemas) < len(functions):
            raise BitlatheError("two tools have the same name. Rename one.")
        mode, names = _chosen(choice or "auto", [*schemas])
        if unknown := [name for name in names if name not in schemas]:
            raise BitlatheError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools. Add it to them.")
        if not names and mode not in ("auto", "none"):
            raise BitlatheError("tool_choice requires a call, but there are no tools. Give some.")
        if not names or mode == "none":
            return None
        is_strict = any([function.pop("strict", None) for function in functions])  # noqa: C419
        definitions = [{"type": "function", "function": function} for function in functions]
        callable_ = {name: schemas[name] for name in names}
        return Tools(definitions, callable_, mode != "auto", is_strict, parallel and mode != "named")


def _checked(index: int, tool: Any) -> dict[str, Any]:
    """Templates count on a description and on parameters."""
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}} if re.fullmatch(NAME, name):
            parameters: Any = rest.get("parameters") or _NO_PARAMETERS
            check_schema(parameters, f"the schema of the tool {name}")
            description, parameters = rest.get("description") or "", {"type": "object", **parameters}
            return {"name": name, "description": description, "parameters": parameters, "strict": rest.get("strict")}
    raise BitlatheError(
        f"tool {index} must be a function whose name has only letters, digits and _.-, as in {_EXAMPLE}."
    )


def _chosen(choice: Any, names: list[str]) -> tuple[str, list[str]]:
    """The mode, and the names of the tools that it allows."""
    match choice:
        case "auto" | "required" | "none":
            return choice, names
        case {"type": "function", "function": {"name": str(name)}}:
            return "named", [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            return mode, [name for each in allowed for name in _chosen(each, [])[1]]
    named = '{"type": "function", "function": {"name": "add"}}'
    raise BitlatheError(f'tool_choice is {choice!r:.80}. Use "auto", "required", "none", or an object such as {named}.')
