"""The instructions on mbarriers."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from bitlathe.emulator.barriers import MBarrier
from bitlathe.emulator.block import Block
from bitlathe.emulator.clocks import GENERIC
from bitlathe.emulator.decoder import Decoder, Opcode, Reader, Run
from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.ops.access import shared_address, state_space


def _address(d: Decoder) -> Reader:
    d.choice("b64")
    return shared_address(d, state_space(d))


def _each(block: Block, lanes: Lanes, read_address: Reader) -> Iterator[tuple[MBarrier, Lanes]]:
    for address, part in lanes.split(read_address(block.registers)):
        yield block.mbarrier(address, part), part


def _orders(d: Decoder, ordering: str) -> bool:
    d.optional("cta", "cluster")
    return d.optional(ordering, "relaxed") != "relaxed"


def _init(d: Decoder) -> Run:
    read_address, read_count, line = _address(d), d.source("u32"), d.line

    def run(block: Block, lanes: Lanes) -> None:
        for address, part in lanes.split(read_address(block.registers)):
            block.shared.reserve(part.first, address, line)
            block.mbarriers[address] = MBarrier(int(read_count(block.registers)[part.first]), part.first, block.clocks)

    return run


def _invalidate(d: Decoder) -> Run:
    read_address = _address(d)

    def run(block: Block, lanes: Lanes) -> None:
        for address, part in lanes.split(read_address(block.registers)):
            block.mbarrier(address, part)
            del block.mbarriers[address]
            block.shared.unreserve(address)

    return run


def _arrive(d: Decoder) -> Run:
    releases, expects = _orders(d, "release"), d.flag("expect_tx")
    write_state, read_address = d.destination("b64"), _address(d)
    if expects or d.operands:
        d.require(90)
    read_bytes = d.source("u32", None if expects else "0")
    read_count = d.source("u32", None if d.operands and not expects else "1")

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        for mbarrier, part in _each(block, lanes, read_address):
            if releases:
                block.converge(part)
                mbarrier.publish(block.clocks.release(part))
            state = np.full(len(part.mask), mbarrier.phase, np.uint64)
            mbarrier.update(int(part.pick(read_count(registers)).sum()), int(part.pick(read_bytes(registers)).sum()))
            write_state(registers, part, state)
        block.progress += 1

    return run


def _expect_bytes(d: Decoder) -> Run:
    d.require(90)
    _orders(d, "relaxed")
    read_address, read_bytes = _address(d), d.source("u32")

    def run(block: Block, lanes: Lanes) -> None:
        for mbarrier, part in _each(block, lanes, read_address):
            mbarrier.update(nbytes=int(part.pick(read_bytes(block.registers)).sum()))
        block.progress += 1

    return run


def _arrive_after_copies(d: Decoder) -> Run:
    counts, read_address = d.flag("noinc"), _address(d)

    def run(block: Block, lanes: Lanes) -> None:
        for mbarrier, part in _each(block, lanes, read_address):
            mbarrier.clock[GENERIC, block.clocks.copies + part.threads] = block.clocks.now
            mbarrier.update(arrivals=part.count * counts)
        block.progress += 1

    return run


def _wait(d: Decoder) -> Run:
    tries, by_parity = d.name.endswith("try_wait"), d.flag("parity")
    if tries:
        d.require(90)
    d.flag("acquire")
    d.optional("cta", "cluster")
    write, read_address, read_phase = d.destination("pred"), _address(d), d.source("u32" if by_parity else "b64")
    if tries and d.operands:
        d.source("u32")  # A time limit.

    def run(block: Block, lanes: Lanes) -> Lanes:
        phases, failed = read_phase(block.registers), lanes
        if by_parity and (wrong := lanes.where(phases > 1)):
            raise EmulationError(Fault.UNDEFINED, f"the parity is {phases[wrong.first]}, not 0 or 1.", wrong.first)
        for mbarrier, part in _each(block, lanes, read_address):
            failed -= mbarrier.test(part, phases)
        write(block.registers, lanes, ~failed.mask)
        return block.spin(failed)

    return run


OPCODES: Final[dict[str, Opcode]] = {
    "mbarrier.init": _init,
    "mbarrier.inval": _invalidate,
    "mbarrier.arrive": _arrive,
    "mbarrier.expect_tx": _expect_bytes,
    "mbarrier.test_wait": _wait,
    "mbarrier.try_wait": _wait,
    "cp.async.mbarrier.arrive": _arrive_after_copies,
}
