"""Users' JSON schemas: their limits, and how they are narrowed before a model is held to one."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Final

from bitlathe.errors import BitlatheError

MOST_BYTES: Final = 100_000  # Of a schema, a regular expression or a list of choices.
MOST_DEPTH: Final = 48  # Of a schema's nested objects and lists.
_MOST_KEYS: Final = 1000  # Of one object. The time to compile its properties grows as their square.
_MOST_FOLLOWED: Final = 1000  # Levels, through references. llguidance recurses, with 4 kB of native stack for each.

_BY_NAME: Final = ("properties", "patternProperties", "$defs", "definitions")  # Their values' values are schemas.
_NESTED: Final = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_ALTERNATIVES: Final = {"anyOf", "oneOf", "$ref"}
_LEAP_YEAR: Final = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR: Final = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
# llguidance gives every February a 29th, and every minute a leap second, which parsers refuse.
_DAY: Final = f"(({_YEAR})-(0[^2]-..|1.-..|02-[01].|02-2[0-8])|({_LEAP_YEAR})-02-29)"
_PATTERNS: Final = {"date": f"^{_DAY}$", "date-time": f"^{_DAY}T..:..:[0-5]", "time": "^..:..:[0-5]"}


def check_schema(schema: Any, name: str) -> None:
    """Refuse at once one that is too deep or too large. Whether it is valid shows when it is compiled."""
    if not isinstance(schema, Mapping):
        raise BitlatheError(f'{name} is {schema!r:.80}. Use a JSON object, such as {{"type": "object"}}.')
    level: list[Any] = [schema]
    references, has_scopes = list[tuple[str, int]](), False
    for depth in range(MOST_DEPTH):
        objects = [each for each in level if isinstance(each, Mapping)]
        if any(len(each) > _MOST_KEYS for each in objects):
            raise BitlatheError(f"{name} has an object with over {_MOST_KEYS:,} keys. Make it smaller.")
        references += ((each["$ref"], depth) for each in objects if isinstance(each.get("$ref"), str))
        has_scopes |= depth > 0 and any(isinstance(each.get(key), str) for each in objects for key in ("$id", "id"))
        lists = (*(each.values() for each in objects), *(each for each in level if isinstance(each, list | tuple)))
        if len(level := [inner for each in lists for inner in each]) > MOST_BYTES:
            raise BitlatheError(f"{name} has over {MOST_BYTES:,} values. Make it smaller.")
    if any(isinstance(each, Mapping | list | tuple) for each in level):
        raise BitlatheError(f"{name} is nested more than {MOST_DEPTH} deep. Flatten it, or use $ref for recursion.")
    # A path enters each definition at most once. In another scope, the same reference may name another.
    if sum(depth for _, depth in (references if has_scopes else dict(references).items())) > _MOST_FOLLOWED:
        raise BitlatheError(f"{name} has references that may nest over {_MOST_FOLLOWED:,} deep. Use fewer definitions.")
    check_size(schema, name)


def check_size(value: Any, name: str) -> None:
    try:
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError) as error:
        raise BitlatheError(f"{name} is not JSON ({error}). Use only JSON's values.") from error
    if size > MOST_BYTES:
        raise BitlatheError(f"{name} has {size:,} bytes, but the limit is {MOST_BYTES:,}. Make it smaller.")


def narrowed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that allows less: only real dates, and only the properties that an object lists.

    A model that may add properties tends to go on adding them. Objects stay open where several schemas describe one.
    """
    nodes = [*_nodes(json.loads(json.dumps(schema)))]
    are_apart = not any("allOf" in node or ("properties" in node and _ALTERNATIVES & node.keys()) for node in nodes)
    for node in nodes:
        if isinstance(format := node.get("format"), str) and format in _PATTERNS:
            node.setdefault("pattern", _PATTERNS[format])
        listed, required = node.get("properties"), node.get("required", [])
        is_listed = isinstance(listed, dict) and isinstance(required, list) and all(str(k) in listed for k in required)
        if are_apart and listed and is_listed and "minProperties" not in node:
            node.setdefault("additionalProperties", False)
    return nodes[0]


def _nodes(value: Any) -> Iterator[dict[str, Any]]:
    """A schema, or each of a list of them, and all the schemas inside."""
    for node in (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)):
        yield node
        for key in node.keys() & _NESTED:
            yield from _nodes(node[key])
        for named in (node[key] for key in _BY_NAME if isinstance(node.get(key), dict)):
            yield from _nodes([*named.values()])
