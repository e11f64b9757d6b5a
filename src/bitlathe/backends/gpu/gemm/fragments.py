"""From packed planes to a warp's operands. A thread decodes its fragment a row to a lane.

A row's columns are dealt to its words in turn: of 8 columns in 4 words, the first word has the first and the fifth. So
the codes that one mask picks out of a packed word belong in one word of an operand, whatever the widths of both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import numpy as np

from bitlathe.backends.gpu.gemm.halves import Codes, Halves, has_whole_zeros, is_exact_in, shifted
from bitlathe.backends.gpu.recipes import is_read_by_lane
from bitlathe.decode.decoder import Decoder, significant_bits
from bitlathe.decode.fields import field_of
from bitlathe.decode.lanewise import value_of
from bitlathe.decode.reader import Reader
from bitlathe.decode.recipe import Route
from bitlathe.decode.scaling import Scaling
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import E8M0, Float, Int
from bitlathe.formats.format import Format
from bitlathe.ir.expr import Expr, fma, iota, join, lift, lookup, pick
from bitlathe.ir.layout import Axis, Layout, spatial
from bitlathe.ir.types import f32, float_type, u8, u32
from bitlathe.locks import cached_property
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import WarpInstruction

_EACH_BYTE: Final = 0x01010101
_BYTES: Final = range(u32.nbytes)
_MOST_PERMUTED: Final = 16  # Entries. A longer table takes more operations than reading it from memory does.


def as_operands(values: Sequence[Expr], instruction: WarpInstruction) -> list[Expr]:
    """Columns of f32, as the words that a tensor core takes."""
    element, slots = instruction.weights.element, instruction.weights.layout.extent(Axis.SLOT)
    if element == f32:
        return [ptx.to_tf32(value) for value in values]
    (row, slot), count = spatial(values[0].lanes, slots).contents(), len(values) // slots
    return [pick(values[at::count], slot * values[0].lanes + row).cast(element).bitcast(u32) for at in range(count)]


@dataclass(frozen=True)
class Fragments:
    """One thread's share of a strip. `run` is the first column of a run, in which its columns share one scale.

    Operands leave out a `last_factor`, by which a finished total is multiplied once.
    """

    weight: Decoder
    instruction: WarpInstruction
    layout: Layout  # Of a run in the warp's registers.
    strip: Expr
    thread: Expr  # Within its warp.

    def values(self, run: Expr) -> list[Expr]:
        """Its columns, as f32."""
        format = self._format
        if format.element.is_wide:
            return _columns([word.bitcast(float_type(format.element)) for word in self._stored(run)], self._rows)
        levels, bias = self._levels(run)
        sharers = self._sharers if any(part.element.bits <= 8 for part in format.parts.values()) else 1
        scaling, share = self._scaling(run, sharers), partial(self._shared, sharers=sharers)
        if scaling.scale is not None and _folds(bias, format):
            start = -bias if scaling.zero is None else -bias - scaling.zero
            offset = scaling.scale * start if scaling.minimum is None else fma(scaling.scale, start, scaling.minimum)
            return [fma(level, share(scaling.scale), share(offset)) for level in levels]
        scaling = Scaling(**{role: share(getattr(scaling, role)) for role in format.parts if role != "table"})
        return [scaling.value(level, bias) for level in levels]

    def operands(self, run: Expr) -> list[Expr]:
        """Its columns, as a tensor core's words. Those of a byte or less are not scaled here."""
        inputs, format = self.instruction.inputs, self._format
        if self.instruction.is_integer:
            return [self._integers(codes) for codes in self._codes(run)]
        if self.instruction.scales and format.scale != Format(E8M0):
            # The instruction takes no sign from a scale, so that goes to the weights.
            signs = self._scale_codes(self._own_rows(), run + self._first[1]) >> 7
            return [
                word ^ signs * (0xFFFFFFFF // ((1 << inputs.bits) - 1) << inputs.bits - 1) for word in self._stored(run)
            ]
        if inputs == format.element and inputs.bits <= 16:
            return self._stored(run)
        if inputs.bits == 16 and not format.element.is_wide and (halves := Halves.of(format, inputs)):
            sharers = 1 if all(part.element == inputs for part in format.parts.values()) else self._sharers
            pairs = halves.pairs(self._codes(run), self._scaling(run, sharers), partial(self._spread, sharers))
            return [pair.bitcast(u32) for pair in pairs]
        return as_operands(self.values(run), self.instruction)

    def factors(self, run: Expr) -> tuple[Expr, ...]:
        """What multiplies the sums of unscaled operands, and what, if anything, multiplies the activations' sum."""
        factors = self.weight.factors(self._own_rows(), run + self._first[1], self.instruction)
        return tuple(each.broadcast(self._rows) for each in factors)

    def block_scales(self, column: Expr, operand: int) -> Expr:
        """The word of scales that an instruction takes at a column, for one of the strip's operands."""
        scales = self.instruction.scales
        assert scales
        own = operand * scales.weights.shape[0] + scales.weights.coordinates({Axis.THREAD: self.thread})[0]
        row, groups = self.strip * self.layout.shape[0] + self._first[0] + own, scales.weights.shape[1]
        word = sum((self._scale_codes(row, column + at * scales.group) << 8 * at for at in range(groups)), lift(0, u32))
        return word if self._format.scale == Format(E8M0) else word & 0x7F * _EACH_BYTE

    def last_factor(self) -> Expr:
        if self.instruction.is_integer and (grid := self.weight.packing.recipe.grid):
            return lift(grid.unit, f32)
        return self._factored[1]

    @property
    def _rows(self) -> int:
        return self.layout.fragment.shape[0]

    @property
    def _first(self) -> tuple[Expr, ...]:
        """Its first row and column, within a run."""
        return self.layout.coordinates({Axis.THREAD: self.thread})

    # Scales and offsets.

    @cached_property
    def _factored(self) -> tuple[Reader, Expr]:
        """The weight less its last factor, and that. A row's own scale is free there, if the rest needs no rounding."""
        whole, inputs = self.weight.reader, self.instruction.inputs
        if factored := whole.factored(self._own_rows()):
            rest, scale = factored
            if self.instruction.scales or inputs.bits > 16 or (inputs.bits == 16 and is_exact_in(rest.format, inputs)):
                return rest, scale.broadcast(self._rows)
        return whole, lift(1, f32)

    @property
    def _format(self) -> Format:
        return self._factored[0].format

    @property
    def _sharers(self) -> int:
        """The threads that have the same rows in the same group. Each decodes the scales of some, for all of them."""
        columns = math.gcd(self.weight.packing.group, self.layout.shape[1])
        return math.gcd(columns // self.layout.fragment.shape[1], self._rows)

    def _own_rows(self, sharers: int = 1) -> Expr:
        """The rows whose scales this thread decodes."""
        (row, column), count = self._first, self._rows // sharers
        turn = column // self.layout.fragment.shape[1] % sharers
        return self.strip * self.layout.shape[0] + row + turn * count + iota(count)

    def _scaling(self, run: Expr, sharers: int) -> Scaling:
        return self._factored[0].scaling(self._own_rows(sharers), run + self._first[1])

    def _scale_codes(self, rows: Expr, column: Expr) -> Expr:
        return self.weight.reader.parts["scale"].code(rows, column // self.weight.packing.group)

    def _shared(self, words: Expr, sharers: int) -> Expr:
        """A word for each of its rows, from one for each row that it decoded."""
        words, threads = words.broadcast(self._rows // sharers), self.layout.only(Axis.THREAD)
        if sharers == 1:
            return words
        among = threads.offset((0, sharers - 1))
        return join([ptx.from_neighbour(words, threads.offset((0, turn)), among) for turn in range(sharers)])

    def _spread(self, sharers: int, *values: Expr) -> list[Expr]:
        """One or two values for each row that it decoded, as 16-bit floats beside each of its rows' pairs."""
        element, own, row = self.instruction.weights.element, self._rows // sharers, np.arange(2 * self._rows) // 2
        if sharers == 1:
            return [pick(value.broadcast(own).cast(element), row) for value in values]
        both = pick([values[0].broadcast(own), values[-1].broadcast(own)], np.arange(2 * own).reshape(2, own).T.ravel())
        halves = self._shared(both.cast(element).bitcast(u32), sharers).bitcast(element)
        return [pick(halves, 2 * row + at) for at in range(len(values))]

    # Codes.

    def _words(self, run: Expr, column: int, vector: Expr) -> Expr:
        """For each row, the word of a block's vector that has a column. Each step of the packed layout is one load."""
        packing, plane, layout = self.weight.packing, self.weight.planes[0], self.weight.packing.tile.layout
        length, threads = layout.only(Axis.LANE, Axis.SLOT).length, layout.extent(Axis.THREAD)
        places = ((step * threads + self.thread) * length + iota(length) for step in range(layout.extent(Axis.STEP)))
        words = join([plane[self.strip, run // packing.span, vector, place].bitcast(u32) for place in places])
        slots = layout.extent(Axis.SLOT)
        return pick(words, (layout.fragment.offset((row, column)) // slots for row in range(self._rows)))

    def _stored(self, run: Expr) -> list[Expr]:
        """Its words, as they are packed."""
        count = self.layout.fragment.shape[1] * self.weight.packing.format.element.bits // u32.bits
        return [self._words(run, column, lift(0)) for column in range(count)]

    def _codes(self, run: Expr) -> list[Codes]:
        """Its even columns, and its odd ones. Two codes that fit a byte are moved to its start together."""
        packing, bits = self.weight.packing, self.weight.packing.format.element.bits

        def fields(column: int, count: int) -> Expr:
            return field_of(packing, run + column, partial(self._words, run, column), u32, _EACH_BYTE, count * bits)

        return [Codes(fields(0, 2), at * bits) if 2 * bits <= 8 else Codes(fields(at, 1), 0) for at in (0, 1)]

    def _levels(self, run: Expr) -> tuple[list[Expr], int]:
        """Its columns' elements as f32, and a bias that has been added to them."""
        element, first = self.weight.packing.format.element, run + self._first[1]
        if is_read_by_lane(element):
            columns = range(self.layout.fragment.shape[1])
            return [self.weight.reader.level(self._own_rows(), first + column) for column in columns], 0
        codes = self._codes(run)
        if isinstance(element, Int):
            return self._biased(codes, element)
        if self.weight.packing.recipe.route is Route.HALVES:
            return _columns(Halves(Format(element), Float(5, 10)).pairs(codes, Scaling(), list), self._rows), 0
        fields = [each.words >> each.start + 8 * byte for byte in _BYTES for each in codes]
        if 1 << element.bits <= self.instruction.warp:  # Each thread holds an entry, so further bits change nothing.
            entry = value_of((self.thread % (1 << element.bits)).cast(u32), element)
            return [ptx.from_thread(entry, field) for field in fields], 0
        return [value_of(field & (1 << element.bits) - 1, element) for field in fields], 0

    def _biased(self, codes: Sequence[Codes], element: Int) -> tuple[list[Expr], int]:
        """One permutation puts a code into the mantissa of a power of two: at its top, unless that spans two bytes."""
        power, places = (element.bits, 0x4055) if element.bits < 8 else (15, 0x4505)
        exponent, step = 127 + power, 0x100 if element.bits < 8 else 0x10
        words = [each.words for each in codes]
        if element.bits < 8:
            mask, lowest = 0x80 - (0x80 >> element.bits), exponent % 2 << 7
            tops = (shifted(each.words, 7 - element.bits - each.start) for each in codes)
            words = [ptx.masked_or(top, mask * _EACH_BYTE, lowest * _EACH_BYTE) for top in tops]
        # As a constant, this would take the selector's place in the opcode.
        upper = (self.thread << 16).cast(u32) | exponent >> 1
        levels = (ptx.permute_bytes(word, upper, places + byte * step) for byte in _BYTES for word in words)
        return [level.bitcast(f32) for level in levels], (1 << power) - element.lowest

    def _integers(self, codes: Codes) -> Expr:
        grid, bits = self.weight.packing.recipe.grid, self.weight.packing.format.element.bits
        words = codes.words >> codes.start & ((1 << bits) - 1) * _EACH_BYTE
        assert grid
        if grid.counts:  # Counted from -128, so that no byte carries into the next.
            return words + (128 + grid.lowest) * _EACH_BYTE ^ 0x80 * _EACH_BYTE
        table = np.array(grid.integers).astype(np.uint8)
        if len(table) <= _MOST_PERMUTED:
            return _permuted(table, words)
        return lookup(table, words.bitcast(u8)).bitcast(u32)


def _columns(words: Sequence[Expr], rows: int) -> list[Expr]:
    """Words of floats, as columns of f32."""
    slots = words[0].lanes // rows
    return [pick(word, range(slot, word.lanes, slots)).cast(f32) for slot in range(slots) for word in words]


def _folds(bias: int, format: Format) -> bool:
    """Whether one fma can scale a biased level: the bias times the scale is exact, and does not swamp a minimum."""
    if not bias or (format.zero and not has_whole_zeros(format)):
        return False
    if format.minimum and (format.element.bits == 8 or significant_bits(replace(format, scale=format.minimum)) == 24):
        return False
    largest = bias + (1 << format.zero.element.bits) if format.zero else bias // (bias & -bias)
    return significant_bits(format) + largest.bit_length() <= 24


def _permuted(table: Array, codes: Expr) -> Expr:
    """A byte of the table for each code. One permutation looks among eight."""
    nibbles = ptx.permute_bytes(codes | codes >> 4, 0, 0x4420)
    words = [*map(int, np.resize(table, _MOST_PERMUTED).view(np.uint32))]
    if len(table) <= 8:
        return ptx.permute_bytes(words[0], words[1], nibbles)
    low, high = (ptx.permute_bytes(words[at], words[at + 1], nibbles & 0x7777) for at in (0, 2))
    return ptx.permute_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)
