"""Writing one LLVM function as text."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Final

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.ir.types import DType, Kind, boolean, f32, f64, llvm_type

_NAME: Final = re.compile(r"%\w+")


def mangled(dtype: DType) -> str:
    """A type as the names of overloaded intrinsics spell it."""
    scalar = f"f{dtype.bits}" if dtype.scalar in (f32, f64) else f"i{dtype.bits}"
    return scalar if dtype.lanes == 1 else f"v{dtype.lanes}{scalar}"


def literal(value: float, dtype: DType) -> str:
    if dtype.lanes > 1:
        return f"splat ({llvm_type(dtype.scalar)} {literal(value, dtype.scalar)})"
    if dtype == boolean:
        return "true" if value else "false"
    if dtype.is_float:
        with np.errstate(over="ignore"):  # A number that is too large is infinite.
            rounded = np.array(value).astype(dtype.numpy)
        return (
            str(rounded.view(f"i{dtype.nbytes}")) if dtype.bits < 32 else "0x" + struct.pack(">d", float(rounded)).hex()
        )
    return str(DType(Kind.INT, dtype.bits).wrapped(int(value)))


def constant_vector(entries: Array, dtype: DType, brackets: str = "<>") -> str:
    return brackets[0] + ", ".join(f"{llvm_type(dtype)} {literal(entry, dtype)}" for entry in entries) + brackets[1]


def index_vector(indices: Iterable[int], scalar: str) -> str:
    return f"<{', '.join(f'{scalar} {index}' for index in indices)}>"


@dataclass(frozen=True, slots=True)
class _Region:
    """Code that may not run, so that what it computes cannot be used after it."""

    preheader: list[str] | None = None  # For a loop: lines that run just before it.
    is_read_only: Callable[[], bool] | None = None  # For a loop's body: whether global memory stays as it is.
    is_entered: bool = False  # Whether it is sure to run.
    computed: list[str] = field(default_factory=list)


class FunctionText:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}  # What the function needs in its module, in order and once each.
        self._entry: list[str] = []
        self._runs: list[list[str]] = [[]]  # A loop ends a run of lines, which can still be added to.
        self._regions = [_Region()]
        self._depths: dict[str, int] = {}
        self._computed: dict[str, str] = {}  # In the regions that are open.

    def fresh(self, prefix: str) -> str:
        name = f"%{prefix}{len(self._depths)}"
        self._depths[name] = len(self._regions) - 1
        return name

    def depth(self, text: str) -> int:
        """How many regions enclose the innermost of the values that `text` names."""
        return max([0, *filter(None, map(self._depths.get, _NAME.findall(text)))])

    def line(self, text: str) -> None:
        self._runs[-1].append(f"  {text}")

    def label(self, name: str) -> None:
        self._runs[-1].append(f"{name.removeprefix('%')}:")

    def define(self, instruction: str) -> str:
        name = self.fresh("v")
        self._runs[-1].append(f"  {name} = {instruction}")
        return name

    def pure(self, instruction: str, hoist: bool = False) -> str:
        """Like `define`, but an instruction that an enclosing region has already is not written again.

        With `hoist`, it leaves every loop that its operands do not depend on. It must then be safe to run in any case.
        """
        if name := self._computed.get(instruction):
            return name
        for depth in range(self.depth(instruction), len(self._regions) - 1) if hoist else ():
            if self._regions[depth + 1].preheader is not None:
                return self._before(depth + 1, instruction)
        return self._remember(instruction, self.define(instruction))

    def invariant_load(self, instruction: str) -> str | None:
        """Hoist a load out of the loops that repeat it, if any do. It never passes a test, so it stays in bounds."""
        depth, floor, outermost = len(self._regions) - 1, self.depth(instruction), None
        while depth > floor and (loop := self._regions[depth]).is_read_only and loop.is_read_only():
            outermost = depth
            if not loop.is_entered:
                break
            depth -= 2
        return self._computed.get(instruction) or (self._before(outermost, instruction) if outermost else None)

    def once(self, key: str, write: Callable[[], str]) -> str:
        """Like `pure`, for a value that takes several lines to `write`."""
        return self._computed.get(key) or self._remember(key, write())

    def stack_slot(self, type: str) -> str:
        name = self.fresh("slot")
        self._entry.append(f"  {name} = alloca {type}")
        return name

    @contextmanager
    def branch(self) -> Iterator[None]:
        self._regions.append(_Region())
        yield
        self._close_region()

    @contextmanager
    def loop(
        self, condition: str, top: str, end: str, is_read_only: Callable[[], bool], is_entered: bool
    ) -> Iterator[None]:
        """Jump to `top` if `condition` holds. Invariant arithmetic is hoisted before that test, and loads after it."""
        entered, before = self.fresh("entered"), self._runs[-1]
        after = [f"  br i1 {condition}, label {entered}, label {end}", f"{entered.removeprefix('%')}:"]
        self._regions += _Region(before), _Region(after, is_read_only, is_entered)
        self._runs += after, [f"  br label {top}"]
        yield
        self._close_region()
        self._close_region()

    def text(self, signature: str) -> str:
        return "\n".join([f"define {signature} {{", *self._entry, *chain.from_iterable(self._runs), "}"])

    def _before(self, depth: int, instruction: str) -> str:
        """Define a value in the preheader of the region at that depth."""
        name, preheader = self._remember(instruction, self.fresh("v"), depth - 1), self._regions[depth].preheader
        assert preheader is not None
        self._depths[name] = depth - 1
        preheader.append(f"  {name} = {instruction}")
        return name

    def _remember(self, key: str, name: str, depth: int = -1) -> str:
        self._regions[depth].computed.append(key)
        self._computed[key] = name
        return name

    def _close_region(self) -> None:
        for key in self._regions.pop().computed:
            del self._computed[key]
