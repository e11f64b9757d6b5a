"""Asynchronous copies from global to shared memory: cp.async, and TMA's plain and tiled bulk copies."""

import re
from typing import Final

import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.clocks import MOST_GROUPS
from bitlathe.emulator.counters import SECTOR_BYTES
from bitlathe.emulator.decoder import Decoder, Opcode, Run
from bitlathe.emulator.faults import EmulationError, Fault, check_alignment, refusal
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.ops.access import SHARED, skip_cache_hints
from bitlathe.emulator.shared import CHUNK, swizzle
from bitlathe.emulator.tensor_maps import MAP_BYTES, TensorMap, decode_map
from bitlathe.emulator.types import Array

_MAP_ALIGNMENT: Final = 64
_BOX_ALIGNMENT: Final = 128


def _load_prefixes(block: Block, threads: Array, addresses: Array, lengths: Array, width: int) -> Array:
    """Rows of `width` bytes, of which only the first `lengths` are read. The rest are zeros."""
    whole = lengths == width
    if whole.all():
        return block.memory.load(threads, addresses, width, "global")
    rows = np.zeros((len(threads), width), np.uint8)
    rows[whole] = block.memory.load(threads[whole], addresses[whole], width, "global")
    row, byte = np.nonzero(~whole[:, None] & (np.arange(width) < lengths[:, None]))
    check_alignment(threads[row], addresses[row], width)
    rows[row, byte] = block.memory.load(threads[row], addresses[row] + byte, 1, "global")[:, 0]
    return rows


def _copy(d: Decoder) -> Run:
    widths = (4, 8, 16) if d.choice("ca", "cg") == "ca" else (16,)
    d.choice(*SHARED[:2])
    d.choice("global")
    skip_cache_hints(d)
    read_to, read_from, width, line = d.address(), d.address(), d.immediate(widths), d.line
    last = d.operand() if d.operands else str(width)
    register = d.register(last)
    is_switch = register is not None and register[1] == np.dtype(bool)  # It says to ignore the source.
    read_last = d.source("pred" if is_switch else "u32", last)

    def run(block: Block, lanes: Lanes) -> None:
        threads, counters = lanes.threads, block.counters[line]
        to, source, lengths = (lanes.pick(read(block.registers)) for read in (read_to, read_from, read_last))
        if is_switch:
            lengths = np.where(lengths, 0, width)
        if lengths.max() > width:
            detail = f"the source size {lengths.max()} is more than the {width} bytes copied."
            raise EmulationError(Fault.UNDEFINED, detail, int(threads[lengths.argmax()]))
        rows = _load_prefixes(block, threads, source, lengths, width)
        block.shared.store(threads, to, rows, line, agents=block.clocks.copies + threads)
        counters.count_shared(threads, to, width)
        counters.count_global(threads[lengths > 0], source[lengths > 0], width)

    return run


def _commit(block: Block, lanes: Lanes) -> None:
    block.copy_groups.commit(lanes.threads, block.clocks.now)


def _wait(d: Decoder) -> Run:
    commits = d.name.endswith("wait_all")
    pending = 0 if commits else d.immediate(range(MOST_GROUPS))

    def run(block: Block, lanes: Lanes) -> None:
        if commits:
            _commit(block, lanes)
        block.clocks.finish(block.clocks.copies + lanes.threads, block.copy_groups.finished_by(lanes.threads, pending))

    return run


def _bulk_modifiers(d: Decoder) -> None:
    d.require(90)
    d.choice(*SHARED[1:])
    d.choice("global")
    d.choice("mbarrier::complete_tx::bytes")
    skip_cache_hints(d)


def _deliver(
    block: Block, issuer: Lanes, source: Array, lengths: Array, to: Array, mbarrier_address: int, line: int
) -> None:
    """Copy chunks, which the threads that wait on the mbarrier's present phase will be the first to know of."""
    mbarrier, engine = block.mbarrier(mbarrier_address, issuer), block.clocks.engine(mbarrier_address)
    chunks = _load_prefixes(block, np.full(len(source), issuer.first), source, lengths, CHUNK)
    block.shared.store_in_bulk(issuer.first, to, chunks, line, engine)
    mbarrier.clock[:, engine] = block.clocks.now
    mbarrier.update(nbytes=-chunks.size)
    block.progress += 1
    block.counters[line].sectors += len(np.unique(source[lengths > 0] // SECTOR_BYTES))
    block.counters[line].global_bytes += int(lengths.sum())
    block.counters[line].bytes_per_thread = chunks.size


def _copy_bytes(d: Decoder) -> Run:
    _bulk_modifiers(d)
    reads, line = [d.address(), d.address(), d.source("u32"), d.address()], d.line

    def run(block: Block, lanes: Lanes) -> None:
        for thread, issuer in lanes.split(block.threads):
            to, source, nbytes, mbarrier = (int(read(block.registers)[thread]) for read in reads)
            if nbytes % CHUNK or not 0 < nbytes < 1 << 20:
                raise EmulationError(Fault.UNDEFINED, f"a bulk copy cannot have {nbytes} bytes.", thread)
            offsets = np.arange(0, nbytes, CHUNK)
            _deliver(block, issuer, source + offsets, np.full(len(offsets), CHUNK), to + offsets, mbarrier, line)

    return run


def _box_chunks(tensor: TensorMap, corner: list[int]) -> tuple[Array, Array]:
    """The address of each chunk of a box, innermost dimension fastest, and how many of its bytes are in the tensor."""
    offsets = corner[0] * tensor.element_bytes + np.arange(0, tensor.box[0] * tensor.element_bytes, CHUNK)
    lengths = np.where(offsets < 0, 0, np.clip(tensor.sizes[0] * tensor.element_bytes - offsets, 0, CHUNK))
    for start, side, size, stride in zip(corner[1:], tensor.box[1:], tensor.sizes[1:], tensor.strides, strict=True):
        indices = start + np.arange(side)[:, None]
        offsets = (indices * stride + offsets).reshape(-1)
        lengths = (((indices >= 0) & (indices < size)) * lengths).reshape(-1)
    return tensor.address + offsets, lengths


def _check_box(tensor: TensorMap, corner: list[int], to: int, thread: int) -> None:
    if len(corner) != len(tensor.sizes):
        raise EmulationError(Fault.TENSOR_MAP, f"the map has {len(tensor.sizes)} dimensions.", thread)
    if tensor.swizzle_bytes not in (0, tensor.box[0] * tensor.element_bytes):
        raise EmulationError(Fault.REFUSED, "a box with rows shorter than its swizzle is not emulated.", thread)
    if corner[0] * tensor.element_bytes % CHUNK:
        detail = f"the box starts at element {corner[0]} of a row, which is not a multiple of {CHUNK} bytes."
        raise EmulationError(Fault.MISALIGNED, detail, thread)
    check_alignment(np.array([thread]), np.array([to]), max(_BOX_ALIGNMENT, 8 * tensor.swizzle_bytes))


def _copy_box(d: Decoder) -> Run:
    rank = int(d.choice("1d", "2d", "3d", "4d", "5d")[0])
    d.flag("tile")
    _bulk_modifiers(d)
    read_to, source, line = d.address(), re.fullmatch(r"\[([^,]+),\{(.*)\}\]", d.operand()), d.line
    if not source or source[2].count(",") != rank - 1:
        raise refusal(f"the source must be a tensor map and {rank} coordinates.")
    reads = [read_to, d.address(f"[{source[1]}]"), d.address(), *(d.source("s32", x) for x in source[2].split(","))]

    def run(block: Block, lanes: Lanes) -> None:
        for thread, issuer in lanes.split(block.threads):
            to, map_address, mbarrier, *corner = (int(read(block.registers)[thread]) for read in reads)
            parts = map_address + np.arange(0, MAP_BYTES, _MAP_ALIGNMENT)
            tensor = decode_map(
                block.load("generic", np.full(len(parts), thread), parts, _MAP_ALIGNMENT, line).tobytes()
            )
            _check_box(tensor, corner, to, thread)
            addresses, lengths = _box_chunks(tensor, corner)
            places = swizzle(to + CHUNK * np.arange(len(addresses)), tensor.swizzle_bytes)
            _deliver(block, issuer, addresses, lengths, places, mbarrier, line)

    return run


OPCODES: Final[dict[str, Opcode]] = {
    "cp.async": _copy,
    "cp.async.commit_group": lambda d: _commit,
    "cp.async.wait_group": _wait,
    "cp.async.wait_all": _wait,
    "cp.async.bulk": _copy_bytes,
    "cp.async.bulk.tensor": _copy_box,
}
