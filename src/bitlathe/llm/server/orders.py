"""Reading the body of a request. A parameter is either honoured or refused, unless it could change nothing."""

import json
import sys
from dataclasses import dataclass
from typing import Any, Final

from bitlathe.llm.sampling import Sampling
from bitlathe.llm.server.refusal import Refusal

_MOST_STOPS: Final = 32
_MOST_LOGPROBS: Final = 20
_ROLES: Final = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_IGNORED: Final = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
# What clients send when they ask for nothing by it. So is null, for every parameter.
_NEUTRAL: Final[dict[str, tuple[Any, ...]]] = {
    "n": (1,),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "tools": ([],),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "annotations": ([],),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "include_obfuscation": (False,),
}


@dataclass(frozen=True, slots=True)
class Order:
    model: str | None
    is_chat: bool
    prompts: list[Any]  # Texts or lists of token ids; or for a chat, one list of messages.
    sampling: Sampling
    streams: bool
    streams_usage: bool


def read_order(body: bytes, is_chat: bool) -> Order:
    try:
        values = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not JSON that can be read ({error}). Mend it.", "invalid_json") from error
    fields = _Fields(values)
    model, prompts = fields.text("model"), [_messages(fields)] if is_chat else _prompts(fields)
    sampling, streams = _sampling(fields, is_chat), fields.flag("stream")
    options = _Fields(fields.take("stream_options", {}), "stream_options")
    order = Order(model, is_chat, prompts, sampling, streams, options.flag("include_usage"))
    options.finish()
    fields.finish()
    return order


class _Fields:
    """A JSON object, each of whose members is to be taken once."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise Refusal(f"{path or 'the body'} must be a JSON object.", "invalid_type", parameter=path or None)
        self._given, self._prefix = values, f"{path}." if path else ""
        self._left = {name: value for name, value in values.items() if value is not None}

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def text(self, name: str) -> str | None:
        if (value := self.take(name)) is None or isinstance(value, str):
            return value
        raise self.invalid(name, "a string")

    def flag(self, name: str) -> bool:
        if isinstance(value := self.take(name, False), bool):
            return value
        raise self.invalid(name, "true or false")

    def count(self, name: str, least: int = 0, most: int | None = None) -> int | None:
        if (value := self.take(name)) is None or (type(value) is int and least <= value <= (most or value)):
            return value
        raise self.invalid(name, f"a whole number from {least}{f' to {most}' if most else ''}")

    def number(self, name: str, default: float, most: float) -> float:
        if type(value := self.take(name, default)) in (int, float) and 0 <= value <= most:
            return float(value)
        raise self.invalid(name, f"a number from 0 to {most}")

    def invalid(self, name: str, wanted: str) -> Refusal:
        given, path = self._given.get(name), self._prefix + name
        shown = "missing" if given is None else type(given).__name__ if isinstance(given, dict | list) else repr(given)
        return Refusal(f"{path} is {shown:.60}. Use {wanted}.", "invalid_value", parameter=path)

    def finish(self) -> None:
        for name, value in self._left.items():
            if name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
                path = f"{self._prefix}{name:.60}"
                remedy = f"Leave it out, or use {json.dumps(_NEUTRAL[name][0])}" if name in _NEUTRAL else "Leave it out"
                raise Refusal(f"{path} is not supported. {remedy}.", "unsupported_parameter", parameter=path)


def _sampling(fields: _Fields, is_chat: bool) -> Sampling:
    """The defaults are OpenAI's."""
    limits = fields.count("max_completion_tokens"), fields.count("max_tokens"), sys.maxsize if is_chat else 16
    if not is_chat:
        logprobs = fields.count("logprobs", most=_MOST_LOGPROBS)
    elif fields.flag("logprobs"):
        logprobs = fields.count("top_logprobs", most=_MOST_LOGPROBS) or 0
    elif logprobs := fields.count("top_logprobs") or None:
        raise fields.invalid("top_logprobs", "it only with logprobs set to true")
    stop = fields.take("stop", [])
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list) or len(stop) > _MOST_STOPS or not all(isinstance(each, str) for each in stop):
        raise fields.invalid("stop", f"a string, or a list of at most {_MOST_STOPS}")
    seed = fields.count("seed", least=-(1 << 63))
    return Sampling(
        max_tokens=next(limit for limit in limits if limit is not None),
        temperature=fields.number("temperature", 1, most=2),
        top_k=max(fields.count("top_k", least=-1) or 0, 0),
        top_p=fields.number("top_p", 1, most=1) or sys.float_info.min,  # 0 keeps the likeliest token.
        seed=None if seed is None else seed % (1 << 64),
        ignore_eos=fields.flag("ignore_eos"),
        stop=tuple(filter(None, stop)),
        logprobs=logprobs,
    )


def _prompts(fields: _Fields) -> list[Any]:
    prompt = fields.take("prompt")
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    for each in prompts:
        if not (isinstance(each, str) or (isinstance(each, list) and all(map(_is_int64, each)))):
            raise fields.invalid("prompt", "a string or a list of token ids, or a list of those")
    return prompts


def _is_int64(value: Any) -> bool:
    return type(value) is int and value.bit_length() < 64


def _messages(fields: _Fields) -> list[dict[str, str]]:
    if not isinstance(messages := fields.take("messages"), list) or not messages:
        raise fields.invalid("messages", 'a list such as [{"role": "user", "content": "Hello"}]')
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(values: Any, path: str) -> dict[str, str]:
    fields = _Fields(values, path)
    role, content, name = fields.text("role"), fields.take("content"), fields.text("name")
    if role not in _ROLES:
        raise fields.invalid("role", f"one of {', '.join(_ROLES)}")
    fields.finish()
    if isinstance(content, list):
        content = "\n".join(_part(part, f"{path}.content[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str):
        raise fields.invalid("content", "a string, or a list of text parts")
    return {"role": _ROLES[role], "content": content} | ({"name": name} if name else {})


def _part(values: Any, path: str) -> str:
    fields = _Fields(values, path)
    if fields.text("type") != "text":
        raise fields.invalid("type", '"text", since the model reads nothing else')
    if (text := fields.text("text")) is None:
        raise fields.invalid("text", "a string")
    return text
