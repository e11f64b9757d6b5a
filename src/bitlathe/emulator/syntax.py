"""PTX text, cut into declarations and statements. Nothing here knows what an opcode means."""

import math
import re
import struct
from dataclasses import dataclass, field
from typing import Final

from bitlathe.emulator.faults import EmulationError, refusal
from bitlathe.emulator.types import ELEMENTS, size_of

_NAME: Final = r"[A-Za-z_$%][\w$]*"
_IGNORED: Final = re.compile(
    r'//[^\n]*|/\*.*?\*/|\.(?:loc|file)\s[^\n]*|\.section\s[^{]*\{[^}]*\}|\.pragma\s+"[^;]*;', re.DOTALL
)
_TOP_LEVEL: Final = re.compile(
    rf"""\s*(?P<item>
        \.version\s+\S+ | \.address_size\s+64 | \.target\s+sm_(?P<sm>\d+)(?P<specific>a?)(?:\s*,\s*debug)?
      | (?:\.(?:visible|weak)\s+)? \.entry\s+(?P<entry>{_NAME}) \s* (?:\((?P<parameters>[^)]*)\))? (?P<tuning>[^{{]*)\{{
      | (?P<variable>[^;]*); | \S[^\n]*)""",
    re.VERBOSE,
)
_IN_BODY: Final = re.compile(rf"\s*(?P<item>[{{}}]|(?P<label>{_NAME})\s*:|(?P<statement>[^;]*);)")
_VARIABLE: Final = re.compile(
    rf"""(?:\.(?:visible|weak|extern|common)\s+)* \.(?P<space>global|const|shared|local|param)\s+
    (?:\.align\s+(?P<alignment>\d+)\s+)? \.(?P<type>\w+)\s+ (?:\.ptr\s*(?:\.\w+\s+)?(?:\.align\s+\d+\s+)?)?
    (?P<name>{_NAME})\s* (?P<extents>(?:\[\d*\])*) \s* (?:=(?P<values>.*))?""",
    re.VERBOSE | re.DOTALL,
)
_REGISTERS: Final = re.compile(r"\.reg\s*\.(\w+)\s+(.*)")
_INSTRUCTION: Final = re.compile(rf"(?:@\s*(!?\s*{_NAME})\s+)?([a-z][\w.:]*)(.*)")
_LONG_NUMBER: Final = re.compile(r"\d{400}")
_DEEPEST: Final = 100  # Braces. Looking up a name recurses through them.
_OPERAND: Final = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    space: str
    type: str
    alignment: int
    nbytes: int  # 0 for the array that stands for dynamic shared memory.
    is_array: bool
    initial: bytes


@dataclass(eq=False, slots=True)
class Scope:
    """The names declared between a pair of braces."""

    parent: "Scope | None" = None
    registers: dict[str, str] = field(default_factory=dict)  # Their types.
    families: dict[str, tuple[str, int]] = field(default_factory=dict)  # `%r<9>` is "%r": (its type, 9).
    labels: dict[str, int] = field(default_factory=dict)
    jump_tables: dict[str, list[str]] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)

    def register(self, name: str) -> "tuple[Scope, str] | None":
        """The scope in which a register was declared, and its type."""
        if name in self.registers:
            return self, self.registers[name]
        stem = name.rstrip("0123456789")
        if stem != name and stem in self.families and int(name[len(stem) :]) < self.families[stem][1]:
            return self, self.families[stem][0]
        return self.parent.register(name) if self.parent else None

    def label(self, name: str) -> int | None:
        return self.labels.get(name, self.parent.label(name) if self.parent else None)

    def variable(self, name: str) -> Variable | None:
        return self.variables.get(name, self.parent.variable(name) if self.parent else None)


@dataclass(frozen=True, slots=True)
class Statement:
    line: int
    text: str
    scope: Scope
    guard: str | None
    opcode: str
    operands: list[str]


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    parameters: list[Variable]
    tuning: dict[str, tuple[int, ...]]  # Such as "maxntid": (128, 1, 1).
    statements: list[Statement]


@dataclass(frozen=True, slots=True)
class Target:
    sm: int
    specific: bool  # Whether it has the suffix "a".

    def __str__(self) -> str:
        return f"sm_{self.sm}{'a' * self.specific}"


def split_operands(text: str) -> list[str]:
    return _OPERAND.findall("".join(text.split()))


def literal(text: str) -> int | float:
    """An integer, or a floating-point number in decimal or as hexadecimal bits."""
    try:
        if text[:2].lower() in ("0f", "0d"):
            return float(struct.unpack(f">{text[1].lower()}", bytes.fromhex(text[2:]))[0])
        if re.fullmatch(r"-?0\d+", text):
            return int(text, 8)
        return float(text) if "." in text else int(text.removesuffix("U"), 0)
    except (ValueError, struct.error):
        raise refusal(f"{text!r} is neither a number nor a declared name.") from None


def literal_bits(text: str, type_name: str) -> int:
    size = size_of(type_name)
    if text[:2].lower() == {4: "0f", 8: "0d"}.get(size) and re.fullmatch(f"[0-9a-fA-F]{{1,{2 * size}}}", text[2:]):
        return int(text[2:], 16)  # By way of a float, a NaN would lose its payload.
    value = literal(text)
    if isinstance(value, float) != (type_name in ("f32", "f64")):
        raise refusal(f"{text} is not a literal of type .{type_name}.")
    if isinstance(value, float):
        return int.from_bytes(ELEMENTS[type_name].type(value).tobytes(), "little")
    return value != 0 if type_name == "pred" else value % (1 << 8 * size)


def read_module(text: str) -> tuple[Target, list[Entry]]:
    reader = _Reader(text)
    try:
        return reader.module()
    except EmulationError as error:
        error.locate(reader.line, reader.item)
        raise


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = _IGNORED.sub(lambda ignored: "\n" * ignored[0].count("\n"), text)
        self.start = self.end = 0
        self.line = 1
        self.item = ""

    def next(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.end)
        if found:
            self.line += self.text.count("\n", self.start, found.start("item"))
            self.start, self.end = found.span("item")
            self.item = " ".join(found["item"].split())
            if _LONG_NUMBER.search(self.item):
                raise refusal("this number has too many digits.")
        return found

    def module(self) -> tuple[Target, list[Entry]]:
        target, entries, scope = None, [], Scope()
        while found := self.next(_TOP_LEVEL):
            if found["sm"]:
                target = Target(int(found["sm"]), bool(found["specific"]))
            elif found["entry"]:
                entries.append(self.entry(found, Scope(scope)))
            elif not self.item.startswith((".version", ".address_size 64")):
                _declare(found["variable"] or self.item, scope)
        if target is None:
            raise refusal("the module has no .target.")
        return target, entries

    def entry(self, head: re.Match[str], outermost: Scope) -> Entry:
        parameters = [_declare(text, outermost) for text in (head["parameters"] or "").split(",") if text.strip()]
        tuning = {
            name: tuple(map(int, re.findall(r"\d+", values)))
            for name, values in re.findall(r"\.(\w+)([^.]*)", head["tuning"])
        }
        if unknown := tuning.keys() - {"maxntid", "reqntid", "minnctapersm", "maxnreg"}:
            raise refusal(f"the directive .{min(unknown)} is not emulated.")
        statements: list[Statement] = []
        scopes = [outermost]
        while scopes:
            found = self.next(_IN_BODY)
            if found is None:
                raise refusal(f"the body of {head['entry']} does not end.")
            if len(scopes) > _DEEPEST:
                raise refusal(f"braces are nested over {_DEEPEST} deep.")
            if self.item == "{":
                scopes.append(Scope(scopes[-1]))
            elif self.item == "}":
                scopes.pop()
            elif found["label"] in scopes[-1].labels:
                raise refusal("this label is defined twice. Put inline assembly's labels between braces.")
            elif found["label"]:
                scopes[-1].labels[found["label"]] = len(statements)
            elif self.item.startswith(".branchtargets") and scopes[-1].labels:
                name, _ = scopes[-1].labels.popitem()
                scopes[-1].jump_tables[name] = split_operands(found["statement"].removeprefix(".branchtargets"))
            elif self.item.startswith(".reg"):
                _declare_registers(self.item[:-1], scopes[-1])
            elif self.item.startswith("."):
                _declare(found["statement"], scopes[-1])
            elif self.item != ";":
                statements.append(self.statement(scopes[-1]))
        statements.append(Statement(self.line, self.item, outermost, None, "ret", []))
        return Entry(head["entry"], parameters, tuning, statements)

    def statement(self, scope: Scope) -> Statement:
        found = _INSTRUCTION.fullmatch(self.item[:-1])
        if not found:
            raise refusal("this is not an instruction.")
        guard = found[1] and found[1].replace(" ", "")
        return Statement(self.line, self.item, scope, guard, found[2], split_operands(found[3]))


def _declare_registers(text: str, scope: Scope) -> None:
    found = _REGISTERS.fullmatch(text)
    if not found or found[1] not in ELEMENTS:
        raise refusal("registers of this type are not emulated.")
    for name in split_operands(found[2]):
        if family := re.fullmatch(r"(.*)<(\d+)>", name):
            scope.families[family[1]] = found[1], int(family[2])
        else:
            scope.registers[name] = found[1]


def _declare(text: str, scope: Scope) -> Variable:
    found = _VARIABLE.fullmatch(text.strip())
    if not found or found["type"] not in ELEMENTS:
        raise refusal("only kernels and variables can be declared here. Inline any function.")
    name, type_name, size = found["name"], found["type"], size_of(found["type"])
    values = re.findall(r"[^\s{},]+", found["values"] or "")
    initial = b"".join(literal_bits(value, type_name).to_bytes(size, "little") for value in values)
    count = math.prod(int(extent or len(values)) for extent in re.findall(r"\[(\d*)\]", found["extents"]))
    alignment = int(found["alignment"] or size)
    variable = Variable(name, found["space"], type_name, alignment, count * size, bool(found["extents"]), initial)
    scope.variables[name] = variable
    return variable
