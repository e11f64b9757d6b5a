"""Writing one LLVM function as text."""

import struct
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np

from bitlathe.ir.types import DType, boolean, f32


def llvm_type(dtype: DType) -> str:
    """16-bit floats are held as integers: nothing but a cast ever looks inside them."""
    scalar = "float" if dtype.scalar == f32 else f"i{dtype.bits}"
    return scalar if dtype.lanes == 1 else f"<{dtype.lanes} x {scalar}>"


def mangled(dtype: DType) -> str:
    """A type as the names of overloaded intrinsics spell it."""
    scalar = "f32" if dtype.scalar == f32 else f"i{dtype.bits}"
    return scalar if dtype.lanes == 1 else f"v{dtype.lanes}{scalar}"


def literal(value: float, dtype: DType) -> str:
    if dtype.lanes > 1:
        return f"splat ({llvm_type(dtype.scalar)} {literal(value, dtype.scalar)})"
    if dtype == f32:
        return "0x" + struct.pack(">d", float(np.float32(value))).hex()
    if dtype == boolean:
        return "true" if value else "false"
    if dtype.is_float:
        return str(np.array(value, dtype.numpy).view(np.int16))
    half = 1 << dtype.bits - 1
    return str((int(value) + half) % (2 * half) - half)


def index_vector(indices: range, scalar: str) -> str:
    return f"<{', '.join(f'{scalar} {index}' for index in indices)}>"


class FunctionText:
    def __init__(self) -> None:
        self._entry: list[str] = []
        self._body: list[str] = []
        self._numbers = count()
        self._computed: ChainMap[str, str] = ChainMap()

    def fresh(self, prefix: str) -> str:
        return f"%{prefix}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._body.append(f"  {text}")

    def label(self, name: str) -> None:
        self._body.append(f"{name.removeprefix('%')}:")

    def define(self, instruction: str) -> str:
        name = self.fresh("v")
        self.line(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Like `define`, but an instruction that an enclosing block has already is not written again."""
        if instruction not in self._computed:
            self._computed[instruction] = self.define(instruction)
        return self._computed[instruction]

    def stack_slot(self, type: str) -> str:
        name = self.fresh("slot")
        self._entry.append(f"  {name} = alloca {type}")
        return name

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Code that may not run, so that what it computes cannot be used after it."""
        self._computed = self._computed.new_child()
        yield
        self._computed = self._computed.parents

    def text(self, signature: str) -> str:
        return "\n".join([f"define {signature} {{", *self._entry, *self._body, "}"])
