"""Activations with a fixed scale for each layer, which the checkpoint's writer has measured."""

from dataclasses import replace

from bitlathe.checkpoints.shards import WIDE_FLOATS, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError
from bitlathe.formats.elements import Element
from bitlathe.formats.format import F32, Format


def with_input_scale(stored: Stored, shards: Shards, layer: str, element: Element, setting: str) -> Stored:
    """Attach the layer's stored input scale. If it has none, record `setting` as not implemented."""
    names = (f"{layer}.{part}" for part in ("input_scale", "activation_scale"))
    if (name := next(filter(shards.tensors.__contains__, names), None)) is None:
        return replace(stored, activations=setting)
    scale = float(shards.get(name, WIDE_FLOATS, (), (1,), (1, 1)).read().astype(float).item())
    return replace(stored, activations=Format(element, "tensor", F32), input_scale=checked_input_scale(scale))


def checked_input_scale(scale: float) -> float:
    if not 1e-38 < scale < 1e38:
        raise FormatError(f"the scale of its inputs is {scale}. Download it again.")
    return scale
