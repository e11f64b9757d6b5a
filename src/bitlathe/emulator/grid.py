"""Launching a kernel: its arguments, the layout of its variables, and the order of its blocks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, TypeAlias

import numpy as np

from bitlathe.emulator.block import Block, Resources
from bitlathe.emulator.counters import Counters, LineCounters
from bitlathe.emulator.decoder import Slot
from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.lanes import lanes_of
from bitlathe.emulator.memory import Memory
from bitlathe.emulator.module import DecodedKernel, Module
from bitlathe.emulator.scheduler import Scheduler
from bitlathe.emulator.shared import SHARED_START
from bitlathe.emulator.special import SPECIAL_REGISTERS, Position
from bitlathe.emulator.syntax import Variable
from bitlathe.emulator.types import ELEMENTS, WARP, Array

Argument: TypeAlias = int | float | bytes

_LARGEST_GRID: Final = ((1 << 31) - 1, 65535, 65535)
_LARGEST_BLOCK: Final = (1024, 1024, 64)
_MOST_THREADS: Final = 1024
_STATIC_SHARED_KIB: Final = 48
_SHARED_KIB: Final = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
_PATIENCE: Final = 256  # A wait may give up after some tries, so one fruitless look is not yet a deadlock.


def launch(
    module: Module,
    name: str,
    memory: Memory,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    arguments: Sequence[Argument],
    shared_bytes: int = 0,
    *,
    step_limit: int = 5_000_000,
    overlaps: bool = False,
) -> Counters:
    """Run a kernel to its end. A block that takes more than `step_limit` steps counts as looping for ever.

    If it `overlaps` the kernel ahead of it, as a dependent launch may, it must wait before it touches global memory.
    """
    if name not in module.kernels:
        raise _bad_launch(f"the module has no kernel {name!r}, only {sorted(module.kernels)}.")
    kernel = module.kernels[name]
    grid, block = _extents("grid", grid, _LARGEST_GRID), _extents("block", block, _LARGEST_BLOCK)
    _check_block(kernel, block)
    variables = list(dict.fromkeys(slot.content for slot in kernel.slots if isinstance(slot.content, Variable)))
    shared, shared_end = _lay_out_shared(variables, shared_bytes, module.target.sm)
    local, local_bytes = _lay_out((variable for variable in variables if variable.space == "local"), 0)
    parameters, packed = _pack(kernel, arguments)
    addresses = shared | local | parameters | _load_tables(module, variables, memory)

    threads = np.arange(math.prod(block) + -math.prod(block) % WARP)
    live = lanes_of(threads < math.prod(block))
    registers = _initial_registers(kernel.slots, addresses, len(threads))
    specials = [(number, slot.content) for number, slot in enumerate(kernel.slots) if isinstance(slot.content, str)]
    resources = Resources(memory, packed, shared_end, local_bytes, _blank_counters(kernel), overlaps)

    def schedulers() -> Iterator[Scheduler]:
        for z, y, x in np.ndindex(*grid[::-1]):
            position = Position(threads, block, (x, y, z), grid, shared_bytes)
            for number, special in specials:
                value = np.broadcast_to(SPECIAL_REGISTERS[special](position), threads.shape)
                registers[number] = value.astype(kernel.slots[number].dtype)
            yield Scheduler(kernel, Block((x, y, z), live, registers.copy(), resources), step_limit)

    with np.errstate(all="ignore"):
        _run_blocks(schedulers())
    return Counters({number: line for number, line in resources.counters.items() if line.instructions})


def _run_blocks(schedulers: Iterable[Scheduler]) -> None:
    spinning = []
    for scheduler in schedulers:
        scheduler.advance()
        if scheduler.block.live and scheduler.block.polls:  # A later block may yet set its flag.
            spinning.append(scheduler)
        else:
            _finish([scheduler])
    _finish(spinning)


def _finish(schedulers: list[Scheduler]) -> None:
    fruitless = 0
    while schedulers := [scheduler for scheduler in schedulers if scheduler.block.live]:
        before = [scheduler.block.progress for scheduler in schedulers]
        for scheduler in schedulers:
            scheduler.advance()
        fruitless = fruitless + 1 if before == [scheduler.block.progress for scheduler in schedulers] else 0
        if fruitless == _PATIENCE:
            raise schedulers[0].deadlock()


def _bad_launch(detail: str) -> EmulationError:
    return EmulationError(Fault.LAUNCH, detail)


def _extents(what: str, given: int | Sequence[int], largest: tuple[int, ...]) -> tuple[int, ...]:
    extents = tuple(int(extent) for extent in np.atleast_1d(given))
    extents += (1,) * (3 - len(extents))
    if len(extents) > 3 or not all(1 <= extent <= most for extent, most in zip(extents, largest, strict=True)):
        raise _bad_launch(f"the {what} is {extents}, but must be from (1, 1, 1) to {largest}.")
    return extents


def _check_block(kernel: DecodedKernel, block: tuple[int, ...]) -> None:
    most = min(math.prod(kernel.tuning.get("maxntid", [_MOST_THREADS])), _MOST_THREADS)
    if math.prod(block) > most:
        raise _bad_launch(f"the block is {block}, but {kernel.name} allows at most {most} threads.")
    if block != (required := (*kernel.tuning.get("reqntid", block), 1, 1)[:3]):
        raise _bad_launch(f"the block is {block}, but {kernel.name} requires {required}.")


def _lay_out(variables: Iterable[Variable], start: int) -> tuple[dict[Variable, int], int]:
    """Each variable's address, and where the last one ends."""
    addresses = {}
    for variable in variables:
        addresses[variable] = start + -start % variable.alignment
        start = addresses[variable] + variable.nbytes
    return addresses, start


def _lay_out_shared(variables: list[Variable], dynamic_bytes: int, sm: int) -> tuple[dict[Variable, int], int]:
    shared = [variable for variable in variables if variable.space == "shared"]
    addresses, static_end = _lay_out((variable for variable in shared if variable.nbytes), SHARED_START)
    dynamic = [variable for variable in shared if not variable.nbytes]  # They all start at the same address.
    start = static_end + -static_end % max((variable.alignment for variable in dynamic), default=1)
    static_bytes, most = static_end - SHARED_START, _SHARED_KIB.get(sm, _STATIC_SHARED_KIB) << 10
    if static_bytes > _STATIC_SHARED_KIB << 10 or not 0 <= dynamic_bytes <= most - (start - SHARED_START):
        raise _bad_launch(
            f"the kernel has {static_bytes} static and {dynamic_bytes} dynamic bytes of shared memory, "
            f"but sm_{sm} allows {_STATIC_SHARED_KIB << 10} static and {most} in all."
        )
    return addresses | dict.fromkeys(dynamic, start), start + dynamic_bytes


def _load_tables(module: Module, variables: list[Variable], memory: Memory) -> dict[Variable, int]:
    """A module's .global and .const variables are made once in each memory, and keep their values."""
    tables = [variable for variable in variables if variable.space in ("global", "const")]
    loaded = memory.variables.setdefault(module, {})
    for table in tables:
        if table.name not in loaded:
            loaded[table.name] = memory.allocate(table.nbytes, table.space)
            memory.write(loaded[table.name], np.frombuffer(table.initial.ljust(table.nbytes, b"\0"), np.uint8))
    return {table: loaded[table.name] for table in tables}


def _pack(kernel: DecodedKernel, arguments: Sequence[Argument]) -> tuple[dict[Variable, int], Array]:
    if len(arguments) != len(kernel.parameters):
        raise _bad_launch(f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(arguments)}.")
    offsets, nbytes = _lay_out(kernel.parameters, 0)
    packed = np.zeros(nbytes, np.uint8)
    for (parameter, offset), argument in zip(offsets.items(), arguments, strict=True):
        packed[offset : offset + parameter.nbytes] = np.frombuffer(_encode(parameter, argument), np.uint8)
    return offsets, packed


def _encode(parameter: Variable, argument: Argument) -> bytes:
    size, kind = parameter.nbytes, "array" if parameter.is_array else parameter.type[0]
    if isinstance(argument, bytes):
        if len(argument) == size:
            return argument
    elif kind == "f" or (kind == "b" and size >= 4 and isinstance(argument, float | np.floating)):
        return np.array(argument, ELEMENTS[f"f{8 * size}"]).tobytes()
    elif kind != "array" and isinstance(argument, int | np.integer) and -(256**size) // 2 <= argument < 256**size:
        return (int(argument) % (1 << 8 * size)).to_bytes(size, "little")
    raise _bad_launch(f"{argument!r} does not fit {parameter.name}, which is {size} bytes of .{parameter.type}.")


def _initial_registers(slots: list[Slot], addresses: dict[Variable, int], threads: int) -> list[Array]:
    noise = np.random.default_rng(0).integers(0, 1 << 64, threads + len(slots), np.uint64)
    garbage = {dtype: noise.astype(dtype) for dtype in map(np.dtype, "BHIQ")} | {np.dtype(bool): noise % 2 == 0}
    registers = []
    for number, slot in enumerate(slots):
        value = addresses[slot.content] if isinstance(slot.content, Variable) else slot.content
        if isinstance(value, int):
            registers.append(np.full(threads, value, np.uint64).astype(slot.dtype))
        else:
            registers.append(garbage[slot.dtype][number : number + threads])
    return registers


def _blank_counters(kernel: DecodedKernel) -> dict[int, LineCounters]:
    counters: dict[int, LineCounters] = {}
    for instruction in kernel.code:
        line = counters.setdefault(instruction.line, LineCounters(instruction.line, ""))
        line.text = f"{line.text} {instruction.text}".lstrip()
    return counters
