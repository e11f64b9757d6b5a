"""Formats by name, and what each role allows."""

import re
from typing import Final

from bitlathe.errors import FormatError
from bitlathe.formats.format import BF16, F16, F32, Format, Int

FLOAT_FORMATS: Final = {str(format): format for format in (F32, F16, BF16)}
KNOWN_NAMES: Final = "f32, f16, bf16, int8 and int4 (a scale per row), int8_g32 and int4_g32 (or another group size)"


def parse_format(name: str | Format) -> Format:
    if isinstance(name, Format):
        return name
    if isinstance(name, str):
        text = name.strip().lower()
        if text in FLOAT_FORMATS:
            return FLOAT_FORMATS[text]
        if match := re.fullmatch(r"int([48])(?:_g([0-9]{1,9}))?", text):
            try:
                return Format(Int(int(match[1])), int(match[2]) if match[2] else None)
            except FormatError as error:
                raise FormatError(f"format {name!r}: {error}") from None
    raise FormatError(f"unknown format {name!r}. The formats are {KNOWN_NAMES}.")


def weight_format(name: str | Format) -> Format:
    return parse_format(name).with_default_scale(F16)


def activation_format(name: str | Format) -> Format:
    format = parse_format(name).with_default_scale(F32)
    if format != F32 and format.element != Int(8):
        raise FormatError(f"activations in {format} are not implemented. Use f32, or int8 such as int8_g32.")
    if format.is_scaled and format.scale != F32:
        raise FormatError(f"activations cannot have {format.scale} scales, which may overflow. Leave the scale out.")
    return format
