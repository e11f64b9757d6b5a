"""Running the loops of a procedure: natively, in the interpreter, or as a part of the function that is being traced."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from bitlathe.api.arrays import as_numpy
from bitlathe.api.placement import Placement
from bitlathe.api.trace import StandIn, Trace, stand_in_among
from bitlathe.api.weight import Weight
from bitlathe.dsl.accesses import Scope
from bitlathe.dsl.bounds import Check, with_checks
from bitlathe.dsl.compute import compute
from bitlathe.dsl.front.types import ELEMENTS
from bitlathe.errors import BitlatheError
from bitlathe.graph.compile import compile_graph
from bitlathe.graph.graph import Graph, KernelCall
from bitlathe.ir.expr import Buffer, Call, Expr, Intrinsic, Size, lift
from bitlathe.ir.interpret import interpret
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Block, Kernel
from bitlathe.ir.walk import allocated, relocated, rewrite, substitute, variables, written
from bitlathe.lang.calls import REMEMBERED, Runnable, check_writable, note_writes, strides_of, where_it_lies
from bitlathe.lang.computes import Made
from bitlathe.lang.interface import Interface, as_number
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

Spelling = Callable[[Cpu | Gpu], Callable[..., Expr]]
Strides = tuple[tuple[int | None, ...] | None, ...]  # For each buffer, unless it is row-major. None is any stride.


class Execution:
    def __init__(self, interface: Interface, body: Block, spellings: Mapping[Intrinsic, Spelling]) -> None:
        self.interface, self.body, self.spellings = interface, body, spellings
        self._writes = [name for name, buffer in interface.buffers.items() if buffer in written(*body)]
        self._compiled = lru_cache(REMEMBERED)(self._compile)

    def graph(self, body: Block, target: Cpu | Gpu) -> tuple[Graph, list[Check]]:
        checks: list[Check] = []
        body = rewrite(with_checks(body, Scope(), checks), lambda expr: self._spelled(expr, target))
        return Graph(calls=[KernelCall(0, self.interface.name, body)]), checks

    def run(self, given: Mapping[str, Any], target: str | None, is_interpreted: bool) -> Any:
        interface = self.interface
        interface.check_constants(given)
        if stand_in := stand_in_among(given.values()):
            return self._record(stand_in.trace, given)
        arrays = {
            name: given[name]
            for name in interface.buffers.keys() - interface.numbers
            if not isinstance(given[name], Weight)
        }
        example = next((given[name] for name in interface.buffers if name in arrays), None)
        place = Placement(arrays, example, None if is_interpreted else target)
        if is_interpreted and place.gpu is not None:
            raise BitlatheError("the interpreter runs on this machine's own memory. Move the arrays to the CPU.")
        values = self._values(given, lambda value, name: place.read(value, name, interface.types))
        sizes = interface.sizes(values)
        distinct = {name: values[name] for name in {interface.buffers[name]: name for name in arrays}.values()}
        for name in arrays:
            if all(where_it_lies(values[name]) != where_it_lies(each) for each in distinct.values()):
                raise BitlatheError(
                    f"this procedure was made with {name} as one of its other arrays. Pass it so again."
                )
        check_writable(distinct, given, [name for name in self._writes if name in distinct])

        results = [place.new(buffer.extents, buffer.dtype.numpy) for buffer in interface.results]
        arguments = {buffer: values[name] for name, buffer in interface.buffers.items()} | dict(interface.captured)
        arguments |= {b: place.read(x, "a result", ELEMENTS) for b, x in zip(interface.results, results, strict=True)}
        try:
            if is_interpreted:
                self._interpret(arguments, sizes)
            else:
                runnable, strided = self._compiled(place.target, tuple(map(_strides, arguments, arguments.values())))
                runnable.run(place, dict(zip(strided, arguments.values(), strict=True)), sizes)
        finally:
            note_writes([given[name] for name in self._writes])
        returned = tuple(map(place.returned, results))
        return returned if interface.returns_tuple else next(iter(returned), None)

    def _values(self, given: Mapping[str, Any], read: Callable[[Any, str], Any]) -> dict[str, Any]:
        def value(name: str, buffer: Buffer) -> Any:
            if name in self.interface.numbers:
                return as_number(name, given[name], buffer)
            return given[name] if isinstance(given[name], Weight | StandIn) else read(given[name], name)

        return {name: value(name, buffer) for name, buffer in self.interface.buffers.items()}

    def _interpret(self, arguments: Mapping[Buffer, Any], sizes: Mapping[Expr, int]) -> None:
        arrays = {b: as_numpy(x.dequantize(), b.name) if isinstance(x, Weight) else x for b, x in arguments.items()}
        parameters = (*arrays, *(size for size in sizes if isinstance(size, Size)))
        interpret(Kernel(self.interface.name, parameters, self.body), {**arrays, **sizes})

    def _compile(self, target: Cpu | Gpu, strides: Strides) -> tuple[Runnable, list[Buffer]]:
        interface = self.interface
        buffers = [*dict.fromkeys([*interface.buffers.values(), *interface.captured, *interface.results])]
        strided = {
            buffer: replace(buffer, strides=tuple(Size("stride") if step is None else lift(step) for step in steps))
            for buffer, steps in zip(buffers, strides, strict=True)
            if steps is not None
        }
        graph, checks = self.graph(relocated(self.body, strided), target)
        return Runnable(compile_graph(graph, interface.name, target), checks), [strided.get(b, b) for b in buffers]

    def _spelled(self, expr: Expr, target: Cpu | Gpu) -> Expr:
        if isinstance(expr, Call) and expr.intrinsic in self.spellings:
            return self.spellings[expr.intrinsic](target)(*expr.operands)
        return expr

    def _record(self, trace: Trace, given: Mapping[str, Any]) -> Any:
        """What the kernel writes gets a new buffer, so that the graph's values never change."""
        interface = self.interface
        values = self._values(given, as_numpy)
        sizes, copies = interface.sizes(values), []
        buffers = {buffer: trace.buffer(values[name], name, ELEMENTS) for name, buffer in interface.buffers.items()}
        buffers |= {buffer: trace.buffer(value, types=ELEMENTS) for buffer, value in interface.captured.items()}
        for name in {interface.buffers[name]: name for name in self._writes}.values():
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
        buffers |= {b: replace(b, shape=simplify(substitute(b.shape, constants))) for b in allocated(*self.body)}
        graph, checks = self.graph(simplify(substitute(relocated(self.body, buffers), constants)), trace.target)
        trace.graph.calls.append(replace(graph.calls[0], position=len(trace.graph.operations), copies=tuple(copies)))
        trace.checks += checks
        returned = tuple(Made(trace, buffers[buffer]) for buffer in interface.results)
        return returned if interface.returns_tuple else next(iter(returned), None)


def _strides(buffer: Buffer, value: Any) -> tuple[int | None, ...] | None:
    """Where its shape may change from call to call, so may every stride but 1."""
    steps = None if isinstance(value, Weight) else strides_of(value)
    return steps if steps is None or not variables(*buffer.shape) else tuple(1 if step == 1 else None for step in steps)
