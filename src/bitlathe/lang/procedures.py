"""`Procedure`: loops that can be printed, rewritten and run."""

from collections.abc import Mapping
from copy import copy
from functools import reduce
from typing import Any, Self

from bitlathe.errors import ScheduleError
from bitlathe.ir.expr import Expr
from bitlathe.ir.printer import show
from bitlathe.ir.stmt import Block, Kernel
from bitlathe.lang.calls import wants_interpreter
from bitlathe.lang.execution import Execution
from bitlathe.lang.interface import Interface, bound_arguments
from bitlathe.lang.schedules import Primitives, Schedule, steps_of
from bitlathe.lang.specialisations import Origin
from bitlathe.lang.steps import Step, loop_names, with_distinct_names


class Procedure(Primitives):
    """It takes the arguments of the kernel or the function whose `procedure` made it."""

    def __init__(self, origin: Origin, interface: Interface, kernel: Kernel, schedule: Schedule) -> None:
        self._origin, self._interface, self._kernel, self._schedule = origin, interface, kernel, schedule
        self._execution = Execution(interface, kernel.body)
        self._grid: Mapping[Expr, int] = {}
        self.__wrapped__ = origin.function  # A function that calls this procedure depends on what that one reads.

    @property
    def loops(self) -> list[str]:
        """Their names, in the order in which they are printed."""
        return [*loop_names(self._kernel)]

    @property
    def schedule(self) -> Schedule:
        """The steps that it has taken."""
        return self._schedule

    def apply(self, schedule: Schedule) -> "Procedure":
        return reduce(Procedure._then, steps_of(schedule), self)

    def __call__(self, *args: Any, target: str | None = None, **kwargs: Any) -> Any:
        return run(self, self._bound(args, kwargs), target, wants_interpreter())

    def interpret(self, *args: Any, **kwargs: Any) -> Any:
        """Run it slowly, with `print` working and every access checked."""
        return run(self, self._bound(args, kwargs), None, is_interpreted=True)

    def emit(self, stage: str = "asm", *, target: str | None = None) -> str:
        """Its code as "ir", "llvm" or "asm", for any CPU or GPU, with row-major arrays."""
        return self._execution.listing(stage, target)

    def __repr__(self) -> str:
        return show(self._kernel)

    def _bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = bound_arguments(self._interface.name, self._interface.signature, args, kwargs)
        self._origin.require_unchanged(given)
        return given

    def _then(self, step: Step) -> Self:
        result = type(self)(self._origin, self._interface, step.applied(self._kernel), self._schedule._then(step))
        result._grid = self._grid
        return result


def procedure_of(origin: Origin, interface: Interface, body: Block) -> Procedure:
    kernel = Kernel(interface.name, tuple(interface.parameters), body)
    return Procedure(origin, interface, with_distinct_names(kernel), Schedule())


def on_grid(procedure: Procedure, counts: tuple[int, ...]) -> Procedure:
    """With values for the symbolic extents of its grid. It shares the other's compiled code."""
    result = copy(procedure)
    result._grid = dict(zip(procedure._interface.grid, counts, strict=True))
    return result


def run(procedure: Procedure, given: Mapping[str, Any], target: str | None, is_interpreted: bool) -> Any:
    """Run a procedure on bound arguments. The caller has made sure that it was made for these constants."""
    return procedure._execution.run(given, procedure._grid, target, is_interpreted)


def kernel_of(procedure: Procedure) -> Kernel:
    if not isinstance(procedure, Procedure):
        raise ScheduleError(f"a {type(procedure).__name__} is no procedure. Get one from its `.procedure(...)`.")
    return procedure._kernel
