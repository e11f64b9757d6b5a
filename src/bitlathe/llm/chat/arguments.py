"""The ways in which models write a call's arguments. Each can be written, read, and constrained to a schema."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

from bitlathe.errors import BitlatheError
from bitlathe.llm.constraints import Grammar

Schema: TypeAlias = Mapping[str, Any]

_LABELS: Final = {"title", "description", "default", "examples"}  # Keywords that constrain nothing.
_OF_OBJECTS: Final = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}
# For each type of value, a pattern of the schema types that it can stand for.
_KINDS: Final[dict[type, str]] = {
    **dict.fromkeys((int, float), "integer|number"),
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
_CONSTANTS: Final = {"True": "true", "False": "false", "None": "null"}
_TOKEN: Final = re.compile(
    r"""\s*+(?:(?P<sign>[][{}(),:=])|<\|"\|>(?P<raw>.*?)<\|"\|>|(?P<json>"(?:[^"\\]|\\.)*")|(?P<python>'(?:[^'\\]|\\.)*')"""
    r"""|(?P<key>[^][{}(),:=<"']++)(?=[:=])|(?P<word>[^][{}(),:=<"']++))""",
    re.DOTALL,
)
_PARAMETER: Final = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*</?(?:parameter=|function))", re.S
)


def read_value(text: str, start: int) -> tuple[Any, int]:
    """A value in JSON, or in Python's or Gemma's variants of it, and its end. Raises ValueError if there is none."""
    pieces, closers, end = list[str](), list[str](), start
    while closers or not pieces:
        if not (token := _TOKEN.match(text, end)):
            raise ValueError("the value is cut off")
        piece, end = token[token.lastgroup or 0], token.end()
        match token.lastgroup:
            case "sign" if piece in "[{(":  # Only the outermost parentheses hold named arguments.
                piece = "{" if piece == "{" or (piece == "(" and not closers) else "["
                closers.append("}" if piece == "{" else "]")
            case "sign" if piece in "]})" and closers:
                piece = closers.pop()
            case "raw":
                piece = json.dumps(piece)
            case "key":
                piece = json.dumps(piece.rstrip())
            case "python":
                with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
                    piece = json.dumps(ast.literal_eval(piece.replace("\n", r"\n")))
            case "sign" | "word":
                piece = _CONSTANTS.get(piece.rstrip(), piece.replace("=", ":"))
        pieces.append(piece)
    try:
        return json.loads(" ".join(pieces), strict=False, parse_constant=_finite, parse_float=_finite), end
    except RecursionError as error:
        raise ValueError("the value is too deep") from error


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("JSON has no such number")
    return number


@dataclass(frozen=True, slots=True)
class Json:
    def write(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        return read_value(text, start)

    def rule(self, grammar: Grammar, schema: Schema) -> str:
        return grammar.json(schema)


@dataclass(frozen=True, slots=True)
class Keyed(Json):
    """Each argument after its name. Values are JSON, but with `quotes` a string that can be any text is written raw."""

    opening: str
    around_key: tuple[str, str]
    after_value: str
    separator: str
    closing: str
    quotes: tuple[str, str] | None = None

    def write(self, arguments: Mapping[str, Any]) -> str:
        def written(value: Any) -> str:
            return value.join(self.quotes) if self.quotes and isinstance(value, str) else json.dumps(value)

        items = (key.join(self.around_key) + written(value) + self.after_value for key, value in arguments.items())
        return self.opening + self.separator.join(items) + self.closing

    def rule(self, grammar: Grammar, schema: Schema) -> str:
        """Properties come in order. `first` matches those from `key` on, and `later` the same after a separator."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        is_plain = (
            isinstance(properties, Mapping) and isinstance(required, list) and all(k in [*properties] for k in required)
        )
        if not is_plain or schema.keys() - _OF_OBJECTS - _LABELS:
            raise BitlatheError("this model names each argument of a call. Give a tool's schema only its properties.")
        definitions, first, later = {key: schema[key] for key in ("$defs", "definitions") if key in schema}, "", ""
        for key, own in reversed(properties.items()):
            name = grammar.choice([key.join(self.around_key)])
            item = grammar.rule(f"{name} {self._value(grammar, own if isinstance(own, Mapping) else {}, definitions)}")
            following = f"{grammar.literal(self.separator)} {item}"
            skipping = () if key in required else (first or '""',)
            first = grammar.rule(f"{item} {later}", *skipping)
            later = grammar.rule(f"{following} {later}" if key in required else f"({following})? {later}")
        return f"{grammar.literal(self.opening)} {first} {grammar.literal(self.closing)}"

    def _value(self, grammar: Grammar, schema: Schema, definitions: Schema) -> str:
        if self.quotes and _is_text(schema):
            return f"{grammar.literal(self.quotes[0])} {grammar.until(self.quotes[1] + self.after_value)}"
        if self.quotes and (texts := _texts(schema)):
            opening, closing = map(grammar.literal, (self.quotes[0], self.quotes[1] + self.after_value))
            return f"{opening} {grammar.choice(texts)} {closing}"
        return f"{grammar.json({**definitions, **schema})} {grammar.literal(self.after_value)}"


class Xml(Keyed):
    """Nothing marks a string, so the schema tells "1" from 1."""

    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        arguments, properties = {}, schema.get("properties")
        while found := _PARAMETER.match(text, start):
            own = properties.get(found[1]) if isinstance(properties, Mapping) else None
            arguments[found[1]], start = _typed(found[2], own if isinstance(own, Mapping) else {}), found.end()
        if not text[start:].lstrip().startswith("</function>"):
            raise ValueError("the call is cut off")
        return arguments, start


def _is_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.keys() - _LABELS == {"type"}


def _texts(schema: Schema) -> list[str]:
    """The choices of a schema that only lists some strings."""
    choices = schema.get("enum")
    is_listed = isinstance(choices, list) and schema.keys() - _LABELS <= {"type", "enum"}
    return [*choices] if is_listed and choices and all(isinstance(each, str) and each for each in choices) else []


def _typed(text: str, schema: Schema) -> Any:
    """A parameter's value. If it may be a string and may not be a number, text that looks like one stays text."""
    if _is_text(schema) or _texts(schema):
        return text
    try:
        value, end = read_value(text, 0)
    except ValueError:
        return text
    options = (each for each in (schema, *schema.get("anyOf", ())) if isinstance(each, Mapping))
    spelled = " ".join(str(each.get("type")) for each in options)
    is_text = "string" in spelled and not re.search(_KINDS.get(type(value), ""), spelled)
    return text if is_text or text[end:].strip() else value


JSON: Final = Json()
PYTHON: Final = Keyed("(", ("", "="), "", ", ", ")")
GEMMA: Final = Keyed("{", ("", ":"), "", ",", "}", ('<|"|>', '<|"|>'))
XML: Final = Xml("", ("<parameter=", ">\n"), "\n</parameter>\n", "", "", ("", ""))
