"""The kernel language: say what with `compute`, say how with a `Schedule`, or write the `kernel`.

The names in `__all__` are public, with their methods that have no leading underscore. The submodules are internal.
"""

from bitlathe.dsl.front.layouts import Layout, repeat, spatial
from bitlathe.dsl.front.tile import Tile
from bitlathe.lang.blocks import arange, dot, full, load, program_id, store, zeros
from bitlathe.lang.computes import compute, empty, max, min, sum
from bitlathe.lang.functions import function
from bitlathe.lang.instructions import instruction
from bitlathe.lang.kernels import kernel
from bitlathe.lang.procedures import Procedure
from bitlathe.lang.scalars import (
    bf16,
    boolean,
    ceil,
    ceil_div,
    cos,
    erf,
    exp,
    f16,
    f32,
    f64,
    floor,
    i8,
    i16,
    i32,
    i64,
    log,
    maximum,
    minimum,
    round,
    sin,
    size,
    sqrt,
    tanh,
    u8,
    u16,
    u32,
    where,
)
from bitlathe.lang.schedules import Schedule
from bitlathe.lang.threads import barrier, parallel, registers, shared, threads, unrolled

__all__ = [
    "Layout",
    "Procedure",
    "Schedule",
    "Tile",
    "arange",
    "barrier",
    "bf16",
    "boolean",
    "ceil",
    "ceil_div",
    "compute",
    "cos",
    "dot",
    "empty",
    "erf",
    "exp",
    "f16",
    "f32",
    "f64",
    "floor",
    "full",
    "function",
    "i8",
    "i16",
    "i32",
    "i64",
    "instruction",
    "kernel",
    "load",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "parallel",
    "program_id",
    "registers",
    "repeat",
    "round",
    "shared",
    "sin",
    "size",
    "spatial",
    "sqrt",
    "store",
    "sum",
    "tanh",
    "threads",
    "u8",
    "u16",
    "u32",
    "unrolled",
    "where",
    "zeros",
]
