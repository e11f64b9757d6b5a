"""Statements and kernels."""

import linecache
import os
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from bitlathe.ir.expr import Buffer, Expr, Load, Node, Op, Size, Var, node


class LoopKind(Enum):
    SERIAL = "serial"  # Iterations run in order.
    INDEPENDENT = "independent"  # No iteration touches what another writes, so any order will do.
    UNROLLED = "unrolled"  # Stays a loop until the emitter, so that no pass walks the copies.
    PARALLEL = "parallel"  # A kernel's outermost loop: each iteration is a task for some thread.
    THREADS = "threads"  # On a GPU, the body of that loop: a task is a block, whose threads run side by side.
    BLOCK = "block"  # An axis of one store to a whole block. The compiler deals its points to lanes or threads.


@dataclass(frozen=True, slots=True)
class Source:
    """The line of a user's program that a statement came from. It is no part of a fingerprint."""

    file: str = field(repr=False)
    line: int = field(repr=False)

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}: {linecache.getline(self.file, self.line).strip()}"


class Stmt(Node):
    """Base of all statements. What one declares is in scope until the end of its block."""

    source: Source | None

    def written_at(self, source: Source | None) -> "Stmt":
        return type(self)(*self.fields[:-1], source)  # type: ignore[call-arg]


Block: TypeAlias = tuple[Stmt, ...]


@node
class Let(Stmt):
    var: Var
    value: Expr
    source: Source | None = None


@node
class Allocate(Stmt):
    """Declares a local buffer, whose contents start undefined."""

    buffer: Buffer
    source: Source | None = None


@node
class Store(Stmt):
    """Writes the elements that `place` would read. With `combine`, it is `place = place combine value`."""

    place: Load
    value: Expr
    combine: Op | None = None
    source: Source | None = None


@node
class Prefetch(Stmt):
    """Fetches the first lane of `place` into the cache of that level (0 is the nearest). It may be out of bounds."""

    place: Load
    level: int
    source: Source | None = None


@node
class Print(Stmt):
    """Prints each value's lanes, as an array of its shape, for a `{}` in the template. Only the interpreter runs it."""

    template: str
    values: tuple[Expr, ...]
    shapes: tuple[tuple[int, ...], ...]
    source: Source | None = None


@node
class For(Stmt):
    var: Var
    extent: Expr
    kind: LoopKind
    body: Block
    source: Source | None = None


@node
class While(Stmt):
    condition: Expr
    body: Block
    source: Source | None = None


@node
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()
    source: Source | None = None


Parameter: TypeAlias = Buffer | Size


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    body: Block
    resident: int = 1  # On a GPU, the blocks that a multiprocessor must have registers for at once.
