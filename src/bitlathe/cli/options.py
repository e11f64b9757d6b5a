"""Options that several commands share, and the reading of those that are more than one value."""

import re
from typing import Annotated, Final

import typer

from bitlathe.errors import BitlatheError

Model = Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")]
Weights = Annotated[str | None, typer.Option(help="Such as int4_g32. Default: as the checkpoint stores them.")]
Head = Annotated[str | None, typer.Option(help="The embedding and output head. Default: int8_g32 below 8 bits.")]
Activations = Annotated[str | None, typer.Option(help="Default: int8_g32 with quantised weights, otherwise f32.")]
TargetName = Annotated[str | None, typer.Option(help="A CPU from `bitlathe info`. Default: this machine.")]
Threads = Annotated[int | None, typer.Option(help="Default: every physical core that this process may use.")]

_BYTES: Final = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}


def assignments(option: str, texts: list[str] | None, example: str) -> dict[str, str]:
    """From one or more lists such as `i=16,j=4096`."""
    result: dict[str, str] = {}
    for item in filter(str.strip, ",".join(texts or ()).split(",")):
        name, _, value = map(str.strip, item.partition("="))
        if not name or not value:
            raise BitlatheError(f"{option} has {item.strip()!r:.40}, which is no name=value. Write it as {example}.")
        if result.setdefault(name, value) != value:
            raise BitlatheError(f"{option} gives {name:.40} two values. Keep one.")
    return result


def parse_sizes(texts: list[str] | None) -> dict[str, int]:
    sizes = assignments("--sizes", texts, "i=16,j=4096")
    for name, value in sizes.items():
        if not re.fullmatch("-?[0-9]{1,30}", value):
            raise BitlatheError(f"the size of {name:.40} is {value!r:.40}. Use a whole number, such as 4096.")
    return {name: int(value) for name, value in sizes.items()}


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(-?[0-9]{1,30}) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise BitlatheError(f"--memory is {text!r:.40}. Give whole bytes, such as 32768 or 32KiB.")
    return int(match[1]) * _BYTES[match[2]]
