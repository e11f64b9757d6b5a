"""Branches, exits, named barriers and fences."""

from collections.abc import Callable
from typing import Final

import numpy as np

from bitlathe.emulator.block import Block, BusyMemory
from bitlathe.emulator.decoder import Decoder, Opcode, Run, nothing
from bitlathe.emulator.faults import EmulationError, Fault, refusal
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.ops.access import SCOPES, SHARED
from bitlathe.emulator.types import ELEMENTS

_REDUCTIONS: Final[dict[str, tuple[str, Callable[[int, int], int]]]] = {
    "popc": ("u32", lambda votes, voters: votes),
    "and": ("pred", lambda votes, voters: votes == voters),
    "or": ("pred", lambda votes, voters: votes > 0),
}


def _find_label(d: Decoder, label: str) -> int:
    index = d.statement.scope.label(label)
    if index is None:
        raise refusal(f"the label {label} is not defined.")
    return index


def _branch(d: Decoder) -> Run:
    d.flag("uni")
    d.jumps = (_find_label(d, d.operand()),)
    return nothing


def _branch_by_table(d: Decoder) -> Run:
    d.flag("uni")
    d.choose_jump, name = d.source("u32"), d.operand()
    if not (labels := d.statement.scope.jump_tables.get(name)):
        raise refusal(f"{name} is not a list of .branchtargets.")
    d.jumps = tuple(_find_label(d, label) for label in labels)
    return nothing


def _exit(d: Decoder) -> Run:
    def run(block: Block, lanes: Lanes) -> Lanes:
        block.live -= lanes
        if not block.live and isinstance(block.memory, BusyMemory) and not block.memory.waited:
            detail = "the block ends with no griddepcontrol.wait, so the next kernel could overtake the one ahead."
            raise EmulationError(Fault.MISSING_WAIT, detail, lanes.first)
        block.progress += 1
        block.barriers.settle(block.live)
        return lanes

    d.flag("uni")
    return run


def _trap(block: Block, lanes: Lanes) -> None:
    raise EmulationError(Fault.TRAP, "the kernel aborted.")


def _barrier(d: Decoder) -> Run:
    d.flag("cta")
    if d.name == "bar" or d.flag("aligned"):
        d.align()
    action = d.choice("sync", "arrive", "red")
    vote = _vote(d) if action == "red" else None
    read_name = d.source("u32")
    read_count = d.source("u32") if d.operands or action == "arrive" else None

    def run(block: Block, lanes: Lanes) -> Lanes | None:
        held_before = block.barriers.held
        for name, part in lanes.split(read_name(block.registers)):
            count = int(read_count(block.registers)[part.first]) if read_count else None
            if vote:
                vote(block, part, name, count)
            block.barriers.arrive(name, count, part, block.live, wait=action != "arrive")
        # The last to arrive stop too if they free others, so that all go on as one.
        return lanes if block.barriers.held is not held_before else None

    return run


def _vote(d: Decoder) -> Callable[[Block, Lanes, int, int | None], None]:
    type_name, reduce = _REDUCTIONS[d.choice(*_REDUCTIONS)]
    write = d.destination(d.choice(type_name))
    read = d.source("pred", d.operands.pop() if d.operands else None)

    def vote(block: Block, lanes: Lanes, name: int, count: int | None) -> None:
        def on_end(votes: int, voters: int) -> None:
            write(block.registers, lanes, np.full(len(lanes.mask), reduce(votes, voters), ELEMENTS[type_name]))

        block.barriers.vote(name, count, lanes.where(read(block.registers)).count, on_end)

    return vote


def _fence(d: Decoder) -> Run:
    """`fence` and `membar`, which do nothing, since the emulator makes one access at a time."""
    d.optional("sc", "acq_rel", "acquire", "release")
    d.choice(*(("cta", "gl", "sys") if d.name == "membar" else SCOPES))
    return nothing


def _fence_proxy(d: Decoder) -> Run:
    d.require(90)
    if d.optional("global", *SHARED[1:]) == "global":
        return nothing
    return lambda block, lanes: block.clocks.fence_proxy(lanes)


def _fence_mbarrier_init(d: Decoder) -> Run:
    d.require(90)
    return nothing


def _fence_tensor_map(d: Decoder) -> Run:
    d.require(90)
    d.choice(*SCOPES)
    if d.choice("acquire", "release") == "acquire":
        d.address()
        d.immediate([128])
    return nothing


def _grid_dependency(d: Decoder) -> Run:
    d.require(90)
    return Block.wait_for_previous_kernel if d.choice("wait", "launch_dependents") == "wait" else nothing


def _sleep(d: Decoder) -> Run:
    d.source(d.choice("u32"))
    return nothing


OPCODES: Final[dict[str, Opcode]] = {
    "bra": _branch,
    "brx.idx": _branch_by_table,
    "ret": _exit,
    "exit": _exit,
    "trap": lambda d: _trap,
    "bar": _barrier,
    "barrier": _barrier,
    "fence": _fence,
    "membar": _fence,
    "fence.proxy.async": _fence_proxy,
    "fence.mbarrier_init.release.cluster": _fence_mbarrier_init,
    "fence.proxy.tensormap::generic": _fence_tensor_map,
    "griddepcontrol": _grid_dependency,
    "nanosleep": _sleep,
}
