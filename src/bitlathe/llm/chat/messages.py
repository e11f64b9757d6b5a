"""A chat's messages, checked and put in the form that transformers gives a template."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, Final, TypeAlias

from bitlathe.errors import BitlatheError

Message: TypeAlias = dict[str, Any]

_REASONING_KEYS: Final = ("reasoning_content", "thinking", "reasoning")  # Templates read the first or the second.
_EXAMPLE: Final = '[{"role": "user", "content": "Hello"}]'
_CALL: Final = '{"id": "1", "function": {"name": "add", "arguments": {"a": 1}}}'
_ID_LENGTH: Final = 9  # Mistral's templates refuse any other, and anything but letters and digits.


def checked_messages(messages: Any) -> list[Message]:
    """Copies with no null values, in which a call's arguments are an object and a tool's result has its name."""
    if not isinstance(messages, list | tuple) or not messages:
        raise BitlatheError(f"messages must be a list of at least one message, such as {_EXAMPLE}.")
    checked, names = [_checked_message(index, message) for index, message in enumerate(messages)], dict[str, str]()
    for message in checked:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
    return checked


def short_id(name: object) -> str:
    text = str(name)
    is_short = re.fullmatch(f"[A-Za-z0-9]{{{_ID_LENGTH}}}", text)
    return text if is_short else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _checked_message(index: int, message: Any) -> Message:
    given = {key: value for key, value in message.items() if value is not None} if isinstance(message, Mapping) else {}
    if isinstance(parts := given.get("content"), list | tuple):
        given["content"] = "".join(_text_of(index, part) for part in parts)
    if calls := given.pop("tool_calls", None):
        calls = calls if isinstance(calls, list | tuple) else [None]
        given = {"content": "", **given, "tool_calls": [_checked_call(index, call) for call in calls]}
    if "tool_call_id" in given:
        given["tool_call_id"] = short_id(given["tool_call_id"])
    if not all(isinstance(given.get(key), str) for key in ("role", "content")):
        raise BitlatheError(f"message {index} must have text for its role and its content, as in {_EXAMPLE}.")
    if reasoning := [text for key in _REASONING_KEYS if (text := given.pop(key, None))]:
        return {**given, "thinking": reasoning[0], "reasoning_content": reasoning[0]}
    return given


def _text_of(index: int, part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise BitlatheError(f"message {index} has a part of type {kind!r:.40}. Only text is implemented.")
    raise BitlatheError(f"message {index} must have text for its content, as in {_EXAMPLE}.")


def _checked_call(index: int, call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **rest}}:
            arguments = rest.get("arguments") or {}
            try:
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            except (ValueError, RecursionError) as error:
                raise BitlatheError(f"a call in message {index} has arguments that are not JSON. Mend them.") from error
            if isinstance(arguments, Mapping):
                function = {"name": name, "arguments": arguments}
                return {"id": short_id(call.get("id")), "type": "function", "function": function}
    raise BitlatheError(f"the tool calls of message {index} must be a list of objects such as {_CALL}.")
