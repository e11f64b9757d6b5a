"""From packed planes to a warp's operands. A thread decodes its fragment a row to a lane."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Final

import numpy as np

from bitlathe.decode.decoder import Decoder
from bitlathe.decode.lanewise import value_of, widening_unit
from bitlathe.decode.reader import field_of
from bitlathe.decode.recipe import Route
from bitlathe.decode.scaling import Scaling
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import E8M0, Float, Int
from bitlathe.formats.format import F16, Format
from bitlathe.ir.expr import Expr, Intrinsic, Op, binary, iota, join, lift, lookup, maximum, minimum, pick
from bitlathe.ir.layout import Axis, Layout, spatial
from bitlathe.ir.types import f16, f32, float_type, u8, u32
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import WarpInstruction

_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001
_BYTES: Final = range(u32.nbytes)
_LEAST_HALF: Final = 2.0**-24
_MOST_PERMUTED: Final = 16  # Entries. A longer table takes more operations than reading it from memory does.


def as_operands(values: Sequence[Expr], instruction: WarpInstruction) -> list[Expr]:
    """Columns of f32, as the words that a tensor core takes, in the order of k."""
    element, slots = instruction.weights.element, instruction.weights.layout.extent(Axis.SLOT)
    if element == f32:
        return [ptx.to_tf32(value) for value in values]
    row, column = spatial(values[0].lanes, slots).contents()
    words = (pick(values[at : at + slots], column * values[0].lanes + row) for at in range(0, len(values), slots))
    return [word.cast(element).bitcast(u32) for word in words]


@dataclass(frozen=True, slots=True)
class Fragments:
    """One thread's share of a strip. `run` is the first column of a run, in which a row's codes fill one word.

    Operands leave out a `last_factor`, by which a finished total is multiplied once.
    """

    weight: Decoder
    instruction: WarpInstruction
    layout: Layout  # Of a run in the warp's registers.
    strip: Expr
    thread: Expr  # Within its warp.

    def values(self, run: Expr) -> list[Expr]:
        """Its columns, as f32."""
        route, element = self.weight.packing.recipe.route, self.weight.packing.format.element
        if route is Route.STORED:
            return [self._stored(run, [column]).cast(f32) for column in _BYTES]
        if route in (Route.INTEGERS, Route.HALVES):
            pairs = self._halves(run)
            levels = [pick(pair, range(first, pair.lanes, 2)).cast(f32) for pair in pairs for first in (0, 1)]
        elif 1 << element.bits <= self.instruction.warp:  # Each thread of the warp holds one entry of the table.
            entry = value_of((self.thread % (1 << element.bits)).cast(u32), element)
            levels = [ptx.from_thread(entry, self._codes(run) >> 8 * byte) for byte in _BYTES]
        else:
            levels = [value_of(self._codes(run) >> 8 * byte & 0xFF, element) for byte in _BYTES]
        if self._is_scaled_last:
            return levels
        scaling = self._scaling(run)
        return [*map((replace(scaling, zero=None) if self._has_whole_zeros else scaling).value, levels)]

    def operands(self, run: Expr) -> list[Expr]:
        """Its columns, as a tensor core's words. Those of a byte each are not scaled: see `factors`."""
        packing, element = self.weight.packing, self.instruction.weights.element
        if element.bits == 8:
            return [self._integers(run) if self.instruction.is_integer else self._codes(run)]
        if packing.recipe.route is Route.STORED and element.bits == 16:
            return [self._stored(run, [first, first + 1]).bitcast(u32) for first in (0, 2)]
        if element == f16 and self._stays_in_halves:
            return [pair.bitcast(u32) for pair in self._scaled_halves(run)]
        return as_operands(self.values(run), self.instruction)

    def factors(self, run: Expr) -> tuple[Expr, ...]:
        """What multiplies the sums of unscaled operands, and what, if anything, multiplies the activations' sum."""
        return tuple(each.broadcast(self._rows) for each in self.weight.factors(*self._group_at(run), self.instruction))

    def last_factor(self) -> Expr:
        if self.instruction.is_integer and (grid := self.weight.packing.recipe.grid):
            return lift(grid.unit, f32)
        return self._scale(lift(0)) if self._is_scaled_last else lift(1, f32)

    @property
    def _rows(self) -> int:
        return self.layout.fragment.shape[0]

    @property
    def _is_scaled_last(self) -> bool:
        """A scale for a whole row is exact and free there. A table's own entries may be beyond f16, though."""
        packing, element = self.weight.packing, self.instruction.weights.element
        fits = element != f16 or packing.recipe.route in (Route.INTEGERS, Route.HALVES)
        only_scales = packing.format.is_scaled and self._has_no_other_offsets
        return only_scales and fits and element.bits > 8 and packing.group >= packing.tile.shape[1]

    @property
    def _has_whole_zeros(self) -> bool:
        """Those are taken away, exactly, as the codes become f16."""
        zero = self.weight.packing.format.zero
        return zero is not None and isinstance(zero.element, Int) and zero == Format(zero.element)

    @property
    def _has_no_other_offsets(self) -> bool:
        format = self.weight.packing.format
        return not format.minimum and (not format.zero or self._has_whole_zeros)

    @property
    def _stays_in_halves(self) -> bool:
        """Whether one multiplication in f16 gives the nearest f16 to each weight."""
        packing = self.weight.packing
        is_exact = packing.recipe.route in (Route.INTEGERS, Route.HALVES) and self._has_no_other_offsets
        return is_exact and (self._is_scaled_last or packing.format.scale == F16 or self._is_mx_float)

    @property
    def _is_mx_float(self) -> bool:
        return self.weight.packing.recipe.route is Route.HALVES and self.weight.packing.format.scale == Format(E8M0)

    def _scaled_halves(self, run: Expr) -> list[Expr]:
        if self._is_scaled_last:
            return self._halves(run)
        scale, excess = self._scale(run), None
        if self._is_mx_float:  # What a power of two has beyond f16's least goes with the first multiplication.
            scale, excess = maximum(scale, _LEAST_HALF), minimum(scale * (1 / _LEAST_HALF), 1)
        return [_by_row(Op.MUL, pair, scale) for pair in self._halves(run, excess)]

    def _group_at(self, run: Expr) -> tuple[Expr, Expr]:
        """This thread's rows, and its first column."""
        row, column = self.layout.coordinates({Axis.THREAD: self.thread})
        return self.strip * self.layout.shape[0] + row + iota(self._rows), run + column

    def _scaling(self, run: Expr) -> Scaling:
        return self.weight.scaling(*self._group_at(run))

    def _scale(self, run: Expr) -> Expr:
        return self._scaling(run).parts[0].broadcast(self._rows)

    def _packed(self, run: Expr, vector: Expr) -> Expr:
        """Its fragment of one of a block's vectors, with one load for each step of the packed layout."""
        packing, layout = self.weight.packing, self.weight.packing.tile.layout
        length, threads = layout.only(Axis.LANE, Axis.SLOT).length, layout.extent(Axis.THREAD)
        places = ((step * threads + self.thread) * length + iota(length) for step in range(layout.extent(Axis.STEP)))
        return join([self.weight.planes[0][self.strip, run // packing.span, vector, place] for place in places])

    def _stored(self, run: Expr, columns: Sequence[int]) -> Expr:
        """Some of its columns, for each of its rows in turn."""
        own, element = self.weight.packing.tile.layout.fragment, self.weight.packing.format.element
        places = (own.offset((row, column)) for row in range(self._rows) for column in columns)
        return pick(self._packed(run, lift(0)), places).bitcast(float_type(element))

    def _codes(self, run: Expr) -> Expr:
        """A word for each row, with a code in each byte."""
        return field_of(self.weight.packing, run, lambda at: self._packed(run, at).bitcast(u32), u32, _EACH_BYTE)

    def _halves(self, run: Expr, factor: Expr | None = None) -> list[Expr]:
        """Two pairs of columns as f16, exactly. Floats may be taken times a `factor`."""
        element, codes = self.weight.packing.format.element, self._codes(run)
        if isinstance(element, Float):
            tops = [ptx.permute_bytes(codes << 8 - element.bits, 0, selector) for selector in (0x1404, 0x3424)]
            fields = ((1 << element.bits - 1) - 1 << 10 - element.mantissa) * _EACH_HALF
            pairs = [(top & 0x8000 * _EACH_HALF | top >> 5 - element.exponent & fields).bitcast(f16) for top in tops]
            unit = lift(widening_unit(element, f16), f32).broadcast(self._rows)
            return [_by_row(Op.MUL, pair, unit if factor is None else unit * factor) for pair in pairs]
        # Under the bits of 1024, a code is the low bits of an f16.
        assert isinstance(element, Int)
        offset = lift(1024 - element.lowest, f32).broadcast(self._rows)
        zero = self._scaling(run).zero
        offset = offset + zero if self._has_whole_zeros and zero is not None else offset
        upper = (self.thread << 8).cast(u32) | 0x64  # As a constant, it would take the selector's place in the opcode.
        pairs = [ptx.permute_bytes(codes, upper, selector).bitcast(f16) for selector in (0x4140, 0x4342)]
        return [_by_row(Op.SUB, pair, offset) for pair in pairs]

    def _integers(self, run: Expr) -> Expr:
        grid, codes = self.weight.packing.recipe.grid, self._codes(run)
        assert grid
        if grid.counts:  # Counted from -128, so that no byte carries into the next.
            return codes + (128 + grid.lowest) * _EACH_BYTE ^ 0x80 * _EACH_BYTE
        table = np.array(grid.integers).astype(np.uint8)
        if len(table) <= _MOST_PERMUTED:
            return _permuted(table, codes)
        return lookup(table, codes.bitcast(u8)).bitcast(u32)


def _permuted(table: Array, codes: Expr) -> Expr:
    """A byte of the table for each code. One permutation looks among eight."""
    nibbles = ptx.permute_bytes(codes | codes >> 4, 0, 0x4420)
    words = [*map(int, np.resize(table, _MOST_PERMUTED).view(np.uint32))]
    if len(table) <= 8:
        return ptx.permute_bytes(words[0], words[1], nibbles)
    low, high = (ptx.permute_bytes(words[at], words[at + 1], nibbles & 0x7777) for at in (0, 2))
    return ptx.permute_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)


def _by_row(op: Op, pairs: Expr, values: Expr) -> Expr:
    """Each row's pair of columns combined with that row's value, in f16."""
    return _in_halves(op, pairs.lanes)(pairs, pick(values.cast(f16), np.arange(pairs.lanes) // 2))


@cache
def _in_halves(op: Op, lanes: int) -> Intrinsic:
    pairs = f16.vector(lanes)
    llvm = f"""
        {{out}}.a = bitcast <{lanes} x i16> {{0}} to <{lanes} x half>
        {{out}}.b = bitcast <{lanes} x i16> {{1}} to <{lanes} x half>
        {{out}}.c = f{op.name.lower()} <{lanes} x half> {{out}}.a, {{out}}.b
        {{out}} = bitcast <{lanes} x half> {{out}}.c to <{lanes} x i16>
    """
    name = f"{op.name.lower()}_f16"
    return Intrinsic(name, (pairs, pairs), pairs, llvm, lambda a, b: binary(op, a.cast(f32), b.cast(f32)).cast(f16))
