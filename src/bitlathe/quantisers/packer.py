"""Writing a weight's codes into its packed planes. One kernel serves every layout, which it gets as data."""

from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from bitlathe.decode.packing import Packing, Storage, as_packed, in_memory_order, pieces_of_fields
from bitlathe.formats.codebooks import Radix
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.rounding import nearest_codes
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Size, ceil_div
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import DType, Kind, i64, u32
from bitlathe.runtime.direct import call
from bitlathe.runtime.loader import NativeKernel, load_kernel
from bitlathe.targets.host import host


class _Moves(NamedTuple):
    """How one block is filled. Where four bytes move together, all is counted in such words."""

    run: int  # The codes in a word.
    offsets: Array  # [field, element of a vector]: where each code lies in its strip, from the block's first.
    pieces: Array  # For each: its field, its vector, the shifts left and right, its mask, and a mask of what to keep.


def pack(planes: tuple[Array, ...], encoded: Encoded, packing: Packing, first_row: int = 0) -> None:
    """Write a weight, or one of its pieces, into its planes. Those start as zeros, which is padding enough."""
    for memory, plane, (storage, codes) in zip(planes, packing.planes, _matrices(encoded, packing), strict=True):
        first, element = first_row // plane.covers[0], storage.format.element
        blocks = memory[first : first + len(codes) // storage.lanes]
        if isinstance(element, Radix):
            digits = np.empty((*blocks.shape[:2], storage.fields, blocks.shape[3]), np.uint8)
            _move(codes, digits, storage)
            blocks[...] = element.joined(digits.swapaxes(2, 3)).swapaxes(2, 3)
        else:
            _move(codes, blocks, storage)


def _matrices(encoded: Encoded, storage: Storage) -> Iterator[tuple[Storage, Array]]:
    """The codes of a matrix and then of each part, padded to whole strips and blocks."""
    element, codes = storage.format.element, encoded.codes
    shape = ceil_div(len(codes), storage.lanes) * storage.lanes, storage.tile.shape[1] // element.size
    if codes.shape != shape:  # The code nearest zero stays finite under any scale.
        is_number = element.is_scalar and not element.is_wide
        codes = np.full(shape, nearest_codes(np.zeros(1, np.float32), element) if is_number else 0, codes.dtype)
        codes[: len(encoded.codes), : encoded.codes.shape[1]] = encoded.codes
    yield storage, np.ascontiguousarray(as_packed(codes, element))
    for role, part in storage.parts:
        yield from _matrices(encoded.parts[role], part)


def _move(codes: Array, blocks: Array, storage: Storage) -> None:
    strips, count, vectors, length = blocks.shape
    assert blocks.flags.c_contiguous and blocks.flags.writeable and len(codes) == strips * storage.lanes
    run, offsets, pieces = _moves_of(storage, codes.itemsize == blocks.itemsize == 1)
    steps = storage.lanes * codes.shape[1] // run, storage.span // storage.format.element.size // run
    sizes = strips, count, vectors, length // run, len(pieces), *steps
    call(_kernel(codes.itemsize * run, blocks.itemsize * run), (*sizes, offsets, pieces, codes, blocks), threads=1)


@lru_cache(maxsize=256)
def _moves_of(storage: Storage, are_bytes: bool) -> _Moves:
    element, unit = storage.format.element, storage.planes[0].dtype.bits
    columns = storage.tile.shape[1] // element.size
    places = in_memory_order(np.arange(storage.lanes * columns).reshape(-1, columns), storage)[0, 0]
    places = places.reshape(storage.fields, -1)
    is_whole = are_bytes and storage.span % 4 == 0 and places.shape[1] % 4 == 0
    run = 4 if is_whole and (places.reshape(-1, 4) == places.reshape(-1, 4)[:, :1] // 4 * 4 + np.arange(4)).all() else 1
    whole = [(field, field, 0) for field in range(storage.fields)]
    pieces, begun, full = [], set[int](), (1 << unit) - 1
    for field, vector, shift in whole if isinstance(element, Radix) else pieces_of_fields(storage):
        left, right = max(shift, 0), max(-shift, 0)
        mask = (full << left >> right & full) * (0x01010101 if run > 1 else 1)
        pieces.append((field, vector, left, right, mask, -(vector in begun)))
        begun.add(vector)
    return _Moves(run, np.ascontiguousarray(places[:, ::run] // run, np.int64), np.array(pieces, np.int64))


@cache
def _kernel(source_bytes: int, target_bytes: int) -> NativeKernel:
    return load_kernel(f"pack {source_bytes} {target_bytes}", partial(_built, source_bytes, target_bytes), host())


def _built(source_bytes: int, target_bytes: int) -> Kernel:
    names = "strips", "blocks", "vectors", "length", "pieces", "strip_step", "block_step"
    strips, blocks, vectors, length, count, strip_step, block_step = sizes = tuple(map(Size, names))
    offsets, pieces = array("offsets", i64, count, length), array("pieces", i64, count, 6)
    codes = array("codes", DType(Kind.UINT, 8 * source_bytes), strips * strip_step)
    plane = array("plane", DType(Kind.UINT, 8 * target_bytes), strips, blocks, vectors, length)
    k = Builder()
    for strip in k.parallel(strips):
        for block in k.serial(blocks, "block"):
            first = k.let("first", strip * strip_step + block * block_step)
            for piece in k.serial(count, "piece"):
                field, vector = (k.let("index", pieces[piece, at]) for at in range(2))
                left, right, mask, kept = (k.let("bits", pieces[piece, at].cast(u32)) for at in range(2, 6))
                for i in k.serial(length, "element"):
                    place, code = plane[strip, block, vector, i], codes[first + offsets[field, i]].cast(u32)
                    k.store(place, (place.cast(u32) & kept | code << left >> right & mask).cast(plane.dtype))
    return k.kernel("pack", (*sizes, offsets, pieces, codes, plane))
