"""A warp group's asynchronous tensor-core instructions.

The product is computed at once, but its registers and its shared memory are out of bounds until the wait.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Final, TypeAlias

import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.clocks import MOST_GROUPS
from bitlathe.emulator.decoder import Decoder, Opcode, Reader, Run, nothing
from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.ops.descriptors import DEPTH_BYTES, chunk_addresses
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
from bitlathe.emulator.types import WARP_GROUP, Array, size_of
from bitlathe.emulator.warp_groups import RegisterAccess, WarpGroup, Wgmma

_Matrix: TypeAlias = Callable[[Block, Lanes], Array]

_MULTIPLY: Final = "wgmma.mma_async.sync.aligned"
_ROWS: Final = 64
_COLUMNS: Final = range(8, 257, 8)
_INTEGER_COLUMNS: Final = (8, 16, 24, *range(32, 257, 16))


def registers_to_watch(kernel: list[Decoder]) -> set[int]:
    """The registers that some wgmma uses, and those that are copied to them."""
    watched = {slot for d in kernel if d.name == _MULTIPLY for slot in d.registers}
    copies = [d.copy for d in kernel if d.copy]
    while sources := {source for to, source in copies if to in watched} - watched:
        watched |= sources
    return watched


def watching(registers: set[int], d: Decoder, run: Run) -> Run:
    """`run`, with a check if it touches any of `registers`."""
    if d.name == _MULTIPLY or registers.isdisjoint(d.registers):
        return run
    access = RegisterAccess(d.line, frozenset(d.registers), frozenset(d.results), d.copy[1] if d.copy else None)

    def watched(block: Block, lanes: Lanes) -> Lanes | None:
        for index, _ in _by_warp_group(lanes):
            block.warp_groups[index].touch(access)
        return run(block, lanes)

    return watched


@lru_cache(maxsize=256)
def _by_warp_group(lanes: Lanes) -> list[tuple[int, Lanes]]:
    return list(lanes.split(np.arange(len(lanes.mask)) // WARP_GROUP))


def _collective(d: Decoder) -> None:
    d.require(90, specific=True)
    d.align(WARP_GROUP)


def _warp_groups(block: Block, lanes: Lanes) -> Iterator[tuple[WarpGroup, Lanes]]:
    for index, group in _by_warp_group(lanes):
        require_whole(block, group, WARP_GROUP)
        yield block.warp_groups[index], group


def _uniform(read: Reader, block: Block, group: Lanes) -> int:
    values = group.pick(read(block.registers))
    if (differs := values != values[0]).any():
        detail = "a descriptor or scale-d differs between the threads of a warp group."
        raise EmulationError(Fault.UNDEFINED, detail, int(group.threads[differs.argmax()]))
    return int(values[0])


def _in_shared(read_descriptor: Reader, type_name: str, extent: int, transposed: bool, line: int) -> _Matrix:
    """A loader of the [extent, k] matrix that a descriptor names in shared memory."""

    def load(block: Block, group: Lanes) -> Array:
        addresses = chunk_addresses(_uniform(read_descriptor, block, group), extent, transposed)
        values = values_of(block.shared.load_for_wgmma(group, addresses, line), type_name)
        return values.reshape(-1, extent).T if transposed else values.reshape(extent, -1)

    return load


def _in_registers(slots: list[int], type_name: str) -> _Matrix:
    return lambda block, group: input_matrix(read_words(block, group, slots), type_name, 16).reshape(_ROWS, -1)


def _multiply(d: Decoder) -> Run:
    _collective(d)
    total_type, a_type, b_type = operand_types(d)
    is_integer, may_transpose = total_type == "s32", size_of(a_type) == 2
    depth = DEPTH_BYTES // size_of(a_type)
    shapes = {f"m64n{columns}k{depth}": columns for columns in (_INTEGER_COLUMNS if is_integer else _COLUMNS)}
    shape, saturating = d.choice(*shapes), is_integer and d.flag("satfinite")
    columns = shapes[shape]

    totals = fragment(d, columns * size_of(total_type) // 8, writable=True)
    a_slots = fragment(d, 4) if d.operands and d.operands[0].startswith("{") else []
    read_a = None if a_slots else d.source("b64")
    read_b, read_keep = d.source("b64"), d.source("pred")
    sign = 1 if is_integer else d.immediate((-1, 1)) * d.immediate((-1, 1))
    a_transposed = may_transpose and not a_slots and d.immediate((0, 1)) == 1
    b_transposed = may_transpose and d.immediate((0, 1)) == 1
    load_a = _in_shared(read_a, a_type, _ROWS, a_transposed, d.line) if read_a else _in_registers(a_slots, a_type)
    load_b = _in_shared(read_b, b_type, columns, b_transposed, d.line)
    d.registers &= {*totals, *a_slots}  # The descriptors are read at once, and so are free to change.
    operation = Wgmma(d.line, shape, frozenset(totals), frozenset(a_slots))

    def run(block: Block, lanes: Lanes) -> None:
        results = []
        for state, group in _warp_groups(block, lanes):
            state.issue(operation, block.clocks.tick(operation.line))
            product = (sign * load_a(block, group)) @ load_b(block, group).T
            old = read_words(block, group, totals) if _uniform(read_keep, block, group) else None
            results.append(accumulate(product.reshape(-1, 16, columns), old, total_type, saturating))
        write_words(block, lanes, totals, np.concatenate(results, axis=1))

    return run


def _fence(d: Decoder) -> Run:
    def run(block: Block, lanes: Lanes) -> None:
        for state, _ in _warp_groups(block, lanes):
            state.fence()

    _collective(d)
    return run


def _commit(d: Decoder) -> Run:
    def run(block: Block, lanes: Lanes) -> None:
        for _, group in _warp_groups(block, lanes):
            block.wgmma_groups.commit(group.warps, block.clocks.now)

    _collective(d)
    return run


def _wait(d: Decoder) -> Run:
    _collective(d)
    pending = d.immediate(range(MOST_GROUPS))

    def run(block: Block, lanes: Lanes) -> None:
        for state, group in _warp_groups(block, lanes):
            finished = block.wgmma_groups.finished_by(group.warps, pending)
            block.clocks.finish(block.clocks.wgmmas + group.warps, finished)
            state.retire(int(finished[0]))

    return run


def _set_register_limit(d: Decoder) -> Run:
    d.require(90, specific=True)
    d.align()  # Not by warp group: in Triton's kernels, a group's warps reach different copies of the instruction.
    d.immediate(range(24, 257, 8))
    return nothing


OPCODES: Final[dict[str, Opcode]] = {
    _MULTIPLY: _multiply,
    "wgmma.fence.sync.aligned": _fence,
    "wgmma.commit_group.sync.aligned": _commit,
    "wgmma.wait_group.sync.aligned": _wait,
    "setmaxnreg.inc.sync.aligned.u32": _set_register_limit,
    "setmaxnreg.dec.sync.aligned.u32": _set_register_limit,
}
