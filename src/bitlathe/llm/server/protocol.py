"""The body of a request. A parameter is either honoured or refused, unless it could change nothing."""

import json
import sys
from functools import reduce
from operator import getitem
from typing import Annotated, Any, Final, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from bitlathe.llm.sampling import Sampling
from bitlathe.llm.server.errors import ApiError

_IGNORED: Final = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
# What clients send when they ask for nothing by it. So is null, for every parameter.
_NEUTRAL: Final[dict[str, tuple[Any, ...]]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), (0,)),
    **dict.fromkeys(("echo", "store", "include_obfuscation"), (False,)),
    **dict.fromkeys(("tools", "tool_calls", "annotations"), ([],)),
    "logit_bias": ({},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}

# A field's description finishes the sentence "Use ...". With `fail_fast`, a long list costs only its first error.
_Text: TypeAlias = Annotated[str | None, Field(description="a string")]
_Flag: TypeAlias = Annotated[bool, Field(description="true or false")]
_Count: TypeAlias = Annotated[int | None, Field(ge=0, description="a whole number from 0")]
_Logprobs: TypeAlias = Annotated[int | None, Field(ge=0, le=20, description="a whole number from 0 to 20")]
_Role: TypeAlias = Literal["system", "developer", "user", "assistant"]
_Prompt: TypeAlias = str | Annotated[list[Annotated[int, Field(gt=-(1 << 63), lt=1 << 63)]], Field(fail_fast=True)]
# A lone item stands for a list of it.
_OR_TEXT: Final = BeforeValidator(lambda x: [x] if isinstance(x, str) else x)
_OR_PART: Final = BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x)
_OR_PROMPT: Final = BeforeValidator(lambda x: x if isinstance(x, list) and x and isinstance(x[0], str | list) else [x])


class _Object(BaseModel, strict=True):
    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_and_drop_null(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            if name not in cls.model_fields and name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
                raise PydanticCustomError(
                    "unsupported", "unsupported", {"name": name.encode(errors="replace").decode()}
                )
        return given


class _Part(BaseModel, strict=True):
    type: Literal["text"] = Field(description='"text", since the model reads nothing else')
    text: str = Field(description="a string")


class _Message(_Object):
    role: _Role = Field(description="one of system, developer, user, assistant")
    content: Annotated[list[_Part], _OR_PART] = Field(fail_fast=True, description="a string, or a list of text parts")
    name: _Text = None

    def for_template(self) -> dict[str, str]:
        role, content = self.role.replace("developer", "system"), "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class _StreamOptions(_Object):
    include_usage: _Flag = False


class _Request(_Object):
    """The parameters that completions and chats share, with OpenAI's defaults."""

    model: _Text = None
    max_completion_tokens: _Count = None
    max_tokens: _Count = None
    stop: Annotated[list[str], _OR_TEXT] = Field([], max_length=32, description="a string, or a list of at most 32")
    seed: int | None = Field(None, ge=-(1 << 63), description=f"a whole number from {-(1 << 63)}")
    temperature: float = Field(1.0, ge=0, le=2, description="a number from 0 to 2")
    top_k: int = Field(0, ge=-1, description="a whole number from -1")
    top_p: float = Field(1.0, ge=0, le=1, description="a number from 0 to 1")
    ignore_eos: _Flag = False
    stream: _Flag = False
    stream_options: _StreamOptions = _StreamOptions()

    def _sampling(self, usual_tokens: int, logprobs: int | None) -> Sampling:
        tokens = next(n for n in (self.max_completion_tokens, self.max_tokens, usual_tokens) if n is not None)
        top_k, top_p = max(self.top_k, 0), self.top_p or sys.float_info.min  # A top_p of 0 keeps the likeliest token.
        seed, stop = self.seed and self.seed % (1 << 64), tuple(filter(None, self.stop))
        return Sampling(tokens, self.temperature, top_k, top_p, seed, self.ignore_eos, stop, logprobs)


class CompletionRequest(_Request):
    prompt: Annotated[list[_Prompt], _OR_PROMPT] = Field(
        fail_fast=True, description="a string or a list of token ids, or a list of those"
    )
    logprobs: _Logprobs = None

    def sampling(self) -> Sampling:
        return self._sampling(16, self.logprobs)


class ChatRequest(_Request):
    messages: list[_Message] = Field(
        min_length=1, fail_fast=True, description='a list such as [{"role": "user", "content": "Hello"}]'
    )
    logprobs: _Flag = False
    top_logprobs: _Logprobs = None

    def sampling(self) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise _invalid("top_logprobs", self.top_logprobs, "it only with logprobs set to true")
        return self._sampling(sys.maxsize, (self.top_logprobs or 0) if self.logprobs else None)


ApiRequest: TypeAlias = CompletionRequest | ChatRequest


def parse_request(body: bytes, kind: type[ApiRequest]) -> ApiRequest:
    try:
        return kind.model_validate(values := json.loads(body))
    except ValidationError as error:
        raise _api_error(error.errors()[0], values, kind) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not JSON that can be read ({error}). Mend it.", "invalid_json") from error


def _api_error(error: ErrorDetails, values: Any, kind: type[ApiRequest]) -> ApiError:
    if error["type"] == "model_type":
        path = _path(*error["loc"])
        return ApiError(f"{path or 'the body'} must be a JSON object.", "invalid_type", parameter=path or None)
    if error["type"] == "unsupported":
        path = _path(*error["loc"], (key := error["ctx"]["name"])[:60])
        remedy = f"Leave it out, or use {json.dumps(_NEUTRAL[key][0])}" if key in _NEUTRAL else "Leave it out"
        return ApiError(f"{path} is not supported. {remedy}.", "unsupported_parameter", parameter=path)
    fields = _Part.model_fields | _Message.model_fields | _StreamOptions.model_fields | kind.model_fields
    *outer, name = error["loc"]
    while name not in fields:  # An item of a list is reported as the list.
        *outer, name = outer
    return _invalid(_path(*outer, name), reduce(getitem, outer, values).get(name), fields[str(name)].description)


def _invalid(path: str, given: Any, wanted: str | None) -> ApiError:
    shown = "missing" if given is None else type(given).__name__ if isinstance(given, dict | list) else repr(given)
    return ApiError(f"{path} is {shown:.60}. Use {wanted}.", "invalid_value", parameter=path)


def _path(*keys: int | str) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
