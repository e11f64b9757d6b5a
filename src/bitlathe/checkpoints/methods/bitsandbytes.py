"""bitsandbytes' NF4 and FP4. Blocks run over the flattened matrix, and a byte's first code is its high nibble."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Final

import numpy as np

from bitlathe.checkpoints.assemble import assemble
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.files import parse_json
from bitlathe.checkpoints.shards import Raw, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Table
from bitlathe.formats.format import F32

_STATES: Final = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")


class BitsAndBytes:
    parts: ClassVar[tuple[str, ...]] = tuple(
        f"weight.{part}" for part in ("absmax", "quant_map", "nested_absmax", "nested_quant_map", *_STATES)
    )

    def __init__(self, settings: Config) -> None:
        settings.require("load_in_8bit", False)
        settings.require("bnb_4bit_quant_type", "fp4", "nf4")

    def weight(self, shards: Shards, layer: str) -> Stored:
        name = f"{layer}.weight"
        state = _state(shards, name)
        (rows, columns), block = state.pair("shape"), state.count("blocksize")
        packed = shards.get(name, None).data  # The writer may have labelled these bytes as floats.
        if len(packed) != -(-rows * columns // 2):
            raise FormatError(f"its {len(packed)} bytes do not hold {rows} x {columns} codes. Download it again.")
        table = Table(shards.get(f"{name}.quant_map", ["F32"], (16,)).read().tolist())
        scale_of = _scales(shards, name, state, -(-rows * columns // block))
        width = math.gcd(columns, block)  # A piece of this width lies within one row and within one block.

        def codes(some: slice) -> Array:
            start, stop = some.start * columns, some.stop * columns
            pairs = packed[start // 2 : -(-stop // 2)]
            return np.stack([pairs >> 4, pairs & 15], axis=1).ravel()[start % 2 :][: stop - start].reshape(-1, columns)

        def scales(some: slice) -> Array:
            blocks = np.arange(some.start * columns, some.stop * columns, width) // block
            return scale_of(blocks).reshape(-1, columns // width)

        scale = assemble((rows, columns // width), F32.element, scales)
        return assemble((rows, columns), table, codes, width, scale=scale)


def _state(shards: Shards, name: str) -> Config:
    key = next((key for key in _STATES if f"{name}.{key}" in shards.tensors), _STATES[0])
    source = f"the tensor {name}.{key} of {shards.folder}"
    return Config(source, parse_json(shards.get(f"{name}.{key}", ["U8"]).read().tobytes(), source))


def _scales(shards: Shards, name: str, state: Config, count: int) -> Callable[[Array], Array]:
    """A function from block numbers to scales. Double quantisation's groups cross rows, so it is undone, exactly."""
    if "nested_blocksize" not in state:
        return partial(_take, shards.get(f"{name}.absmax", ["F32"], (count,)))
    group = state.count("nested_blocksize")
    offset = np.float32(0 if state.values.get("nested_offset") == 0 else state.number("nested_offset"))
    codes = shards.get(f"{name}.absmax", ["U8"], (count,))
    table = shards.get(f"{name}.nested_quant_map", ["F32"], (256,)).read()
    scales = shards.get(f"{name}.nested_absmax", ["F32"], (-(-count // group),))
    return lambda blocks: table[_take(codes, blocks)] * _take(scales, blocks // group) + offset


def _take(vector: Raw, places: Array) -> Array:
    """The entries at some ascending places. Only the range that they span is read."""
    entries: Array = vector.rows(slice(places[0], places[-1] + 1))[places - places[0]]
    return entries
