"""From float values to packed planes, a few strips at a time, so that the working arrays stay in cache."""

from typing import Final

import numpy as np

from bitlathe.decode.packing import Packing, pack
from bitlathe.formats.codec import Array, encode

_CHUNK_ELEMENTS: Final = 1 << 17


def quantize_into(planes: tuple[Array, ...], values: Array, packing: Packing, name: str) -> None:
    """`planes` must start as zeros, which is what the padding is."""
    strips = max(_CHUNK_ELEMENTS // (packing.lanes * packing.tile.shape[1]), 1)
    for strip in range(0, -(-len(values) // packing.lanes), strips):
        rows = values[strip * packing.lanes : (strip + strips) * packing.lanes]
        for plane, part in zip(planes, pack(encode(rows, packing.format, name), packing), strict=True):
            np.copyto(plane[strip : strip + len(part)], part)
