"""Formats by name, and what each role allows."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Final, cast

from bitlathe.errors import FormatError
from bitlathe.formats.built_in import ELEMENTS
from bitlathe.formats.elements import E8M0, TABLES, Element, Float, Int, Specials, Table
from bitlathe.formats.format import BF16, BUILT_IN, F16, F32, TF32, Format, Group

GROUP_MULTIPLE: Final = 8  # A group is whole steps of every instruction.

_NAMED: Final = {str(format): format for format in (F32, F16, BF16)} | BUILT_IN
# Rows of activations share nothing, so NVFP4's outer scale serves one row of them.
_SCALES_BY_ROW: Final = Format(Float(4, 3), None, F32)
_ALIASES: Final = {"mxfp8_e4m3": "mxfp8", "mxfp6_e2m3": "mxfp6", "mxfp4_e2m1": "mxfp4"}
_GROUP: Final = re.compile(r"(.*?)(?:_(row|tensor)|_g(?:([0-9]{1,9})x)?([0-9]{1,9}))?", re.DOTALL)
_ROTATED: Final = re.compile(r"(.*)_h([0-9]{1,9})", re.DOTALL)
KNOWN_NAMES: Final = (
    f"{', '.join(_NAMED)}; or an element (such as int3, uint4, fp8_e4m3, fp5_e2m2, ternary, nf4 or trellis3w5), "
    "with a scale per row, or then _g32 or another group, _g128x128 or _tensor; and then _h128 for a rotation"
)


def parse_format(name: str | Format) -> Format:
    if isinstance(name, Format):
        return name
    if isinstance(name, str):
        text = name.strip().lower()
        if (rotated := _ROTATED.fullmatch(text)) and not _ROTATED.fullmatch(rotated[1]):
            return replace(parse_format(rotated[1]), rotation=int(rotated[2]))
        if named := _NAMED.get(_ALIASES.get(text, text)):
            return named
        stem, extent, height, width = cast(re.Match[str], _GROUP.fullmatch(text)).groups()
        group: Group = "tensor" if extent == "tensor" else (int(height or 1), int(width)) if width else None
        try:
            if element := _element(stem):
                return Format(element, group)
        except FormatError as error:
            raise FormatError(f"format {name!r:.80}: {error}") from None
    raise FormatError(f"unknown format {name!r:.80}. The formats are {KNOWN_NAMES}.")


def weight_format(name: str | Format) -> Format:
    return _for_values(name).completed(F16)


def activation_format(name: str | Format) -> Format:
    return _activation_format(name if isinstance(name, str) else parse_format(name))


@lru_cache(maxsize=64)  # Every call of `linear` asks.
def _activation_format(name: str | Format) -> Format:
    if isinstance(name, str) and name.strip().lower() == str(TF32):
        return TF32
    format = _for_values(name).completed(F32)
    if format.rotation:
        raise FormatError(f"activations take the rotation of the weight that they meet. Leave it out of {format}.")
    is_integer = isinstance(format.element, Int) and format.element.bits > 1
    if not (is_integer or isinstance(format.element, Float) or format.element == TABLES["fixed8"]):
        raise FormatError(
            f"activations in {format} are not implemented. Use f32, f16, bf16, integers such as int8_g32 or uint8, "
            "a small float such as fp8_e4m3, an MX format or nvfp4."
        )
    if not is_encoded(format) and format.parts in ({"scale": F32}, {"scale": F32, "zero": Format(format.element)}):
        if isinstance(format.group, tuple):
            raise FormatError(
                f"activations in {format} would share scales among some rows. Use a group, or the tensor."
            )
        return format
    if format == BUILT_IN["nvfp4"]:
        format = replace(format, scale=_SCALES_BY_ROW)
    return _encoded_by_kernels(format, "activations", _SCALES_BY_ROW)


def is_encoded(activations: Format) -> bool:
    """Whether products take such activations as codes. With a zero point or a tensor's scale, they take the values."""
    return not activations.zero and activations.group != "tensor"


def cache_format(name: str | Format) -> Format:
    """The format of a KV cache, in which a row is one head of one token."""
    format = _for_values(name).completed(F32)
    if format.element.bits < 4 or format == TF32 or not format.element.is_scalar:
        raise FormatError(
            f"a KV cache in {format} is not implemented. Use f32, f16, bf16, or 4 to 8 bits, such as int8 or int6_h64."
        )
    format = _encoded_by_kernels(format, "cached keys and values")
    if isinstance(table := format.element, Table) and not 0 < max(table.values) <= -min(table.values):
        raise FormatError(
            f"a KV cache's table runs from {min(table.values):g} to {max(table.values):g}. Use one with positive "
            "values, that reaches at least as far below zero."
        )
    return format


def _encoded_by_kernels(format: Format, subject: str, *other_scales: Format) -> Format:
    if format.is_scaled and format.parts not in ({"scale": each} for each in (F32, Format(E8M0), *other_scales)):
        shared = " and ".join(f"{part} {role}s" for role, part in format.parts.items())
        raise FormatError(f"{subject} cannot have {shared}. They take f32 or e8m0 scales alone, which never overflow.")
    if not isinstance(format.group, int | None):
        raise FormatError(f"{subject} in {format} would share scales between rows. Use a group within a row.")
    return format


def _for_values(name: str | Format) -> Format:
    format = parse_format(name)
    if format.element == E8M0:
        raise FormatError("e8m0 has no zero and no sign, so it serves only for scales. Use a format such as mxfp8.")
    if (width := format.group_width) and width % GROUP_MULTIPLE:
        raise FormatError(f"groups of {width} are not possible. Use a multiple of {GROUP_MULTIPLE}, such as 32.")
    return format


def _element(name: str) -> Element | None:
    if match := re.fullmatch(r"(u?)int([0-9]{1,2})", name):
        return Int(int(match[2]), signed=not match[1])
    if match := re.fullmatch(r"(?:fp([0-9])_)?e([0-9])m([0-9])(ieee|fnuz|fn|none)?", name):
        element = Float(int(match[2]), int(match[3]), specials=cast(Specials | None, match[4]))
        return element if int(match[1] or element.bits) == element.bits else None
    return ELEMENTS.get(name)
