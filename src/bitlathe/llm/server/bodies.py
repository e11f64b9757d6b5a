"""Reading a request's body. A parameter is either honoured or refused by name, unless it could change nothing."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Final, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from bitlathe.llm.server.errors import ApiError

Json: TypeAlias = dict[str, Any]
# A field's description finishes the sentence "Use ...". With `fail_fast`, a long list costs only its first error.
Text: TypeAlias = Annotated[str | None, Field(description="a string")]
String: TypeAlias = Annotated[str, Field(description="a string")]
Flag: TypeAlias = Annotated[bool, Field(description="true or false")]
Count: TypeAlias = Annotated[int | None, Field(ge=0, description="a whole number from 0")]
AnyObject: TypeAlias = Annotated[Json | None, Field(description="a JSON object")]
Objects: TypeAlias = Annotated[list[Json], Field(fail_fast=True, description="a list of JSON objects")]
TokenIds: TypeAlias = Annotated[list[Annotated[int, Field(gt=-(1 << 63), lt=1 << 63)]], Field(fail_fast=True)]

OR_TEXT_PART: Final = BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x)

_OURS: Final = ("unsupported_parameter", "invalid_value", "invalid_type")


class Object(BaseModel, strict=True):
    """A JSON object in a request. Null stands for any field's default."""

    ignored: ClassVar[frozenset[str]] = frozenset()  # The fields that cannot change a result.
    # The fields that are not implemented, each with the values that are accepted because they do nothing.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise _error("invalid_type", "must be a JSON object")
        given = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            if name not in cls.model_fields and name not in cls.ignored and value not in cls.neutral.get(name, ()):
                other = f", or use {json.dumps(cls.neutral[name][0])}" if name in cls.neutral else ""
                shown = name.encode(errors="replace").decode()[:60]
                raise _error("unsupported_parameter", f"is not supported. Leave it out{other}", shown)
        for name, field in cls.model_fields.items():
            if field.is_required() and name not in given:
                raise _error("invalid_value", f"is missing. Use {field.description}", name)
        return given

    @field_validator("*", mode="wrap")
    @classmethod
    def _say_what_to_use(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            if error.errors()[0]["type"] in _OURS:  # An inner object has said so already.
                raise
        shown = type(value).__name__ if isinstance(value, dict | list) else ascii(value)
        raise _error("invalid_value", f"is {shown:.60}. Use {cls.model_fields[info.field_name or ''].description}")


Body = TypeVar("Body", bound=Object)


def parse_body(body: bytes, kind: type[Body]) -> Body:
    try:
        return kind.model_validate(json.loads(body))
    except ValidationError as errors:
        error = errors.errors()[0]
        keys = (*error["loc"], *error["ctx"]["inner"])
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
        raise ApiError(
            f"{path or 'the body'} {error['ctx']['fault']}.", error["type"], parameter=path or None
        ) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not JSON that can be read ({error}). Mend it.", "invalid_json") from error


def invalid(name: str, fault: str) -> ApiError:
    return ApiError(f"{name} {fault}.", "invalid_value", parameter=name)


def _error(code: Any, fault: str, *inner: str) -> PydanticCustomError:
    return PydanticCustomError(code, "", {"fault": fault, "inner": inner})
