"""Groups: what fusion makes of a graph's operations. A back end builds one kernel for each."""

from dataclasses import dataclass, field
from typing import Protocol

from bitlathe.analysis.access_patterns import Sizes, accesses_of, array_name, at_sizes, needed_once
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import identity
from bitlathe.decode.activations import Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.graph.graph import Graph
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Expr, Index, Memory, Var, ceil_div, lift
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Block, LoopKind, Parameter
from bitlathe.ir.walk import loads, written
from bitlathe.locks import cached_property
from bitlathe.schedule.sweeps import directly_nested, numbered


class Group(Protocol):
    """A `Compute`, a `Contraction`, an operation that has a template, or one of the classes below."""

    @property
    def name(self) -> str: ...

    @property
    def writes(self) -> tuple[Buffer, ...]: ...


@dataclass(frozen=True, slots=True)
class Grouped:
    graph: Graph  # The operations that were grouped.
    groups: list[Group]  # In program order.
    temporaries: set[Buffer]
    weights: dict[Buffer, Decoder]
    arguments: dict[Parameter, Buffer | Expr] = field(default_factory=dict)  # For parameters that only stand for them.


@dataclass(frozen=True, slots=True)
class Encode(Composite):
    """Computes rows of activations, rounds them to their format, and stores them for an instruction."""

    axes: tuple[Var, ...]  # The row and the column.
    columns: int
    value: Expr  # The fused prologue.
    output: Activations

    @property
    def name(self) -> str:
        return f"{self.output.values.name.removesuffix('.values')} in {self.output.layout.format}"

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.output.planes

    def nest(self, rows: int, exact: bool = False) -> Nest:
        output = Access("activations", identity(2), 8 * self.output.layout.bytes_per_column, writes=True)
        inputs = accesses_of(self.axes, loads(self.value), None, exact)
        return Nest(("m", "k"), (rows, max(self.columns, 1)), (output, *inputs))


@dataclass(frozen=True, slots=True)
class Fused(Composite):
    """Several groups as one: a task takes a block of rows through all of them, with what lies between in scratch."""

    rows: Index
    block: int
    start: Var  # The members work on the block of rows from here.
    members: tuple[Group, ...]
    ends_short: bool = False  # Whether the members stop at the last row. Otherwise they take a whole block.

    @property
    def name(self) -> str:
        return " + ".join(member.name for member in self.members)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffer for member in self.members for buffer in member.writes if buffer.memory is Memory.GLOBAL)

    @property
    def tasks(self) -> Expr:
        return ceil_div(lift(self.rows), self.block)


@dataclass(frozen=True, slots=True)
class SideBySide(Composite):
    """Groups that do not depend on each other, as one launch in which each has tasks of its own."""

    members: tuple[Group, ...]

    @property
    def name(self) -> str:
        return " | ".join(member.name for member in self.members)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffer for member in self.members for buffer in member.writes)


@dataclass(frozen=True)
class Custom(Composite):
    """Loops that are given and not derived: a nest of parallel loops, or statements that one program runs."""

    name: str
    body: Block

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in written(*self.body) if buffer.memory is Memory.GLOBAL)

    @cached_property
    def programs(self) -> Expr:
        """The iterations of its parallel loops."""
        return numbered(directly_nested(self.body, LoopKind.PARALLEL)[0])[1]

    def nest(self, sizes: Sizes) -> Nest:
        """One loop over its programs, in which every array that it touches moves once."""
        programs = at_sizes(self.programs, sizes)
        touched = dict.fromkeys(load.buffer for load in loads(*self.body) if load.buffer.memory is Memory.GLOBAL)
        shares = {buffer: 8 * at_sizes(buffer.nbytes, sizes) / programs for buffer in touched}
        accesses = (Access(array_name(b), identity(1), bits, b in self.writes) for b, bits in shares.items())
        return Nest(("program",), (programs,), needed_once(accesses))


@dataclass(frozen=True, slots=True)
class RowBlock:
    """Some operations, and a graph that does their work on the `block` rows from `start`."""

    operations: tuple[Compute, ...]
    rows: int
    block: int
    start: Var
    body: Graph
