"""The scheduling primitives as methods, and `Schedule`, a list of them as a value."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Final, Self

from bitlathe.errors import ScheduleError
from bitlathe.lang.instructions import Instruction
from bitlathe.lang.steps import BINDINGS, MEMORIES, Step
from bitlathe.targets.target import Target

if TYPE_CHECKING:
    from bitlathe.lang.procedures import Procedure

_VERSION_KEY: Final = "bitlathe_schedule"
_VERSION: Final = 2  # Version 1 wrote a tile's sides as an object, whose order JSON does not keep.


class Primitives(ABC):
    """Each returns a new value. Loops and buffers go by the names that a printed procedure shows."""

    @abstractmethod
    def _then(self, step: Step) -> Self: ...

    def split(self, loop: str, factor: int, *, names: Sequence[str] | None = None, tail: str = "guard") -> Self:
        """Into `io` and `ii` for `i`. The `tail` has a "guard", is "cut" off as `i_tail`, or is "perfect"."""
        if (pair := None if names is None else _names(names)) is not None and len(pair) != 2:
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
        return self._step("tile", sides=tuple(named.items()), order=_names(order))

    def fuse(self, first: str, second: str, *, name: str | None = None) -> Self:
        """Make one loop of two, of which the first holds the second or is followed by it."""
        return self._step("fuse", first=_name(first), second=_name(second), name=_optional(name))

    def reorder(self, *loops: str) -> Self:
        """Put directly nested loops in this order, outermost first."""
        return self._step("reorder", loops=_names(loops))

    def fission(self, loop: str, *, after: int = 1) -> Self:
        """Cut a loop in two after so many statements, with those that it holds alone. The second keeps the names."""
        return self._step("fission", loop=_name(loop), after=_count(after))

    def unroll(self, *loops: str) -> Self:
        """Write them out in full."""
        return self._step("unroll", loops=_names(loops))

    def vectorize(self, loop: str, lanes: int | None = None) -> Self:
        """Make its iterations the lanes of one vector, or of vectors of so many `lanes` that it then counts."""
        return self._step("vectorize", loop=_name(loop), lanes=None if lanes is None else _count(lanes))

    def parallel(self, *loops: str) -> Self:
        """Make the iterations of the outermost loops tasks for a CPU's cores, or a GPU's blocks."""
        return self._step("parallel", loops=_names(loops))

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
        return self._step("stage", buffer=_name(buffer), **where, name=_optional(name), order=_names(order))

    def lift(self, buffer: str, out_of: str, *, expand: bool = False) -> Self:
        """Allocate a buffer before a loop. With `expand`, it gets an axis for each loop that it leaves."""
        return self._step("lift", buffer=_name(buffer), out_of=_name(out_of), expand=bool(expand))

    def pipeline(self, loop: str, *buffers: str, stages: int = 2) -> Self:
        """Fill the buffers that are staged at a loop, or some of them, `stages - 1` iterations before their use."""
        return self._step("pipeline", loop=_name(loop), buffers=_names(buffers), stages=_count(stages))

    def replace(self, loop: str, instruction: Instruction | str, *, target: str | None = None) -> Self:
        """Put your own instruction, or a CPU's by name, in the place of a loop that computes what it means."""
        own = instruction if isinstance(instruction, Instruction) else _name(instruction)
        return self._step("replace", loop=_name(loop), instruction=own, target=_optional(target))

    def _step(self, kind: str, /, **arguments: Any) -> Self:
        return self._then(Step(kind, tuple(arguments.items())))


class Schedule(Primitives):
    """Steps that are checked only when a procedure takes them. It adds, slices and compares as a tuple does."""

    def __init__(self) -> None:
        self._steps: tuple[Step, ...] = ()

    @staticmethod
    def automatic(procedure: "Procedure", target: str | None = None) -> "Schedule":
        """What the solver chooses for a CPU or a GPU."""
        from bitlathe.lang.automatic import automatic

        return automatic(procedure, target)

    @staticmethod
    def hbl(procedure: "Procedure", memory: int) -> "Schedule":
        """The tiles of its largest nest that move the least through a memory of so many bytes."""
        from bitlathe.lang.tilings import one_level

        return one_level(procedure, memory, splits_filters=False)

    @staticmethod
    def convolution(procedure: "Procedure", memory: int) -> "Schedule":
        """As `hbl`, after splitting each filter's loop by its stride, so that a tile can take every other tap."""
        from bitlathe.lang.tilings import one_level

        return one_level(procedure, memory, splits_filters=True)

    @staticmethod
    def mip(procedure: "Procedure", target: str | Target | None = None) -> "Schedule":
        """Tiles of its largest nest for all of a target's levels at once, from the mixed-integer program."""
        from bitlathe.lang.tilings import all_levels

        return all_levels(procedure, target)

    def edited(self, position: int, **arguments: Any) -> "Schedule":
        """With other arguments for one step."""
        if not isinstance(position, int) or not -len(self) <= position < len(self):
            raise ScheduleError(f"there is no step {position!r} among {len(self)}. Count from zero.")
        step = self._steps[position]
        return self[:position] + _made(step.name, _arguments(step) | arguments) + self[position:][1:]

    def to_json(self) -> str:
        """The steps as JSON, in which the order of keys means nothing. Your own instructions are saved by name."""
        steps = (json.dumps({"step": step.name, **_arguments(step)}, default=str) for step in self._steps)
        return f'{{"{_VERSION_KEY}": {_VERSION}, "steps": [\n  ' + ",\n  ".join(steps) + "\n]}\n"

    @staticmethod
    def from_json(text: str | bytes, instructions: Iterable[Instruction] = ()) -> "Schedule":
        try:
            saved = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, TypeError, RecursionError) as error:
            raise ScheduleError(f"this is not JSON ({error}). Pass the text that `to_json` gave, not a path.") from None
        if not isinstance(saved, dict) or _VERSION_KEY not in saved or not isinstance(saved.get("steps"), list):
            raise ScheduleError("this JSON is no schedule. Pass the text that `to_json` gave.")
        if saved[_VERSION_KEY] not in range(1, _VERSION + 1):
            raise ScheduleError(f"this schedule has version {saved[_VERSION_KEY]!r:.20}. Upgrade Bitlathe to read it.")
        own, result = {str(each): each for each in instructions}, Schedule()
        for entry in saved["steps"]:
            arguments = dict(entry) if isinstance(entry, dict) else {}
            if isinstance(name := arguments.get("instruction"), str):
                arguments["instruction"] = own.get(name, name)
            result += _made(arguments.pop("step", None), arguments)
        return result

    def __add__(self, other: "Schedule") -> "Schedule":
        return _of(self._steps + other._steps) if isinstance(other, Schedule) else NotImplemented

    def __getitem__(self, part: int | slice) -> "Schedule":
        return _of(self._steps[part] if isinstance(part, slice) else (self._steps[part],))

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator["Schedule"]:
        return (_of((step,)) for step in self._steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._steps == other._steps

    def __hash__(self) -> int:
        return hash(self._steps)

    def __repr__(self) -> str:
        """As Python that makes it."""
        calls = [f".{step.name}({', '.join(_spelled(step))})" for step in self._steps]
        return "\n    ".join(["(", "Schedule()", *calls]) + "\n)" if len(calls) > 1 else "".join(["Schedule()", *calls])

    def _then(self, step: Step) -> Self:
        return _of((*self._steps, step))  # type: ignore[return-value]


def steps_of(schedule: Schedule) -> tuple[Step, ...]:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"a {type(schedule).__name__} is no schedule. Make one with lang.Schedule.")
    return schedule._steps


def _of(steps: tuple[Step, ...]) -> Schedule:
    schedule = Schedule()
    schedule._steps = steps
    return schedule


def _parameters(kind: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(Schedule(), kind)).parameters


def _arguments(step: Step) -> dict[str, Any]:
    """A step's arguments, without those that have their default values."""
    return {name: value for name, value in step.arguments if value != _parameters(step.name)[name].default}


def _spelled(step: Step) -> Iterator[str]:
    for name, value in _arguments(step).items():
        parameter = _parameters(step.name)[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield from map(repr, value)
        elif name == "sides":
            yield repr(dict(value))
        else:
            yield repr(value) if parameter.default is parameter.empty else f"{name}={value!r}"


def _made(kind: object, arguments: Mapping[str, Any]) -> Schedule:
    kinds = [name for name in vars(Primitives) if not name.startswith("_")]
    if not isinstance(kind, str) or kind not in kinds:
        raise ScheduleError(f"there is no step {kind!r:.40}. Use one of {', '.join(kinds)}.")
    parameters = _parameters(kind)
    needed = {
        name for name, each in parameters.items() if each.default is each.empty and each.kind is not each.VAR_POSITIONAL
    }
    if not needed <= arguments.keys() <= parameters.keys():
        raise ScheduleError(f"{kind} takes {', '.join(parameters)}, not {', '.join(arguments) or 'nothing'}.")
    call = inspect.signature(getattr(Schedule(), kind)).bind_partial()
    listed = (name for name in arguments if parameters[name].kind is inspect.Parameter.VAR_POSITIONAL)
    call.arguments.update({**arguments, **{name: _names(arguments[name]) for name in listed}})
    schedule: Schedule = getattr(Schedule(), kind)(*call.args, **call.kwargs)
    return schedule


def _name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ScheduleError(f"{name!r:.40} is no name. Give a string, as the printed procedure has it.")
    return name


def _optional(name: object) -> str | None:
    return None if name in (None, "") else _name(name)


def _names(names: object) -> tuple[str, ...]:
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
