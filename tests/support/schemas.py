"""Twenty JSON schemas of many kinds."""

_WORD = {"type": "string", "maxLength": 6}
_DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(required=None, **properties):
    names = [*properties] if required is None else required
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


SCHEMAS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 1200, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"type": "string", "minLength": 2, "maxLength": 9},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    {"type": "string", "format": "date"},
    {"enum": ["red", "gr\N{LATIN SMALL LETTER U WITH DIAERESIS}n", 3, None, "<|end|>", 'a "b"\n']},
    {"type": "array", "items": _DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [_WORD, {"type": "null"}, _DIGIT], "items": False, "minItems": 3},
    record(name=_WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(["b"], a=_DIGIT, b={"type": "boolean"}, c=_WORD),
    record(point=record(x=_DIGIT, y=_DIGIT), tags={"type": "array", "items": _WORD, "maxItems": 3}),
    {"anyOf": [_DIGIT, _WORD, record(ok={"const": True})]},
    {"oneOf": [record(kind={"const": "cat"}, lives=_DIGIT), record(kind={"const": "dog"}, name=_WORD)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 30}]},
    record(["value"], value=_DIGIT, next={"$ref": "#"}),
    {
        "$defs": {"pair": record(left=_DIGIT, right=_WORD)},
        "type": "array",
        "items": {"$ref": "#/$defs/pair"},
        "maxItems": 2,
    },
    record(note={"type": ["string", "null"], "maxLength": 4}, id={"type": "string", "format": "uuid"}),
    record(**{'a key with "quotes"': _DIGIT, "<|start|>": {"const": "<|end|>"}}),
    {"type": "object"},
]
