"""A format as JSON, for saved models and for users to write by hand.

    {"element": [-1, -0.3, 0.3, 1], "group": 16, "scale": {"element": "uint6", "group": 8, "scale": "f16"}}

The keys are `Format`'s fields. An element is a name, a table's values or an object, and a format's name can stand for
a format.
"""

from collections.abc import Callable
from typing import Any, Final

from bitlathe.errors import FormatError
from bitlathe.formats.built_in import ELEMENTS
from bitlathe.formats.codebooks import Codebook, Radix, Searched, Tables, Trellis
from bitlathe.formats.elements import Element, Table
from bitlathe.formats.format import PARTS, Format
from bitlathe.formats.functions import Function
from bitlathe.formats.names import parse_format

_KEYS: Final = ("element", "group", *PARTS, "rotation")
_EXAMPLE: Final = '{"element": "int3", "group": 32, "scale": "f16"}'
_DEEPEST: Final = 8  # Far more than `Format` allows, and far less than the stack does.
# The keys of each kind of element that is an object, and what makes it of their values.
_KINDS: Final[dict[tuple[str, ...], Callable[..., Element]]] = {
    ("radix",): Radix,
    ("tables",): Tables,
    ("codebook", "signs"): lambda vectors, signs: Codebook(vectors, signs=signs),
    ("trellis", "bits"): lambda window, bits: Trellis(_element(window, is_window=True), bits),
    ("function", "results", "bits"): Function.declared,
}


def to_json(format: Format) -> dict[str, Any]:
    """A format's declaration, with tables and parts spelled out, so that it does not depend on built-in names."""
    group, declaration = format.group, {"element": _element_json(format.element)}
    if group is not None:
        declaration["group"] = list(group) if isinstance(group, tuple) else group
    declaration |= {role: to_json(part) for role, part in format.parts.items()}
    return declaration | ({"rotation": format.rotation} if format.rotation else {})


def from_json(value: object) -> Format:
    return _format(value, depth=0)


def _element_json(element: Element) -> Any:
    if isinstance(element, Searched):
        return element.declaration() | {"digest": element.digest}
    if isinstance(element, Radix):
        return {"radix": list(element.values)}
    return list(element.values) if isinstance(element, Table) else str(element)


def _format(value: object, depth: int) -> Format:
    if isinstance(value, str):
        return parse_format(value)
    if not isinstance(value, dict) or "element" not in value or depth > _DEEPEST:
        raise FormatError(f"a format is {value!r:.80}. Use a name, or an object such as {_EXAMPLE}.")
    if unknown := [key for key in value if key not in _KEYS]:
        raise FormatError(f"a format has the key {unknown[0]!r:.40}. Its keys are {', '.join(_KEYS)}.")
    parts = {role: _format(value[role], depth + 1) for role in PARTS if value.get(role) is not None}
    return Format(_element(value["element"]), value.get("group"), rotation=value.get("rotation"), **parts)


def _element(value: object, is_window: bool = False) -> Element:
    if isinstance(value, list):
        return Table(value)
    if isinstance(value, dict) and not (is_window and "trellis" in value):
        return _from_object(value)
    if isinstance(value, str):
        format = Format(ELEMENTS[value.lower()]) if value.lower() in ELEMENTS else parse_format(value)
        if format == Format(format.element):
            return format.element
    raise FormatError(f'an element is {value!r:.80}. Use a name such as "int4" or "fp4_e2m1", or a list of values.')


def _from_object(value: dict[str, Any]) -> Element:
    keys = next((keys for keys in _KINDS if keys[0] in value), None)
    if keys is None or not value.keys() <= {*keys, "digest"}:
        kinds = "; ".join(", ".join(keys) for keys in _KINDS)
        raise FormatError(f"an element has the keys {[*value]!r:.80}. Use one of these sets: {kinds}.")
    element = _KINDS[keys](*map(value.get, keys))
    if isinstance(element, Searched) and value.get("digest", element.digest) != element.digest:
        raise FormatError(
            f"a {keys[0]} does not match its digest, so it is damaged. Get a whole copy, or if you changed it "
            'yourself, remove its "digest".'
        )
    return next((known for known in ELEMENTS.values() if known == element), element)
