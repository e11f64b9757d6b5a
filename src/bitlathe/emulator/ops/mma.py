"""A warp's tensor-core instructions: mma, and the loads and stores of its fragments."""

from collections.abc import Callable
from typing import Final

import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.decoder import Decoder, Opcode, Run
from bitlathe.emulator.faults import EmulationError, Fault, refusal
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.ops.access import shared_address, state_space
from bitlathe.emulator.ops.fragments import (
    accumulate,
    fragment,
    input_matrix,
    operand_types,
    read_words,
    require_whole,
    values_of,
    write_words,
)
from bitlathe.emulator.shared import CHUNK
from bitlathe.emulator.syntax import literal
from bitlathe.emulator.types import WARP, Array, size_of

_SCALED: Final = {  # By the kind: the types of the inputs, the depth, and the scales in a row for each type of scale.
    "kind::mxf8f6f4": (("e4m3", "e5m2"), 32, {"ue8m0": 1}),
    "kind::mxf4nvf4": (("e2m1",), 64, {"ue8m0": 2, "ue4m3": 4}),
}


def _multiply(d: Decoder) -> Run:
    if d.flag("block_scale"):
        return _multiply_scaled(d)
    total_type, a_type, b_type = operand_types(d)
    d.choice(total_type)

    if a_type in ("e4m3", "e5m2"):
        d.require(89)
    tiles = {f"m16n8k{count * CHUNK // size_of(a_type)}": count for count in (1, 2)}
    depth = tiles[d.choice(*tiles)]
    d.choice("row")
    d.choice("col")
    saturating = total_type == "s32" and d.flag("satfinite")
    d.align()
    results = fragment(d, size_of(total_type), writable=True)
    a, b, c = fragment(d, 2 * depth), fragment(d, depth), fragment(d, len(results), total_type)

    def run(block: Block, lanes: Lanes) -> None:
        require_whole(block, lanes)
        left = input_matrix(read_words(block, lanes, a), a_type, 16)
        right = input_matrix(read_words(block, lanes, b), b_type, 8)
        product = left @ right.transpose(0, 2, 1)
        write_words(block, lanes, results, accumulate(product, read_words(block, lanes, c), total_type, saturating))

    return run


def _multiply_scaled(d: Decoder) -> Run:
    d.require(120, specific=True)
    inputs, depth, counts = _SCALED[d.choice(*_SCALED)]
    a_type, b_type, scale_type = d.choice(*inputs), d.choice(*inputs), d.choice(*counts)
    count = counts[scale_type]
    for modifier in (f"m16n8k{depth}", "row", "col", f"scale_vec::{count}X", "f32", "f32"):
        d.choice(modifier)
    d.align()
    results, a, b, c = fragment(d, 4, writable=True), fragment(d, 4), fragment(d, 2), fragment(d, 4, "f32")
    a_scales, b_scales = (_scales(d, scale_type, count, halves) for halves in (2, 1))

    def run(block: Block, lanes: Lanes) -> None:
        require_whole(block, lanes)
        left = input_matrix(read_words(block, lanes, a), a_type, 16) * a_scales(block, lanes).repeat(depth // count, 2)
        right = input_matrix(read_words(block, lanes, b), b_type, 8) * b_scales(block, lanes).repeat(depth // count, 2)
        product = left @ right.transpose(0, 2, 1)
        write_words(block, lanes, results, accumulate(product, read_words(block, lanes, c), "f32", False))

    return run


def _scales(d: Decoder, type_name: str, count: int, halves: int) -> Callable[[Block, Lanes], Array]:
    """A reader of an operand's scales, as [warp, row, group]. Of each four lanes, one gives a row of each 8 rows."""
    slots, (byte, thread) = [d.slot(d.operand(), "b32")], map(literal, d.vector(2))
    if not (
        isinstance(byte, int) and byte in range(0, 4, count) and isinstance(thread, int) and 0 <= thread < 4 // halves
    ):
        raise refusal(f"the selector {{{byte}, {thread}}} names no scales.")

    def read(block: Block, lanes: Lanes) -> Array:
        quads = read_words(block, lanes, slots).view(np.uint8).reshape(-1, 8, 4, 4)
        codes = quads[:, :, thread * halves : (thread + 1) * halves, byte : byte + count]
        if type_name == "ue4m3" and (codes >> 7).any():
            raise EmulationError(Fault.UNDEFINED, "a scale of type .ue4m3 has its top bit set.")
        return values_of(codes.transpose(0, 2, 1, 3).copy(), type_name).reshape(-1, 8 * halves, count)

    return read


def _matrix_modifiers(d: Decoder) -> tuple[int, bool, str]:
    d.choice("m8n8")
    d.choice("b16")
    d.align()
    return int(d.choice("x1", "x2", "x4")[1]), d.flag("trans"), state_space(d)


def _row_holders(block: Block, lanes: Lanes, count: int) -> Array:
    """The threads that give the address of a row: eight for each matrix."""
    require_whole(block, lanes)
    return lanes.threads.reshape(-1, WARP)[:, : 8 * count].reshape(-1)


def _load_matrices(d: Decoder) -> Run:
    count, transposed, space = _matrix_modifiers(d)
    slots, read_address, line = fragment(d, count, writable=True), shared_address(d, space), d.line

    def run(block: Block, lanes: Lanes) -> None:
        threads = _row_holders(block, lanes, count)
        addresses = read_address(block.registers)[threads]
        matrices = block.shared.load(threads, addresses, CHUNK, line, by_warp=True).view(np.uint16)
        block.clocks.converge(lanes.warps)
        block.counters[line].count_shared(threads, addresses, CHUNK)
        halves = matrices.reshape(-1, count, 8, 8).transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
        write_words(block, lanes, slots, halves.copy().reshape(count, -1).view(np.uint32))

    return run


def _store_matrices(d: Decoder) -> Run:
    d.require(90)
    count, transposed, space = _matrix_modifiers(d)
    read_address, slots, line = shared_address(d, space), fragment(d, count), d.line

    def run(block: Block, lanes: Lanes) -> None:
        threads = _row_holders(block, lanes, count)
        halves = read_words(block, lanes, slots).view(np.uint16).reshape(count, -1, 8, 8)
        rows = halves.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3)).copy().reshape(-1, 8)
        block.store("shared", threads, read_address(block.registers)[threads], rows.view(np.uint8), line)

    return run


OPCODES: Final[dict[str, Opcode]] = {
    "mma.sync.aligned": _multiply,
    "ldmatrix.sync.aligned": _load_matrices,
    "stmatrix.sync.aligned": _store_matrices,
}
