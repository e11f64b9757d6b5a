"""A module's kernels, with every instruction decoded once."""

from dataclasses import dataclass

from bitlathe.emulator.decoder import Decoder, Gather, Reader, Run, Slot
from bitlathe.emulator.faults import EmulationError, refusal
from bitlathe.emulator.flow import ranks
from bitlathe.emulator.ops import find_opcode
from bitlathe.emulator.ops.wgmma import registers_to_watch, watching
from bitlathe.emulator.syntax import Entry, Statement, Target, Variable, read_module


@dataclass(frozen=True, slots=True)
class DecodedInstruction:
    line: int
    text: str
    run: Run
    guard: Reader | None
    gather: Gather | None
    jumps: tuple[int, ...]
    choose_jump: Reader | None


@dataclass(frozen=True, slots=True)
class DecodedKernel:
    name: str
    parameters: list[Variable]
    tuning: dict[str, tuple[int, ...]]
    slots: list[Slot]
    code: list[DecodedInstruction]
    ranks: list[int]  # Of threads at different instructions, those at the lowest rank run first.


@dataclass(frozen=True, eq=False)
class Module:
    target: Target
    kernels: dict[str, DecodedKernel]


def parse(text: str) -> Module:
    """Decode PTX, and refuse any opcode or modifier that the emulator or the module's target lacks."""
    target, entries = read_module(text)
    return Module(target, {entry.name: _decode_kernel(entry, target) for entry in entries})


def _decode_kernel(entry: Entry, target: Target) -> DecodedKernel:
    slots: dict[Slot, int] = {}
    decoded = []
    for statement in entry.statements:
        try:
            decoded.append(_decode(statement, target, slots))
        except EmulationError as error:
            error.locate(statement.line, statement.text)
            raise
    watched = registers_to_watch([decoder for decoder, _, _ in decoded])
    code, successors = [], []
    for index, (decoder, run, guard) in enumerate(decoded):
        run, text = watching(watched, decoder, run), decoder.statement.text
        code.append(
            DecodedInstruction(decoder.line, text, run, guard, decoder.gather, decoder.jumps, decoder.choose_jump)
        )
        goes_on = guard is not None or not (decoder.jumps or decoder.name in ("ret", "exit", "trap"))
        successors.append([index + 1] * goes_on + list(decoder.jumps))
    return DecodedKernel(entry.name, entry.parameters, entry.tuning, list(slots), code, ranks(successors))


def _decode(statement: Statement, target: Target, slots: dict[Slot, int]) -> tuple[Decoder, Run, Reader | None]:
    name, opcode, modifiers = find_opcode(statement.opcode)
    decoder = Decoder(statement, target, slots, name, modifiers, list(statement.operands))
    guard = decoder.source("pred", statement.guard) if statement.guard else None
    run = opcode(decoder)
    if decoder.modifiers:
        raise refusal(f"the modifier .{decoder.modifiers[0]} is not emulated in {statement.opcode}.")
    if decoder.operands:
        raise refusal(f"the operand {decoder.operands[0]} is one too many.")
    return decoder, run, guard
