"""AWQ. Everything is stored transposed, and a word holds the nibbles of eight rows, interleaved."""

from typing import ClassVar, Final

import numpy as np

from bitlathe.checkpoints.assemble import Rows, assemble
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.methods.groups import even_groups, group_size, grouped
from bitlathe.checkpoints.shards import WIDE_FLOATS, Raw, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Int

_ELEMENT: Final = Int(4, signed=False)
_NIBBLE_OF_ROW: Final = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.int32)


class Awq:
    parts: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Config) -> None:
        for key in ("version", "format"):
            settings.require(key, "gemm", "GEMM")
        if settings.values.get("backend") == "llm-awq":  # It has a layout of its own, whatever the version says.
            settings.require("backend", "autoawq")
        settings.require("bits", 4)
        self._group = group_size(settings)

    def weight(self, shards: Shards, layer: str) -> Stored:
        codes = shards.get(f"{layer}.qweight", ["I32"], (None, None))
        columns, rows = codes.shape[0], 8 * codes.shape[1]
        scales = shards.get(f"{layer}.scales", WIDE_FLOATS, (None, rows))
        count = scales.shape[0]
        zero = assemble((rows, count), _ELEMENT, _nibbles(shards.get(f"{layer}.qzeros", ["I32"], (count, rows // 8))))
        groups = even_groups(columns, count, self._group)
        return grouped((rows, columns), _ELEMENT, _nibbles(codes), groups, scale=scales.transposed(), zero=zero)


def _nibbles(words: Raw) -> Rows:
    columns = words.column_reader()

    def read(some: slice) -> Array:
        word, place = np.divmod(np.arange(some.start, some.stop), 8)
        held: Array = columns(slice(some.start // 8, -(-some.stop // 8)))[word - some.start // 8]
        return (held >> 4 * _NIBBLE_OF_ROW[place, None]).astype(np.uint8) & 15

    return read
