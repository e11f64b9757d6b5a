"""Statements and kernels."""

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from bitlathe.ir.expr import Buffer, Expr, Load, Node, Op, Size, Var, node


class LoopKind(Enum):
    SERIAL = "serial"  # Iterations run in order.
    INDEPENDENT = "independent"  # No iteration touches what another writes, so any order will do.
    UNROLLED = "unrolled"  # Stays a loop until the emitter, so that no pass walks the copies.
    PARALLEL = "parallel"  # A kernel's outermost loop: each iteration is a task for some thread.
    THREADS = "threads"  # On a GPU, the body of that loop: a task is a block, whose threads run side by side.


class Stmt(Node):
    """Base of all statements. What one declares is in scope until the end of its block."""


Block: TypeAlias = tuple[Stmt, ...]


@node
class Let(Stmt):
    var: Var
    value: Expr


@node
class Allocate(Stmt):
    """The contents start undefined."""

    buffer: Buffer


@node
class Store(Stmt):
    """Writes the elements that `place` would read. With `combine`, it is `place = place combine value`."""

    place: Load
    value: Expr
    combine: Op | None = None


@node
class Prefetch(Stmt):
    """A hint that `place` will be read, into the cache of that level (0 is the nearest). It may be out of bounds."""

    place: Load
    level: int


@node
class For(Stmt):
    var: Var
    extent: Expr
    kind: LoopKind
    body: Block


@node
class While(Stmt):
    condition: Expr
    body: Block


@node
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()


Parameter: TypeAlias = Buffer | Size


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    body: Block
    resident: int = 1  # On a GPU, the blocks that a multiprocessor must have registers for at once.
