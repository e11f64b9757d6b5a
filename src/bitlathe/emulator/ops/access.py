"""Loads, stores and the conversion of addresses."""

from typing import Final

import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.decoder import Decoder, Opcode, Reader, Run, nothing
from bitlathe.emulator.faults import refusal
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.memory import WINDOW_BITS, WINDOWS
from bitlathe.emulator.shared import CHUNK
from bitlathe.emulator.types import ELEMENTS, STORABLE, size_of

SHARED: Final = ("shared", "shared::cta", "shared::cluster")  # Without clusters, a block is its own cluster.
SCOPES: Final = ("cta", "gpu", "sys")
_EVICTIONS: Final = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_L2_EVICTIONS: Final = tuple(f"L2::{eviction}" for eviction in _EVICTIONS[:-1])


def state_space(d: Decoder, *others: str) -> str:
    """The space that the instruction names, which may be shared memory or one of `others`."""
    return (d.optional(*SHARED, *others) or "generic").partition("::")[0]


def shared_address(d: Decoder, space: str) -> Reader:
    """An operand that must point into shared memory, whether it is given as a generic address or not."""
    read = d.address()
    return read if space == "shared" else lambda registers: read(registers) - (WINDOWS["shared"] << WINDOW_BITS)


def skip_cache_hints(d: Decoder) -> None:
    d.optional(*(f"L1::{eviction}" for eviction in _EVICTIONS))
    d.optional("L2::64B", "L2::128B", "L2::256B")
    if d.flag("L2::cache_hint") and d.operands:
        d.source("b64", d.operands.pop())


def _is_strong(d: Decoder, ordering: str) -> bool:
    semantics = d.optional("weak", "volatile", "relaxed", ordering)
    if semantics in ("relaxed", ordering):
        d.choice(*SCOPES)
    return semantics not in (None, "weak")


def _shape(d: Decoder) -> tuple[str, int]:
    count, type_name = int((d.optional("v2", "v4") or "v1")[1]), d.choice(*STORABLE)
    if count * size_of(type_name) > CHUNK:
        raise refusal(f"an access has at most {CHUNK} bytes.")
    return type_name, count


def _load(d: Decoder) -> Run:
    space = state_space(d, "global", "local", "const", "param", "param::entry")
    polls = _is_strong(d, "acquire") and space in ("global", "generic")
    if space == "global":
        d.flag("nc")
    d.optional("ca", "cg", "cs", "lu", "cv")
    skip_cache_hints(d)
    type_name, count = _shape(d)
    writes = [d.destination(type_name, name, extend=True) for name in d.vector(count)]
    read_address, width, line = d.address(), count * size_of(type_name), d.line

    def run(block: Block, lanes: Lanes) -> Lanes | None:
        addresses = lanes.pick(read_address(block.registers))
        rows = block.load(space, lanes.threads, addresses, width, line)
        for write, values in zip(writes, lanes.spread(rows.view(ELEMENTS[type_name]).T), strict=True):
            write(block.registers, lanes, values)
        return block.poll(lanes, line, addresses, rows) if polls else None

    return run


def _store(d: Decoder) -> Run:
    space = state_space(d, "global", "local")
    _is_strong(d, "release")
    d.optional("wb", "cg", "cs", "wt")
    skip_cache_hints(d)
    type_name, count = _shape(d)
    read_address, line = d.address(), d.line
    reads = [d.source(type_name, name, truncate=True) for name in d.vector(count)]

    def run(block: Block, lanes: Lanes) -> None:
        rows = np.ascontiguousarray(lanes.pick(np.array([read(block.registers) for read in reads]).T))
        block.store(space, lanes.threads, lanes.pick(read_address(block.registers)), rows.view(np.uint8), line)

    return run


def _convert_address(d: Decoder) -> Run:
    convert = np.subtract if d.flag("to") else np.add
    space = d.choice(*SHARED, "global", "local", "const", "param").partition("::")[0]
    base = np.uint64(WINDOWS.get(space, 0) << WINDOW_BITS)
    return d.lanewise(lambda address: convert(address, base), d.choice("u64"), "u64")


def _prefetch(d: Decoder) -> Run:
    d.optional("global", "local", "const", "param")
    if d.choice("L1", "L2", "tensormap", *_L2_EVICTIONS) == "tensormap":
        d.require(90)
    d.address()
    return nothing


def _create_policy(d: Decoder) -> Run:
    d.choice(*_L2_EVICTIONS)
    d.optional(*_L2_EVICTIONS)
    d.operands[1:] = ["0"]  # The fraction, like the policy, changes no result.
    return d.lanewise(lambda zero: zero, d.choice("b64"), "b64")


OPCODES: Final[dict[str, Opcode]] = {
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "cvta": _convert_address,
    "prefetch": _prefetch,
    "createpolicy.fractional": _create_policy,
}
