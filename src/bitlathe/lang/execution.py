"""Running the loops of a procedure: natively, in the interpreter, or as a part of the function that is being traced."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from bitlathe.analysis.accesses import Scope
from bitlathe.analysis.bounds_checks import Check, with_checks
from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.listing import listing
from bitlathe.backends.registry import backend_for
from bitlathe.errors import BitlatheError
from bitlathe.frontends.arrays import as_numpy, is_array
from bitlathe.frontends.kernels.specialisations import REMEMBERED
from bitlathe.frontends.kernels.types import ELEMENTS
from bitlathe.frontends.kernels.writer import is_writing
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.runnable import Runnable
from bitlathe.frontends.trace import StandIn, Trace, current_trace, is_tracing
from bitlathe.frontends.traced import Made
from bitlathe.frontends.under_torch import writing
from bitlathe.frontends.weight import Weight
from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.pipeline import lower
from bitlathe.ir.compute import compute
from bitlathe.ir.expr import Buffer, Expr, Size, lift
from bitlathe.ir.interpret import interpret
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Block, Kernel, Parameter
from bitlathe.ir.walk import allocated, relocated, substitute, variables, written
from bitlathe.lang.backward import adjoint
from bitlathe.lang.calls import check_writable, strides_of, where_it_lies
from bitlathe.lang.interface import Interface, as_number
from bitlathe.lang.repeats import Call
from bitlathe.schedule.primitives.edit import copied
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import describe_target
from bitlathe.targets.nvidia import Gpu

Strides = tuple[tuple[int | None, ...] | None, ...]  # For each buffer, unless it is row-major. None is any stride.


class Execution:
    def __init__(self, interface: Interface, body: Block) -> None:
        self.interface, self.body = interface, body
        self._names = {buffer: name for name, buffer in reversed([*interface.buffers.items()])}  # The first of each.
        self._writes = [self._names[buffer] for buffer in written(*body) if buffer in self._names]
        self._compiled = lru_cache(REMEMBERED)(self._compile)

    def listing(self, stage: str, name: str | None) -> str:
        backend = backend_for(describe_target(name))
        return listing(lower(self._graph(self.body)[0], backend, name=self.interface.name).steps, {}, backend, stage)

    def run(
        self,
        given: Mapping[str, Any],
        grid: Mapping[Expr, int],
        target: str | None,
        is_interpreted: bool,
        call: Call | None,
    ) -> Any:
        interface = self.interface
        if is_writing():
            raise BitlatheError(f"{interface.name} cannot be launched from inside a kernel. Call it from a function.")
        if is_tracing():
            return self._record(current_trace(), given, grid)
        arrays = {
            name: given[name]
            for name in interface.buffers.keys() - interface.numbers
            if not isinstance(given[name], Weight)
        }
        example = next((given[name] for name in interface.buffers if name in arrays), None)
        place = Placement(arrays, example, None if is_interpreted else target)
        if is_interpreted and place.gpu is not None:
            raise BitlatheError("the interpreter runs on this machine's own memory. Move the arrays to the CPU.")
        values = self._values(given, lambda value, name: place.read(value, name, ELEMENTS))
        sizes = interface.sizes(values, grid)
        distinct = {name: values[name] for name in self._names.values() if name in arrays}
        self._check_aliases({name: where_it_lies(values[name]) for name in arrays})
        check_writable(distinct, given, self._writes)

        arguments, results = interface.arguments(values, place)
        results = [*map(place.returned, results)]
        with writing(given[name] for name in self._writes):
            if is_interpreted:
                self._interpret(arguments, sizes)
            else:
                strides = tuple(map(_strides, arguments, arguments.values()))
                runnable, strided = self._compiled(place.target_for(arguments.values()), strides)
                served = runnable.run(place, dict(zip(strided, arguments.values(), strict=True)), sizes)
                if call and served and not grid:  # A replay takes its sizes from the arrays alone.
                    call.remember(interface, results, served, self._writes)
        return interface.returned(results)

    def _values(self, given: Mapping[str, Any], read: Callable[[Any, str], Any]) -> dict[str, Any]:
        def value(name: str, buffer: Buffer) -> Any:
            if name in self.interface.numbers:
                return as_number(name, given[name], buffer)
            if not (isinstance(given[name], Weight | StandIn) or is_array(given[name])):
                raise BitlatheError(f"{name} is a {type(given[name]).__name__}. Pass an array of NumPy's or PyTorch's.")
            return given[name] if isinstance(given[name], Weight | StandIn) else read(given[name], name)

        return {name: value(name, buffer) for name, buffer in self.interface.buffers.items()}

    def _check_aliases(self, places: Mapping[str, Hashable]) -> None:
        for name, place in places.items():
            if place != places[self._names[self.interface.buffers[name]]]:
                raise BitlatheError(
                    f"this procedure was made with {name} as one of its other arrays. Pass it so again."
                )

    def _interpret(self, arguments: Mapping[Buffer, Any], sizes: Mapping[Expr, int]) -> None:
        arrays = {b: as_numpy(x.dequantize(), b.name) if isinstance(x, Weight) else x for b, x in arguments.items()}
        parameters: list[Parameter] = [*arrays, *(size for size in sizes if isinstance(size, Size))]
        interpret(Kernel(self.interface.name, tuple(parameters), self.body), {**arrays, **sizes})

    def _compile(self, target: Cpu | Gpu, strides: Strides) -> tuple[Runnable, list[Buffer]]:
        interface = self.interface
        buffers = interface.parameters
        strided = {
            buffer: replace(buffer, strides=tuple(Size("stride") if step is None else lift(step) for step in steps))
            for buffer, steps in zip(buffers, strides, strict=True)
            if steps is not None
        }
        graph, checks = self._graph(relocated(self.body, strided))
        return Runnable(compile_graph(graph, interface.name, target), checks), [strided.get(b, b) for b in buffers]

    def _graph(self, body: Block) -> tuple[Graph, list[Check]]:
        checks: list[Check] = []
        return Graph([KernelCall(self.interface.name, with_checks(body, Scope(), checks))]), checks

    def _record(self, trace: Trace, given: Mapping[str, Any], grid: Mapping[Expr, int]) -> Any:
        """Add the call to a function's graph. What it writes gets a new buffer, so the graph's values never change."""
        interface = self.interface
        values = self._values(given, as_numpy)
        self._check_aliases(
            {name: where_it_lies(x) if isinstance(x, np.ndarray) else id(x) for name, x in values.items()}
        )
        sizes, copies = interface.sizes(values, grid), []
        buffers = {buffer: trace.buffer(values[name], name, ELEMENTS) for name, buffer in interface.buffers.items()}
        buffers |= {buffer: trace.buffer(value, types=ELEMENTS) for buffer, value in interface.captured.items()}
        for name in self._writes:
            array = given[name]
            if not isinstance(array, Made) or array.has_views:
                raise BitlatheError(
                    f"{interface.name} writes {name}. Inside a function, that must be a whole array from lang.empty "
                    "or lang.compute, of which no slice or other view has been taken."
                )
            if any(
                given[other] is array and buffer is not interface.buffers[name]
                for other, buffer in interface.buffers.items()
            ):
                raise BitlatheError(f"{interface.name} writes {name}, which is another of its arrays too. Pass a copy.")
            copy = compute(array.buffer.name, array.buffer.shape, lambda *i, old=array.buffer: old[i])
            copies += [] if array.is_blank else [copy]
            buffers[interface.buffers[name]], array.buffer, array.is_blank = copy.output, copy.output, False
        buffers |= {buffer: replace(buffer) for buffer in interface.results}
        trace.graph.temporaries.update(buffers[buffer] for buffer in written(*self.body) if buffer in buffers)

        constants = {size: lift(value) for size, value in sizes.items()}
        sized = (buffer for buffer in allocated(*self.body) if variables(*buffer.shape))
        buffers |= {buffer: replace(buffer, shape=simplify(substitute(buffer.shape, constants))) for buffer in sized}
        body = copied(substitute(relocated(self.body, buffers), constants))
        body = with_checks(body, Scope(), trace.checks) if trace.is_guarded else body
        trace.graph.operations += [*copies, call := KernelCall(interface.name, body)]
        if interface.backward:
            own = {name: buffers[buffer] for name, buffer in interface.buffers.items() if name not in interface.numbers}
            trace.adjoints[call] = partial(adjoint, interface, self._writes, own, given)
        return interface.returned([Made(trace, buffers[buffer]) for buffer in interface.results])


def _strides(buffer: Buffer, value: Any) -> tuple[int | None, ...] | None:
    """The strides to compile an argument for. If its shape is symbolic, so is every stride but 1."""
    steps = None if isinstance(value, Weight) else strides_of(value)
    return steps if steps is None or not variables(*buffer.shape) else tuple(1 if step == 1 else None for step in steps)
