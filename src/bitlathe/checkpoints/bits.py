"""Bit streams: code i of a row takes bits `i * bits` upward of the row's bytes, lowest bit first.

Little-endian words that are filled from their lowest bit hold the same stream. Eight codes take `bits` whole bytes, so
both directions work on eight at a time, in a 64-bit word.
"""

from typing import Final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitlathe.formats.codebooks import Radix
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Element

_WORD: Final = np.dtype("<u8")


def pack_codes(codes: Array, element: Element) -> Array:
    """Each row of an element's codes as bytes: a bit stream, or a `Radix`'s digits."""
    if isinstance(element, Radix):
        return element.joined(codes)
    if element.bits <= 8:
        return pack(codes, element.bits)
    bits = np.unpackbits(codes.astype("<u4")[..., None].view(np.uint8), axis=-1, count=element.bits, bitorder="little")
    return np.packbits(bits.reshape(len(codes), -1), axis=-1, bitorder="little")


def unpack_codes(rows: Array, element: Element, count: int) -> Array:
    if isinstance(element, Radix):
        return element.split(rows)[:, :count]
    if element.bits <= 8:
        return rows if element.bits == 8 else unpack(rows, element.bits, count)
    starts = np.arange(count) * element.bits
    words = sliding_window_view(np.pad(rows, ((0, 0), (0, 7))), 8, axis=1)[:, starts // 8].copy().view(_WORD)[..., 0]
    return np.asarray(words >> (starts % 8).astype(_WORD) & (1 << element.bits) - 1, np.uint32)


def stream_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def unpack(streams: Array, bits: int, count: int) -> Array:
    """The first `count` codes of each row's bit stream, a byte each. The rows can be of any dtype."""
    runs = _runs(np.ascontiguousarray(streams).view(np.uint8), bits, -(-count // 8))
    words = _runs(runs, 8, 1).view(_WORD)[..., 0, 0]
    codes = np.empty((*words.shape, 8), np.uint8)
    for place in range(8):
        codes[..., place] = words >> place * bits
    return _joined(codes, count) & (1 << bits) - 1


def pack(codes: Array, bits: int) -> Array:
    """Pack each row's codes into a bit stream. The spare bits of its last byte are zeros."""
    count = codes.shape[-1]
    runs = _runs(codes, 8, -(-count // 8))
    words = np.zeros((*runs.shape[:-1], 1), _WORD)
    for place in range(8):
        words[..., 0] |= runs[..., place].astype(_WORD) << place * bits
    return _joined(words.view(np.uint8)[..., :bits], stream_bytes(count, bits))


def _runs(rows: Array, length: int, count: int) -> Array:
    """Each row as `count` runs of `length` bytes, cut short or padded with zeros."""
    padded = np.zeros((*rows.shape[:-1], count * length), np.uint8)
    padded[..., : rows.shape[-1]] = rows[..., : count * length]
    return padded.reshape(*rows.shape[:-1], count, length)


def _joined(runs: Array, length: int) -> Array:
    return runs.reshape(*runs.shape[:-2], runs.shape[-2] * runs.shape[-1])[..., :length]
