"""GPTQ. Everything is stored transposed: codes are bit streams along the inputs, and zero points along the outputs."""

from typing import ClassVar, Final

from bitlathe.checkpoints.assemble import assemble
from bitlathe.checkpoints.bits import unpack
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.methods.groups import even_groups, group_size, grouped
from bitlathe.checkpoints.shards import WIDE_FLOATS, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Int

_ZERO_OFFSETS: Final = {"gptq": 1, "gptq_v2": 0}  # What the writer took from each zero point.
_BITS: Final = (4, 2, 3, 8)


class Gptq:
    parts: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Config) -> None:
        layouts = [settings.require(key, *_ZERO_OFFSETS) for key in ("checkpoint_format", "format")]
        settings.require("is_marlin_format", False)
        settings.require("pack_dtype", "int32")
        settings.require("rotation", None)
        settings.require("adapter", None, {})
        self._zero_offset = min(_ZERO_OFFSETS[layout] for layout in layouts)
        self._bits, self._group = int(settings.require("bits", *_BITS)), group_size(settings)
        self._is_reordered = settings.flag("desc_act", False)

    def weight(self, shards: Shards, layer: str) -> Stored:
        scales = shards.get(f"{layer}.scales", WIDE_FLOATS, (None, None))
        count, rows = scales.shape
        # A layer may have a width of its own, which the length of its zero points gives.
        widths = {-(-rows * bits // 32): bits for bits in (*_BITS, self._bits)}
        zeros = shards.get(f"{layer}.qzeros", ["I32"], *((count, words) for words in widths))
        bits, words = widths[zeros.shape[1]], shards.get(f"{layer}.qweight", ["I32"], (None, rows))
        columns = words.shape[0] * 32 // bits
        if f"{layer}.g_idx" in shards.tensors or (self._is_reordered and count > 1):
            groups = shards.get(f"{layer}.g_idx", ["I32", "I64"], (columns,)).read()
        else:
            groups = even_groups(columns, count, self._group)

        def zero_points(streams: Array, count: int) -> Array:
            """Unpack zero points. Version 1 stores a zero point of 0 as all ones, so the sum wraps."""
            points: Array = unpack(streams, bits, count).T + self._zero_offset
            return points & (1 << bits) - 1

        def read_zeros(some: slice) -> Array:
            runs, skipped = divmod(some.start, 32)  # 32 codes fill whole words.
            around = zero_words(slice(runs * bits, -(-some.stop * bits // 32))).T
            return zero_points(around, some.stop - 32 * runs)[skipped:]

        # Zero points that are all in the middle make a signed integer, which has the same codes and runs faster.
        streams, zero_words, code_words = zeros.read(), zeros.column_reader(), words.column_reader()
        is_signed = bool((streams == streams[0]).all() and (zero_points(streams[:1], rows) == 1 << bits - 1).all())
        element, parts = Int(bits, signed=is_signed), {"scale": scales.transposed()}
        if not is_signed:
            parts["zero"] = assemble((rows, count), element, read_zeros)
        return grouped((rows, columns), element, lambda some: unpack(code_words(some), bits, columns), groups, **parts)
