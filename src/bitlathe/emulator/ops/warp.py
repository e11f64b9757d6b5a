"""Instructions in which the lanes named by a mask take part together."""

from collections.abc import Callable
from typing import Final

import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.decoder import Decoder, Opcode, Reader, Run
from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.types import WARP, Array

_SOURCE_LANES: Final[dict[str, Callable[[Array, Array, Array], Array]]] = {
    "up": lambda lane, b, segment: lane - b,
    "down": lambda lane, b, segment: lane + b,
    "bfly": lambda lane, b, segment: lane ^ b,
    "idx": lambda lane, b, segment: lane & segment | b & ~segment,
}
_VOTES: Final[dict[str, Callable[[Array, Array], Array]]] = {
    "ballot": lambda votes, voters: votes,
    "all": lambda votes, voters: votes == voters,
    "any": lambda votes, voters: votes != 0,
    "uni": lambda votes, voters: (votes == 0) | (votes == voters),
}
_REDUCTIONS: Final[dict[str, np.ufunc]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _ballot(mask: Array) -> Array:
    """For each thread, a word with a bit for each lane of its warp."""
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(WARP)


def _members(d: Decoder) -> Reader:
    """A reader of the member mask, the last operand. A thread waits for all the lanes in it that have not exited."""
    read = d.source("b32", d.operands.pop() if d.operands else None)

    def gather(block: Block, lanes: Lanes) -> Lanes:
        members = read(block.registers)
        if strangers := lanes.where(members >> block.threads % WARP & 1 == 0):
            raise EmulationError(Fault.UNDEFINED, "the thread is not in its own mask of members.", strangers.first)
        if lanes is not block.live:
            lanes = lanes.where(members & _ballot((block.live - lanes).mask) == 0)
        block.converge(lanes)
        return lanes

    d.gather = gather
    return read


def _shuffle(d: Decoder) -> Run:
    mode, read_members = d.choice(*_SOURCE_LANES), _members(d)
    write, write_in_range = d.destinations(d.choice("b32"), "pred")
    read_a, read_b, read_c = d.source("b32"), d.source("s32"), d.source("s32")

    def run(block: Block, lanes: Lanes) -> None:
        registers, lane = block.registers, block.threads % WARP
        c = read_c(registers)
        segment = c >> 8 & 31
        source = _SOURCE_LANES[mode](lane, read_b(registers) & 31, segment)
        bound = lane & segment | c & 31 & ~segment
        in_range = source >= bound if mode == "up" else source <= bound
        source = np.where(in_range, source, lane)
        present = (read_members(registers) & _ballot(lanes.mask)) >> source & 1 == 1
        values = read_a(registers)[block.threads - lane + source]
        # What comes from an absent lane is unspecified, but may go unused. Garbage is the honest answer.
        write(registers, lanes, np.where(present, values, ~values))
        write_in_range(registers, lanes, in_range)

    return run


def _vote(d: Decoder) -> Run:
    mode, read_members = d.choice(*_VOTES), _members(d)
    write, read = d.destination(d.choice("b32" if mode == "ballot" else "pred")), d.source("pred")

    def run(block: Block, lanes: Lanes) -> None:
        voters = read_members(block.registers) & _ballot(lanes.mask)
        write(block.registers, lanes, _VOTES[mode](_ballot(read(block.registers)) & voters, voters))

    return run


def _member_groups(block: Block, lanes: Lanes, members: Array) -> list[Lanes]:
    return [group for _, group in lanes.split(block.threads // WARP << 32 | members)]


def _reduce(d: Decoder) -> Run:
    operation, read_members = d.choice(*_REDUCTIONS), _members(d)
    type_name = d.choice(*(("u32", "s32") if operation in ("add", "min", "max") else ("b32",)))
    write, read = d.destination(type_name), d.source(type_name)

    def run(block: Block, lanes: Lanes) -> None:
        values = read(block.registers).copy()
        for group in _member_groups(block, lanes, read_members(block.registers)):
            values[group.threads] = _REDUCTIONS[operation].reduce(values[group.threads], dtype=values.dtype)
        write(block.registers, lanes, values)

    return run


def _elect(d: Decoder) -> Run:
    d.require(90)
    read_members = _members(d)
    write_leader, write_elected = d.destinations("b32", "pred")

    def run(block: Block, lanes: Lanes) -> None:
        candidates = read_members(block.registers) & _ballot(lanes.mask)
        leader = np.bitwise_count(~candidates & candidates - 1).astype(np.uint32)
        write_leader(block.registers, lanes, leader)
        write_elected(block.registers, lanes, leader == block.threads % WARP)

    return run


def _synchronise(d: Decoder) -> Run:
    read_members = _members(d)

    def run(block: Block, lanes: Lanes) -> None:
        for group in _member_groups(block, lanes, read_members(block.registers)):
            block.clocks.assign(group, block.clocks.release(group))

    return run


def _active_mask(d: Decoder) -> Run:
    write = d.destination(d.choice("b32"))
    return lambda block, lanes: write(block.registers, lanes, _ballot(lanes.mask))


OPCODES: Final[dict[str, Opcode]] = {
    "shfl.sync": _shuffle,
    "vote.sync": _vote,
    "redux.sync": _reduce,
    "elect.sync": _elect,
    "bar.warp.sync": _synchronise,
    "activemask": _active_mask,
}
