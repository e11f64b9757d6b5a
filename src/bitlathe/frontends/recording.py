"""A call of `linear`, `einsum`, a function or a kernel, kept as a graph that can be run, differentiated or spliced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

from bitlathe.errors import BitlatheError
from bitlathe.formats.format import Format
from bitlathe.frontends.kernels.types import ELEMENTS
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.repeats import Calls, remember, repeated
from bitlathe.frontends.runnable import Runnable
from bitlathe.frontends.trace import Trace, WeightStandIn
from bitlathe.frontends.traced import Made, Traced
from bitlathe.frontends.weight import Weight
from bitlathe.graph.gradients import add_gradients
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Size, static
from bitlathe.ir.types import DType, f32, f64
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


class Operand(NamedTuple):
    """What stands for an array or a weight among a call's arguments. An extent of None may be any."""

    element: DType | Format
    shape: tuple[int | None, ...]


@dataclass(eq=False)
class Recording:
    name: str
    trace: Trace
    inputs: list[Buffer]  # They are row-major.
    results: Sequence[Buffer]
    returns_tuple: bool = True
    written: Sequence[int] = ()  # Of a kernel: the input that each result is the new value of.
    _runnables: dict[Cpu | Gpu, Runnable] = field(default_factory=dict)
    _calls: Calls = field(default_factory=dict)
    _gradients: dict[tuple[int, ...], "Recording"] = field(default_factory=dict)

    def shapes(self, inputs: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        """The shapes of the results, from the shapes of the inputs."""
        pairs = zip(self.inputs, inputs, strict=True)
        sizes: dict[Expr, Any] = {
            own: n for x, shape in pairs if not x.format for own, n in zip(x.shape, shape, strict=True)
        }
        return [tuple(sizes[n] if isinstance(n, Size) else static(n) for n in result.shape) for result in self.results]

    def __call__(self, *values: Any) -> list[Any]:
        arrays = {f"operand {at}": value for at, value in enumerate(values) if not isinstance(value, Weight)}
        weights = tuple(ref(value) for value in values if isinstance(value, Weight))
        if (results := repeated(self._calls, weights, [*arrays.values()])) is not NotImplemented:
            return [*results]
        place = Placement(arrays, next(iter(arrays.values())), None)
        target = place.target_for([*values, *self.trace.captured.values()])
        if target not in self._runnables:
            self._runnables[target] = Runnable.of(self.trace, self.name, target)
        shapes = self.shapes([value.shape for value in values])
        results = [place.new(shape, buffer.dtype.numpy) for shape, buffer in zip(shapes, self.results, strict=True)]
        pairs = zip((*self.inputs, *self.results), (*values, *results), strict=True)
        given = {
            buffer: value if buffer.format else place.read(value, buffer.name, ELEMENTS) for buffer, value in pairs
        }
        served = self._runnables[target].run(place, given | dict(self.trace.captured), {})
        results = [*map(place.returned, results)]
        if served:
            remember(self._calls, weights, [*arrays.values()], results, served._replace(returned=list))
        return results

    def gradient(self, wanted: tuple[int, ...]) -> "Recording":
        """From the inputs and the gradients of the results that are floats, to the gradients of the `wanted` inputs.

        It computes again whatever it needs of this call. It raises `NoGradient` if there is none.
        """
        if wanted not in self._gradients:
            trace, inputs = self.trace.continued(), [self.inputs[at] for at in wanted]
            seeds = [(each, array("slopes", each.dtype, *each.shape)) for each in self.results if each.dtype.is_float]
            with trace.active():
                sums = add_gradients(g := trace.graph, seeds, inputs, trace.adjoints)
            casts = (
                nn.elementwise(g, "gradient", lambda x, to=own.dtype: x.cast(to), total)
                for own, total in zip(inputs, sums, strict=True)
            )
            given = [*self.inputs, *(seed for _, seed in seeds)]
            self._gradients[wanted] = Recording(f"{self.name}_backward", trace, given, [*map(g.output, casts)])
        return self._gradients[wanted]


def record(name: str, function: Callable[..., Any], arguments: Mapping[int | str, Any], writes: bool) -> Recording:
    """Trace a call whose `arguments` are by position or keyword. Only if it `writes` may it change its arrays."""
    operands = {key: value for key, value in arguments.items() if isinstance(value, Operand)}
    trace, stand_ins = trace_for([operand.element for operand in operands.values()]), dict[int | str, Any]()
    for key, (element, shape) in operands.items():
        label, extents = f"operand{key}", [Size("size") if extent is None else extent for extent in shape]
        if isinstance(element, Format):
            stand_ins[key] = WeightStandIn(trace, nn.weight(label, (static(extents[0]), static(extents[1])), element))
        else:
            stand_ins[key] = (Made if writes else Traced)(trace, array(label, element, *extents))
    inputs = [each.buffer for each in stand_ins.values()]
    with trace.active():
        returned = called(function, {**arguments, **stand_ins})
    if not writes:
        return Recording(name, trace, inputs, results_of(name, returned), isinstance(returned, tuple | list))
    changed = {at: each for at, each in enumerate(stand_ins.values()) if each.buffer is not inputs[at]}
    return Recording(name, trace, inputs, results_of(name, [*changed.values()]), written=[*changed])


def called(function: Callable[..., Any], arguments: Mapping[int | str, Any]) -> Any:
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return function(*(value for key, value in arguments.items() if key not in keywords), **keywords)


def trace_for(elements: Sequence[DType | Format], is_guarded: bool = True) -> Trace:
    """An empty trace, for a function whose arguments have such elements."""
    return Trace(is_guarded, ELEMENTS, f64 if f64 in elements else f32)


def results_of(name: str, returned: Any) -> tuple[Buffer, ...]:
    """Make what a function returns the outputs of its graph. An argument, or an array that comes twice, is copied."""

    def output(result: Traced) -> Buffer:
        g, buffer = result.trace.graph, result.buffer
        return g.output(buffer if buffer in g.temporaries else nn.elementwise(g, "result", lambda value: value, buffer))

    results = returned if isinstance(returned, tuple | list) else [returned]
    if not all(isinstance(result, Traced) for result in results):
        raise BitlatheError(f"{name} returned {returned!r:.60}. Return an array that it made, or a tuple of them.")
    return tuple(map(output, results))
