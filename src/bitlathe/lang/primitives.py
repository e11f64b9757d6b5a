"""The scheduling primitives as methods, and a kernel that takes them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from numbers import Integral
from typing import Any, Self

from bitlathe.errors import ScheduleError
from bitlathe.ir.printer import show
from bitlathe.ir.stmt import Kernel
from bitlathe.lang.instructions import Instruction
from bitlathe.lang.steps import BINDINGS, MEMORIES, Step, loop_names


class Primitives(ABC):
    """The scheduling steps. Each returns a new value, and names loops and buffers as a printed procedure does."""

    @abstractmethod
    def _then(self, step: Step) -> Self: ...

    def split(self, loop: str, factor: int, *, names: Sequence[str] | None = None, tail: str = "guard") -> Self:
        """Split a loop `i` into `io` and `ii`. The `tail` has a "guard", is "cut" off as `i_tail`, or is "perfect"."""
        if (pair := None if names is None else checked_names(names)) is not None and len(pair) != 2:
            raise ScheduleError(f"names is {names!r:.40}. Give one for the outer loop and one for the inner.")
        tail = _choice(tail, "tail", ("guard", "cut", "perfect"))
        return self._step("split", loop=_name(loop), factor=_count(factor), names=pair, tail=tail)

    def tile(self, sides: Mapping[str, int] | Sequence[tuple[str, int]], *, order: Sequence[str] = ()) -> Self:
        """Split each loop by its side, and put all the outer parts before the inner ones, or else in `order`."""
        pairs = [*sides.items()] if isinstance(sides, Mapping) else sides
        if not (
            isinstance(pairs, list | tuple)
            and pairs
            and all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs)
        ):
            raise ScheduleError(f"the sides are {sides!r:.40}. Give them by loop, as in {{'i': 64, 'j': 64}}.")
        named = {_name(loop): _count(side) for loop, side in pairs}
        if len(named) < len(pairs):
            raise ScheduleError(f"the sides are {sides!r:.40}. Give each loop once.")
        return self._step("tile", sides=tuple(named.items()), order=checked_names(order))

    def fuse(self, first: str, second: str, *, name: str | None = None) -> Self:
        """Make one loop of two, of which the first holds the second or is followed by it."""
        return self._step("fuse", first=_name(first), second=_name(second), name=_optional(name))

    def reorder(self, *loops: str) -> Self:
        """Put directly nested loops in this order, outermost first."""
        return self._step("reorder", loops=checked_names(loops))

    def fission(self, loop: str, *, after: int = 1) -> Self:
        """Cut a loop in two after so many statements, with those that it holds alone. The second keeps the names."""
        return self._step("fission", loop=_name(loop), after=_count(after))

    def unroll(self, *loops: str) -> Self:
        """Write loops out in full."""
        return self._step("unroll", loops=checked_names(loops))

    def vectorize(self, loop: str, lanes: int | None = None) -> Self:
        """Make a loop's iterations the lanes of one vector, or of vectors of so many `lanes`, which it then counts."""
        return self._step("vectorize", loop=_name(loop), lanes=None if lanes is None else _count(lanes))

    def parallel(self, *loops: str) -> Self:
        """Make the iterations of the outermost loops tasks for a CPU's cores, or a GPU's blocks."""
        return self._step("parallel", loops=checked_names(loops))

    def bind(self, loop: str, to: str) -> Self:
        """Give each iteration to a GPU's "block" or "thread". On a CPU those are a task, and a turn within it."""
        return self._step("bind", loop=_name(loop), to=_choice(to, "to", BINDINGS))

    def stage(
        self,
        buffer: str,
        at: str | None = None,
        *,
        memory: str = "scratch",
        name: str | None = None,
        order: Sequence[str] = (),
    ) -> Self:
        """In each iteration of `at`, work on a copy of what it touches, in "register", "scratch" or "shared".

        The copy is `a_tile` for `a`. It is a box, or with an `order` it has an axis for each of those loops. The loops
        `a_tile_in0`, `a_tile_in1` and so on fill it, and `a_tile_out0` and so on write it back.
        """
        where = {"at": _optional(at), "memory": _choice(memory, "memory", MEMORIES)}
        return self._step("stage", buffer=_name(buffer), **where, name=_optional(name), order=checked_names(order))

    def lift(self, buffer: str, out_of: str, *, expand: bool = False) -> Self:
        """Allocate a buffer before a loop. With `expand`, it gets an axis for each loop that it leaves."""
        return self._step("lift", buffer=_name(buffer), out_of=_name(out_of), expand=bool(expand))

    def pipeline(self, loop: str, *buffers: str, stages: int = 2) -> Self:
        """Fill the buffers that are staged at a loop, or some of them, `stages - 1` iterations before their use."""
        return self._step("pipeline", loop=_name(loop), buffers=checked_names(buffers), stages=_count(stages))

    def replace(self, loop: str, instruction: Instruction | str, *, target: str | None = None) -> Self:
        """Put your own instruction, or a CPU's by name, in the place of a loop that computes what it means."""
        own = instruction if isinstance(instruction, Instruction) else _name(instruction)
        return self._step("replace", loop=_name(loop), instruction=own, target=_optional(target))

    def block(self, loop: str) -> Self:
        """Make the loops from this one inward a store to a block, which the compiler schedules as it does `dot`."""
        return self._step("block", loop=_name(loop))

    def _step(self, kind: str, /, **arguments: Any) -> Self:
        return self._then(Step(kind, tuple(arguments.items())))


class Scheduled(Primitives):
    """A kernel's loops, and the steps that led to them. Generators of schedules need only this of a procedure."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._steps: tuple[Step, ...] = ()

    @property
    def loops(self) -> list[str]:
        """The names of the loops, in the order in which they are printed."""
        return [*loop_names(self._kernel)]

    def __repr__(self) -> str:
        return show(self._kernel)

    def _then(self, step: Step) -> Self:
        result = copy(self)
        result._kernel, result._steps = step.applied(self._kernel), (*self._steps, step)
        return result


def kernel_of(procedure: Scheduled) -> Kernel:
    if not isinstance(procedure, Scheduled):
        raise ScheduleError(f"a {type(procedure).__name__} is no procedure. Get one from its `.procedure(...)`.")
    return procedure._kernel


def _name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ScheduleError(f"{name!r:.40} is no name. Give a string, as the printed procedure has it.")
    return name


def _optional(name: object) -> str | None:
    return None if name in (None, "") else _name(name)


def checked_names(names: object) -> tuple[str, ...]:
    if not isinstance(names, list | tuple):
        raise ScheduleError(f"{names!r:.40} is no list of names. Give a list or a tuple of strings.")
    return tuple(map(_name, names))


def _count(count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or not 0 < int(count) < 1 << 31:
        raise ScheduleError(f"{count!r:.40} is no count. Give a whole number from 1, below 2**31.")
    return int(count)


def _choice(given: object, role: str, choices: Iterable[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise ScheduleError(f"{role} is {given!r:.40}. Use one of {', '.join(map(repr, choices))}.")
    return given
