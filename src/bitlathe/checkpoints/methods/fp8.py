"""FP8 with a scale per block, in the manner of DeepSeek, or else per tensor."""

from typing import ClassVar

from bitlathe.checkpoints.assemble import assemble
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.methods.static import with_input_scale
from bitlathe.checkpoints.shards import EXPONENTS, FP8, WIDE_FLOATS, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.formats.elements import Float
from bitlathe.formats.format import Group


class Fp8:
    parts: ClassVar[tuple[str, ...]] = ("weight_scale_inv", "weight_scale")  # Under either name, it multiplies.

    def __init__(self, settings: Config) -> None:
        is_static = settings.require("activation_scheme", "dynamic", "static") == "static"
        self._static = settings.spell("activation_scheme") if is_static else None
        settings.require("scale_fmt", None, "float", "ue8m0")
        self._group: Group = settings.pair("weight_block_size") if "weight_block_size" in settings else "tensor"

    def weight(self, shards: Shards, layer: str) -> Stored:
        codes = shards.get(f"{layer}.weight", FP8, (None, None))
        name = next(name for part in self.parts if (name := f"{layer}.{part}") in shards.tensors)
        scale = shards.get(name, WIDE_FLOATS | EXPONENTS).as_scales()
        stored = assemble(codes.shape, FP8[codes.dtype], codes.rows, self._group, scale=scale)
        return with_input_scale(stored, shards, layer, Float(4, 3), self._static) if self._static else stored
