"""Options that several commands share, and the reading of those that are more than one value."""

import json
import re
from pathlib import Path
from typing import Annotated, Final

import typer

from bitlathe.checkpoints.files import read_user_text
from bitlathe.errors import BitlatheError, FormatError
from bitlathe.formats.declaration import from_json
from bitlathe.formats.format import Format
from bitlathe.llm.precision import EVERY_LAYER, Precision

Model = Annotated[str, typer.Argument(help="A folder, a GGUF file, or owner/name[:TAG][@REVISION] on the Hub.")]
Subject = Annotated[str, typer.Argument(help='Such as "C[i,j] += A[i,k] * B[j,k]", or a model\'s name or folder.')]
Weights = Annotated[
    list[str] | None,
    typer.Option(help="Such as int4_g32, or int4_g32,down_proj=int6_g32, or FORMAT.json. Default: as stored."),
]
Method = Annotated[str | None, typer.Option(help="nearest or search. Default: search, unless the format has a rule.")]
Formats = Annotated[list[str] | None, typer.Option(help="Such as A=f16,B=int4_g128. Default: f32.")]
Calibrate = Annotated[Path | None, typer.Option(metavar="FILE", help="A text to fit the rounding to.")]
Head = Annotated[str | None, typer.Option(help="The embedding and output head. Default: 8 bits or more.")]
Activations = Annotated[
    str | None,
    typer.Option(
        help="As --weights. Default: on a CPU, integers with quantised weights, else f32. On a GPU, mostly bf16."
    ),
]
Cache = Annotated[
    str | None, typer.Option(help="The KV cache's format, such as int8. Default: 16 bits, or f32 for f32 weights.")
]
CacheBytes = Annotated[
    str | None, typer.Option(help="The KV cache's bound, such as 2GiB. Default: one context or more, if it fits.")
]
Draft = Annotated[
    str | None,
    typer.Option(help="Guess tokens ahead by: lookup, a smaller model, or none. Default: lookup on a CPU."),
]
TargetName = Annotated[str | None, typer.Option(help="One from `bitlathe info`. Default: this machine.")]
Threads = Annotated[int | None, typer.Option(help="Default: every physical core that this process may use.")]

_BYTES: Final = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}


def precision_of(
    weights: list[str] | None,
    head: str | None,
    activations: str | None,
    method: str | None = None,
    cache: str | None = None,
) -> Precision:
    of_head, of_cache = (text and named_or_declared(text) for text in (head, cache))
    of_activations = None if activations is None else by_pattern("--activations", [activations])
    return Precision.parse(by_pattern("--weights", weights), of_head, of_activations, method, of_cache)


def by_pattern(option: str, texts: list[str] | None) -> dict[str, str | Format]:
    """The formats in lists such as `int4_g32,down_proj=int6_g32`, by their patterns."""
    usual, other = ("int4_g32", "int6_g32") if option == "--weights" else ("int8_g32", "f32")
    items = [item if "=" in item else f"{EVERY_LAYER}={item}" for item in _items(texts)]
    if texts and not items:
        raise FormatError(f"{option} is empty. Name a format, such as {usual}.")
    if sum(item.startswith(f"{EVERY_LAYER}=") for item in set(items)) > 1:
        raise FormatError(f"{option} has two formats for every layer. Give a pattern, as in down_proj={other}.")
    patterns = assignments(option, items, f"{usual},down_proj={other}")
    return {pattern: named_or_declared(text) for pattern, text in patterns.items()}


def split_weights(texts: list[str] | None) -> list[list[str]]:
    """Split `eval`'s --weights into the choices to compare: each format, with the patterns that follow it."""
    choices: list[list[str]] = []
    for text in texts or ():
        for place, item in enumerate(_items([text])):
            if place == 0 or "=" not in item:
                choices.append([])
            choices[-1].append(item)
    return choices


def formats_of(texts: list[str] | None) -> dict[str, str | Format]:
    return {
        name: named_or_declared(text) for name, text in assignments("--formats", texts, "A=f16,B=int4_g128").items()
    }


def named_or_declared(text: str) -> str | Format:
    if not text.lower().endswith(".json"):
        return text
    declaration = read_user_text(text)
    try:
        return from_json(json.loads(declaration))
    except FormatError as error:
        raise FormatError(f"in {text}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{text} is not JSON that can be read ({error}). Mend it.") from error


def assignments(option: str, texts: list[str] | None, example: str) -> dict[str, str]:
    """Parse the name=value pairs of one or more lists such as `i=16,j=4096`."""
    result: dict[str, str] = {}
    for item in _items(texts):
        name, _, value = map(str.strip, item.partition("="))
        if not name or not value:
            raise BitlatheError(f"{option} has {item!r:.40}, which is no name=value. Write it as {example}.")
        if result.setdefault(name, value) != value:
            raise BitlatheError(f"{option} gives {name:.40} two values. Keep one.")
    return result


def _items(texts: list[str] | None) -> list[str]:
    """Split lists at their commas, except those within a pattern's brackets."""
    return [item.strip() for item in re.split(r",(?![^[]*\])", ",".join(texts or ())) if item.strip()]


def parse_sizes(texts: list[str] | None) -> dict[str, int]:
    sizes = assignments("--sizes", texts, "i=16,j=4096")
    for name, value in sizes.items():
        if not re.fullmatch("-?[0-9]{1,30}", value):
            raise BitlatheError(f"the size of {name:.40} is {value!r:.40}. Use a whole number, such as 4096.")
    return {name: int(value) for name, value in sizes.items()}


def parse_bytes(text: str, option: str = "--memory") -> int:
    match = re.fullmatch(r"(-?[0-9]{1,30}) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise BitlatheError(f"{option} is {text!r:.40}. Give whole bytes, such as 32768 or 32KiB.")
    return int(match[1]) * _BYTES[match[2]]


def cache_bytes_of(text: str | None) -> int | None:
    return None if text is None else parse_bytes(text, "--cache-bytes")
