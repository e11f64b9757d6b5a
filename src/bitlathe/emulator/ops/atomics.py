"""atom and red. Threads that want the same address take turns, in the order of their numbers."""

from collections.abc import Callable, Iterator
from typing import Final

import numpy as np

from bitlathe.emulator.block import Block, resolve
from bitlathe.emulator.decoder import Decoder, Opcode, Run
from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.ops.access import SCOPES, skip_cache_hints, state_space
from bitlathe.emulator.rounding import flush
from bitlathe.emulator.types import BITS, ELEMENTS, FLOATS, WORDS, Array, size_of, storage_of


def _compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


_UPDATES: Final[dict[str, tuple[Callable[..., Array], tuple[str, ...]]]] = {
    "add": (np.add, ("u32", "s32", "u64", *FLOATS)),
    "min": (np.minimum, WORDS),
    "max": (np.maximum, WORDS),
    "and": (np.bitwise_and, BITS[1:]),
    "or": (np.bitwise_or, BITS[1:]),
    "xor": (np.bitwise_xor, BITS[1:]),
    "inc": (lambda old, limit: np.where(old >= limit, 0, old + 1), ("u32",)),
    "dec": (lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1), ("u32",)),
    "exch": (lambda old, new: new, BITS[1:]),
    "cas": (_compare_and_swap, BITS),
}


def _turns(addresses: Array) -> Iterator[Array]:
    """The indices of `addresses`, in batches within which no address repeats."""
    waiting = np.arange(len(addresses))
    while len(waiting):
        first = np.unique(addresses[waiting], return_index=True)[1]
        yield waiting[first]
        waiting = np.delete(waiting, first)


def _update(
    block: Block, space: str, threads: Array, addresses: Array, operands: Array, update: Callable[..., Array], line: int
) -> Array:
    """Apply an atomic update with `operands` [operand, thread, element]. Returns the old values, [thread, element]."""
    found: Array = np.empty_like(operands[0])
    width = found[0].nbytes
    if space == "shared":
        rows = block.shared.atomically(threads, addresses, width, line).reshape(-1, width).view(found.dtype)
        for turn in _turns(addresses):
            found[turn] = rows[addresses[turn] // width]
            rows[addresses[turn] // width] = update(found[turn], *operands[:, turn])
        block.counters[line].count_shared(threads, addresses, width)
        return found
    if space != "global":
        raise EmulationError(Fault.UNDEFINED, f".{space} memory has no atomic operations.", int(threads[0]))
    for turn in _turns(addresses):
        found[turn] = block.memory.load(threads[turn], addresses[turn], width, "global").view(found.dtype)
        if found.dtype == np.float32:  # Global memory's adder flushes subnormal numbers, and shared memory's does not.
            new = flush(update(flush(found[turn]), *flush(operands[:, turn])))
        else:
            new = update(found[turn], *operands[:, turn])
        block.memory.store(threads[turn], addresses[turn], np.ascontiguousarray(new).view(np.uint8))
        block.progress += new.tobytes() != found[turn].tobytes()
    block.counters[line].count_global(threads, addresses, width)
    return found


def _atomic(d: Decoder) -> Run:
    returns, space = d.name == "atom", state_space(d, "global")
    d.optional("relaxed", "release", *(("acquire", "acq_rel") if returns else ()))
    d.optional(*SCOPES)
    skip_cache_hints(d)
    operation = d.choice(*(name for name in _UPDATES if returns or name not in ("exch", "cas")))
    update, types = _UPDATES[operation]
    type_name, count = d.choice(*types), int((d.optional("v2", "v4", "v8") or "v1")[1])
    if type_name in FLOATS and ELEMENTS[type_name].itemsize == 2:
        d.choice("noftz")
    if count > 1 or type_name.startswith("bf16"):
        d.require(90)
    writes = [d.destination(type_name, name) for name in d.vector(count)] if returns else []
    read_address, line, storage = d.address(), d.line, storage_of(type_name)
    slots = [[d.slot(name, type_name) for name in d.vector(count)] for _ in range(1 + (operation == "cas"))]

    def run(block: Block, lanes: Lanes) -> Lanes | None:
        addresses = lanes.pick(read_address(block.registers))
        bits = np.array([np.column_stack([lanes.pick(block.registers[slot]) for slot in vector]) for vector in slots])
        operands = bits.view(ELEMENTS[type_name])
        found = np.empty((lanes.count, count * size_of(type_name)), np.uint8)
        for actual, part, within in resolve(addresses) if space == "generic" else [(space, slice(None), addresses)]:
            old = _update(block, actual or "global", lanes.threads[part], within, operands[:, part], update, line)
            found[part] = old.view(np.uint8)
        for write, values in zip(writes, lanes.spread(found.view(storage).T), strict=False):
            write(block.registers, lanes, values)
        return block.poll(lanes, line, addresses, found) if returns else None

    return run


OPCODES: Final[dict[str, Opcode]] = {"atom": _atomic, "red": _atomic}
