"""MXFP4 as gpt-oss stores its experts: blocks of 32 codes in 16 bytes, each with a power of two."""

from dataclasses import replace
from typing import ClassVar, Final

from bitlathe.checkpoints.assemble import assemble
from bitlathe.checkpoints.bits import unpack
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.shards import EXPONENTS, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Float

_BLOCK: Final = 32


class Mxfp4:
    parts: ClassVar[tuple[str, ...]] = ("weight_blocks", "weight_scales")

    def __init__(self, settings: Config) -> None:
        """No setting changes the values."""

    def weight(self, shards: Shards, layer: str) -> Stored:
        blocks = shards.get(f"{layer}.weight_blocks", ["U8"], (None, None, _BLOCK // 2))
        rows, columns = blocks.shape[0], blocks.shape[1] * _BLOCK
        pairs, scale = replace(blocks, shape=(rows, columns // 2)), shards.get(f"{layer}.weight_scales", EXPONENTS)

        def codes(some: slice) -> Array:
            return unpack(pairs.rows(some), 4, columns)

        return assemble((rows, columns), Float(2, 1), codes, _BLOCK, scale=scale.as_scales())
