"""`Schedule`: a list of scheduling steps as a value, which can be generated, edited and saved."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final, Self

from bitlathe.errors import ScheduleError
from bitlathe.lang.automatic import automatic
from bitlathe.lang.instructions import Instruction
from bitlathe.lang.primitives import Primitives, Scheduled, checked_names, kernel_of
from bitlathe.lang.steps import Step
from bitlathe.lang.tilings import all_levels, one_level
from bitlathe.targets.target import Target

_VERSION_KEY: Final = "bitlathe_schedule"
_VERSION: Final = 2  # Version 1 wrote a tile's sides as an object, whose order JSON does not keep.


class Schedule(Primitives):
    """Steps that are checked only when a procedure takes them. It adds, slices and compares as a tuple does."""

    def __init__(self) -> None:
        self._steps: tuple[Step, ...] = ()

    @staticmethod
    def automatic(procedure: Scheduled, target: str | None = None) -> "Schedule":
        """The schedule that the solver chooses for a procedure, on a CPU or a GPU."""
        return _generated(automatic, procedure, target)

    @staticmethod
    def hbl(procedure: Scheduled, memory: int) -> "Schedule":
        """The tiles of a procedure's largest nest that move the least through a memory of so many bytes."""
        return _generated(one_level, procedure, memory, splits_filters=False)

    @staticmethod
    def convolution(procedure: Scheduled, memory: int) -> "Schedule":
        """The tiles of `hbl`, with each filter's loop split by its stride so that a tile can take every other tap."""
        return _generated(one_level, procedure, memory, splits_filters=True)

    @staticmethod
    def mip(procedure: Scheduled, target: str | Target | None = None) -> "Schedule":
        """Tiles of a procedure's largest nest for all of a target's levels at once, from the mixed-integer program."""
        return _generated(all_levels, procedure, target)

    def edited(self, position: int, **arguments: Any) -> "Schedule":
        """The schedule with other arguments for the step at one position."""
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
        return schedule_of(self._steps + other._steps) if isinstance(other, Schedule) else NotImplemented

    def __getitem__(self, part: int | slice) -> "Schedule":
        return schedule_of(self._steps[part] if isinstance(part, slice) else (self._steps[part],))

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator["Schedule"]:
        return (schedule_of((step,)) for step in self._steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._steps == other._steps

    def __hash__(self) -> int:
        return hash(self._steps)

    def __repr__(self) -> str:
        """The Python that makes this schedule."""
        calls = [f".{step.name}({', '.join(_spelled(step))})" for step in self._steps]
        return "\n    ".join(["(", "Schedule()", *calls]) + "\n)" if len(calls) > 1 else "".join(["Schedule()", *calls])

    def _then(self, step: Step) -> Self:
        return schedule_of((*self._steps, step))  # type: ignore[return-value]


def steps_of(schedule: Schedule) -> tuple[Step, ...]:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"a {type(schedule).__name__} is no schedule. Make one with lang.Schedule.")
    return schedule._steps


def _generated(generator: Callable[..., Scheduled], procedure: Scheduled, *arguments: Any, **options: Any) -> Schedule:
    """The steps that a generator takes from a procedure's present loops."""
    return schedule_of(generator(Scheduled(kernel_of(procedure)), *arguments, **options)._steps)


def schedule_of(steps: tuple[Step, ...]) -> Schedule:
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
    call.arguments.update({**arguments, **{name: checked_names(arguments[name]) for name in listed}})
    schedule: Schedule = getattr(Schedule(), kind)(*call.args, **call.kwargs)
    return schedule
