"""What an opcode uses to decode one statement into a closure: its modifiers, and access to its operands."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final, TypeAlias

import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.faults import refusal
from bitlathe.emulator.lanes import Lanes, complete
from bitlathe.emulator.special import SPECIAL_REGISTERS
from bitlathe.emulator.syntax import Scope, Statement, Target, Variable, literal, literal_bits, split_operands
from bitlathe.emulator.types import ELEMENTS, WARP, Array, DType, storage_of

Registers: TypeAlias = list[Array]
Reader: TypeAlias = Callable[[Registers], Array]
Writer: TypeAlias = Callable[[Registers, Lanes, Array], None]
Run: TypeAlias = Callable[[Block, Lanes], Lanes | None]  # Returns the threads that must now stop for a while, if any.
Gather: TypeAlias = Callable[[Block, Lanes], Lanes]  # Returns the threads whose partners are all present.
Opcode: TypeAlias = Callable[["Decoder"], Run]

_ADDRESS: Final = re.compile(r"\[([^+\-\]]+)(?:\+?(-?\w+))?\]")


@dataclass(frozen=True, slots=True)
class Slot:
    """A place in the register file. Constants, special registers and variables' addresses have one too."""

    content: tuple[Scope, str] | int | str | Variable
    dtype: DType


@dataclass(slots=True)
class Decoder:
    statement: Statement
    target: Target
    slots: dict[Slot, int]  # Shared by the whole kernel.
    name: str
    modifiers: list[str]
    operands: list[str]  # Like the modifiers, they are consumed from the front, and none may be left over.
    registers: set[int] = field(default_factory=set)  # Those that the statement names.
    results: set[int] = field(default_factory=set)  # Those of them that it writes.
    copy: tuple[int, int] | None = None  # The slots to and from which it moves a value unchanged.
    gather: Gather | None = None
    jumps: tuple[int, ...] = ()
    choose_jump: Reader | None = None  # If there are several.

    @property
    def line(self) -> int:
        return self.statement.line

    def require(self, sm: int, specific: bool = False) -> None:
        needed = Target(sm, specific)
        if self.target.sm < sm or (specific and self.target != needed):
            raise refusal(f"{self.statement.opcode} needs {needed}, but the target is {self.target}.")

    def optional(self, *choices: str) -> str | None:
        """Consume the first modifier that is one of `choices`."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def flag(self, *spellings: str) -> bool:
        return self.optional(*spellings) is not None

    def choice(self, *choices: str) -> str:
        if found := self.optional(*choices):
            return found
        raise refusal(f"{self.statement.opcode} is emulated only with one of .{' .'.join(choices)}.")

    def align(self, size: int = WARP) -> None:
        """Let a thread run this instruction only together with the rest of its warp or warp group."""
        self.gather = lambda block, lanes: complete(lanes, block.live, size)

    def operand(self) -> str:
        if not self.operands:
            raise refusal("an operand is missing.")
        return self.operands.pop(0)

    def vector(self, count: int | None = None) -> list[str]:
        names = split_operands(self.operand().removeprefix("{").removesuffix("}"))
        if count not in (None, len(names)):
            raise refusal(f"expected a vector of {count}, not of {len(names)}.")
        return names

    def immediate(self, allowed: Sequence[int]) -> int:
        value = literal(self.operand())
        if not isinstance(value, int) or value not in allowed:
            raise refusal(f"the operand {value} is not in {allowed}.")
        return value

    def register(self, name: str) -> tuple[int, DType] | None:
        found = self.statement.scope.register(name)
        if found is None:
            return None
        dtype = storage_of(found[1])
        slot = self._slot(Slot((found[0], name), dtype))
        self.registers.add(slot)
        return slot, dtype

    def slot(self, name: str, type_name: str) -> int:
        """Where to find a register, a special register, a variable's address or a literal of this type."""
        dtype = storage_of(type_name)
        if register := self.register(name):
            if register[1] != dtype:
                raise refusal(f"{name} has the wrong size for an operand of type .{type_name}.")
            return register[0]
        if name in SPECIAL_REGISTERS:
            return self._slot(Slot(name, dtype))
        return self._slot(Slot(self.statement.scope.variable(name) or literal_bits(name, type_name), dtype))

    def source(self, type_name: str, name: str | None = None, truncate: bool = False) -> Reader:
        """A reader of the next operand, or the named one. With `truncate`, its register may be wider than the type."""
        name = name or self.operand()
        element, dtype = ELEMENTS[type_name], storage_of(type_name)
        if type_name == "pred" and name.startswith("!"):
            negated = self.slot(name[1:], type_name)
            return lambda registers: ~registers[negated]
        if truncate and (register := self.register(name)) and register[1].itemsize > dtype.itemsize:
            wide = register[0]
            return lambda registers: registers[wide].astype(dtype).view(element)
        slot = self.slot(name, type_name)
        if element == dtype:
            return lambda registers: registers[slot]
        return lambda registers: registers[slot].view(element)

    def destination(self, type_name: str, name: str | None = None, extend: bool = False) -> Writer:
        """A writer of the next operand, or the named one. With `extend`, a wider register gets the value extended."""
        name = name or self.operand()
        if name == "_":
            return lambda registers, lanes, value: None
        if not (register := self.register(name)):
            raise refusal(f"{name} is not a declared register.")
        slot, dtype = register
        self.results.add(slot)
        widen = extend and dtype.itemsize > storage_of(type_name).itemsize
        if not widen:
            self.slot(name, type_name)
        narrow = ELEMENTS[type_name] if type_name.startswith("s") else storage_of(type_name)

        def write(registers: Registers, lanes: Lanes, value: Array) -> None:
            bits = value.view(narrow).astype(dtype) if widen else value.view(dtype)
            registers[slot] = bits if lanes.everyone else np.where(lanes.mask, bits, registers[slot])

        return write

    def destinations(self, first: str, second: str) -> tuple[Writer, Writer]:
        """The writers of an operand `a|b`, of which `|b` may be left out."""
        a, _, b = self.operand().partition("|")
        return self.destination(first, a), self.destination(second, b or "_")

    def address(self, text: str | None = None) -> Reader:
        """A reader of an operand `[base + offset]`, as int64."""
        text = text or self.operand()
        found = _ADDRESS.fullmatch(text)
        if not found:
            raise refusal(f"{text} is not an address.")
        register = self.register(found[1])
        type_name = "u32" if register and register[1].itemsize == 4 else "s64"
        base = self.source(type_name, found[1])
        offset = np.array(literal_bits(found[2] or "0", "u64"), np.uint64).astype(ELEMENTS[type_name])
        return lambda registers: (base(registers) + offset).astype(np.int64, copy=False)

    def lanewise(self, function: Callable[..., Array], result: str, *sources: str) -> Run:
        """An instruction `d, a, b, ...`. It is computed for every thread, and kept for those that are active."""
        write = self.destination(result)
        reads = [self.source(source) for source in sources]

        def run(block: Block, lanes: Lanes) -> None:
            registers = block.registers
            write(registers, lanes, function(*[read(registers) for read in reads]))

        return run

    def _slot(self, slot: Slot) -> int:
        return self.slots.setdefault(slot, len(self.slots))


def nothing(block: Block, lanes: Lanes) -> None:
    """What a hint does, or an ordering that the emulator always keeps."""
