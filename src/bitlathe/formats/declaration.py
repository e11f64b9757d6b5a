"""A format as JSON, for saved models and for users to write by hand.

    {"element": [-1, -0.3, 0.3, 1], "group": 16, "scale": {"element": "uint6", "group": 8, "scale": "f16"}}

The keys are `Format`'s fields. An element is a name or a table's values, and a format's name can stand for a format.
"""

from typing import Any, Final

from bitlathe.errors import FormatError
from bitlathe.formats.elements import TABLES, Element, Table
from bitlathe.formats.format import PARTS, Format
from bitlathe.formats.names import parse_format

_KEYS: Final = ("element", "group", *PARTS)
_EXAMPLE: Final = '{"element": "int3", "group": 32, "scale": "f16"}'
_DEEPEST: Final = 8  # Far more than `Format` allows, and far less than the stack does.


def to_json(format: Format) -> dict[str, Any]:
    """A format's declaration, with tables and parts spelled out, so that it does not depend on built-in names."""
    element, group = format.element, format.group
    declaration: dict[str, Any] = {"element": list(element.values) if isinstance(element, Table) else str(element)}
    if group is not None:
        declaration["group"] = list(group) if isinstance(group, tuple) else group
    return declaration | {role: to_json(part) for role, part in format.parts.items()}


def from_json(value: object) -> Format:
    return _format(value, depth=0)


def _format(value: object, depth: int) -> Format:
    if isinstance(value, str):
        return parse_format(value)
    if not isinstance(value, dict) or "element" not in value or depth > _DEEPEST:
        raise FormatError(f"a format is {value!r:.80}. Use a name, or an object such as {_EXAMPLE}.")
    if unknown := [key for key in value if key not in _KEYS]:
        raise FormatError(f"a format has the key {unknown[0]!r:.40}. Its keys are {', '.join(_KEYS)}.")
    parts = {role: _format(value[role], depth + 1) for role in PARTS if value.get(role) is not None}
    return Format(_element(value["element"]), value.get("group"), **parts)


def _element(value: object) -> Element:
    if isinstance(value, list):
        return Table(value)
    if isinstance(value, str):
        format = Format(TABLES[value.lower()]) if value.lower() in TABLES else parse_format(value)
        if format == Format(format.element):
            return format.element
    raise FormatError(f'an element is {value!r:.80}. Use a name such as "int4" or "fp4_e2m1", or a list of values.')
