"""Every opcode that the emulator knows. Each module has a table from a name to the function that decodes it."""

from typing import Final

from bitlathe.emulator.decoder import Opcode
from bitlathe.emulator.faults import refusal
from bitlathe.emulator.ops import (
    access,
    atomics,
    bits,
    control,
    convert,
    copies,
    floating,
    integer,
    mbarrier,
    mma,
    moves,
    warp,
    wgmma,
)
from bitlathe.emulator.types import FLOATS

_OPCODES: Final[dict[str, Opcode]] = {
    name: opcode
    for module in (access, atomics, bits, control, convert, copies, integer, mbarrier, mma, moves, warp, wgmma)
    for name, opcode in module.OPCODES.items()
}


def find_opcode(text: str) -> tuple[str, Opcode, list[str]]:
    """The longest known name that `text` starts with, its decoder, and the modifiers that follow."""
    parts = text.split(".")
    if parts[0] in floating.OPCODES and parts[-1] in FLOATS:  # Integers have an `add` too.
        return parts[0], floating.OPCODES[parts[0]], parts[1:]
    for length in range(len(parts), 0, -1):
        if (name := ".".join(parts[:length])) in _OPCODES:
            return name, _OPCODES[name], parts[length:]
    raise refusal(f"the opcode {text} is not emulated.")
