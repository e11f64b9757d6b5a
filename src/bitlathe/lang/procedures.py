"""`Procedure`: loops that can be printed, rewritten and run."""

from collections.abc import Mapping
from copy import copy
from functools import reduce
from typing import Any, Self

from bitlathe.frontends.kernels.specialisations import Origin
from bitlathe.frontends.trace import wants_interpreter
from bitlathe.frontends.under_torch import opaque
from bitlathe.ir.expr import Expr
from bitlathe.ir.stmt import Block, Kernel
from bitlathe.lang.execution import Execution
from bitlathe.lang.interface import Interface, bound_arguments
from bitlathe.lang.primitives import Scheduled
from bitlathe.lang.repeats import Call, Repeats
from bitlathe.lang.schedules import Schedule, schedule_of, steps_of
from bitlathe.lang.steps import Step, with_distinct_names


class Procedure(Scheduled):
    """The loops of a kernel or a function. It is called with the arguments of the one whose `procedure` made it."""

    def __init__(self, interface: Interface, kernel: Kernel, origin: Origin | None) -> None:
        super().__init__(kernel)
        self._interface, self._origin, self._execution = interface, origin, Execution(interface, kernel.body)
        self._grid: Mapping[Expr, int] = {}
        self._repeats = Repeats(origin.function if origin else None)
        if origin:  # A function that calls this procedure depends on what that one reads.
            self.__wrapped__ = origin.function

    @property
    def schedule(self) -> Schedule:
        """The steps that this procedure has taken."""
        return schedule_of(self._steps)

    def apply(self, schedule: Schedule) -> "Procedure":
        return reduce(Procedure._then, steps_of(schedule), self)

    @opaque
    def __call__(self, *args: Any, target: str | None = None, **kwargs: Any) -> Any:
        call = self._repeats.described(args, kwargs, target)
        if call and (result := call.again()) is not NotImplemented:
            return result
        return run(self, self._bound(args, kwargs), target, wants_interpreter(), call)

    @opaque
    def interpret(self, *args: Any, **kwargs: Any) -> Any:
        """Run the procedure slowly, with `print` working and every access checked."""
        return run(self, self._bound(args, kwargs), None, is_interpreted=True)

    def emit(self, stage: str = "asm", *, target: str | None = None) -> str:
        """The procedure's code as "ir", "llvm" or "asm", for any CPU or GPU, with row-major arrays."""
        return self._execution.listing(stage, target)

    def _bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = bound_arguments(self._interface.name, self._interface.signature, args, kwargs)
        if self._origin:
            self._origin.require_unchanged(given)
        return given

    def _then(self, step: Step) -> Self:
        result = super()._then(step)
        result._execution = Execution(self._interface, result._kernel.body)
        result._repeats = Repeats(self._origin.function if self._origin else None)
        return result


def procedure_of(interface: Interface, body: Block, origin: Origin | None = None) -> Procedure:
    """A procedure with no steps taken. Loops that were not traced from Python have no `origin`."""
    kernel = Kernel(interface.name, tuple(interface.parameters), body)
    return Procedure(interface, with_distinct_names(kernel), origin)


def on_grid(procedure: Procedure, counts: tuple[int, ...]) -> Procedure:
    """A procedure with values for the symbolic extents of its grid. It shares the original's compiled code."""
    result = copy(procedure)
    result._grid = dict(zip(procedure._interface.grid, counts, strict=True))
    return result


def run(
    procedure: Procedure, given: Mapping[str, Any], target: str | None, is_interpreted: bool, call: Call | None = None
) -> Any:
    """Run a procedure on bound arguments. The caller has made sure that it was made for these constants."""
    return procedure._execution.run(given, procedure._grid, target, is_interpreted, call)
