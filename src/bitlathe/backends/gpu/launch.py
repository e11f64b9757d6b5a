"""A kernel with all that its launch needs besides a graph's own arrays and sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Size
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, i32

MOST_BLOCKS: Final = 1 << 31

# Memory that all of a program's kernels share, for work that they split among blocks. Each leaves the tickets at zero.
PARTIALS: Final = array("partials", f32, Size("partials"))
TICKETS: Final = array("tickets", i32, Size("tickets"))


@dataclass(frozen=True, slots=True)
class Boxes:
    """How the copy engine cuts a matrix: into so many rows of one swizzle's width."""

    matrix: Buffer
    rows: int


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Kernel
    instruction: str  # It and the tiles are for `explain`.
    tiles: Mapping[str, dict[str, int]]
    sizes: Mapping[Expr, int] = field(default_factory=dict)  # Its own, and the lengths of PARTIALS and TICKETS.
    tensor_maps: Mapping[Buffer, Boxes] = field(default_factory=dict)
