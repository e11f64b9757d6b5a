"""`@function`: computes, kernels and NumPy's operators, traced into one graph."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import update_wrapper
from typing import Any

import numpy as np

from bitlathe.errors import BitlatheError
from bitlathe.formats.format import Format
from bitlathe.frontends.arrays import is_array, type_name
from bitlathe.frontends.einsum_graph import Signature
from bitlathe.frontends.joining import joining
from bitlathe.frontends.kernels.specialisations import Origin, Specialisations
from bitlathe.frontends.kernels.types import ELEMENTS, ArrayType
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.recording import results_of, trace_for
from bitlathe.frontends.runnable import Runnable
from bitlathe.frontends.trace import Trace, WeightStandIn, is_tracing, wants_interpreter
from bitlathe.frontends.traced import Traced
from bitlathe.frontends.under_torch import known, opaque
from bitlathe.frontends.weight import Weight
from bitlathe.graph.backend import Backend
from bitlathe.graph.ops import nn
from bitlathe.graph.pipeline import Lowering, lower
from bitlathe.graph.plan import Plan
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, lift, static
from bitlathe.ir.walk import variables
from bitlathe.lang.calls import strides_of
from bitlathe.lang.interface import Interface, bound_arguments
from bitlathe.lang.plain_loops import plain_loops
from bitlathe.lang.procedures import Procedure, procedure_of, run
from bitlathe.lang.repeats import Repeats
from bitlathe.runtime.device import DeviceArray
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

Kinds = tuple[Signature | None, ...]  # For each parameter. None is a constant, which becomes part of the code.


def function(body: Callable[..., Any]) -> "Function":
    """Compile a function from arrays to new arrays as one graph, once for each set of shapes, types and constants."""
    if not callable(body):
        raise BitlatheError(f"a {type(body).__name__} is no function. Put @lang.function over a `def`.")
    return Function(body)


class Function:
    """What `@function` returns. Called inside another function, it joins that one's graph."""

    def __init__(self, body: Callable[..., Any]) -> None:
        update_wrapper(self, body)  # First, since a body that wraps another `Function` has that one's attributes.
        self._body, self._signature = body, inspect.signature(body)
        self._name = getattr(body, "__name__", "function").strip("<>")
        self._compiled, self._loops = Specialisations(body, self._compile), Specialisations(body, self._procedure)
        self._key = known(self)
        self._repeats = Repeats(body)

    def _repeated(self, *args: Any, target: str | None = None, **kwargs: Any) -> Any:
        return self._repeats.again(args, kwargs, target)

    @joining(_repeated)
    def __call__(self, *args: Any, target: str | None = None, **kwargs: Any) -> Any:
        if is_tracing():
            return self._body(*args, **kwargs)
        if wants_interpreter():
            return self.interpret(*args, **kwargs)
        call = self._repeats.described(args, kwargs, target)
        place, values = self._read(args, kwargs, target)
        runnable, interface = self._compiled(*_kinds(values, has_strides=True), place.target_for(values.values()))
        arguments, results = interface.arguments(values, place)
        served, results = runnable.run(place, arguments, {}), [*map(place.returned, results)]
        if call and served:
            call.remember(interface, results, served, ())
        return interface.returned(results)

    @opaque
    def interpret(self, *args: Any, **kwargs: Any) -> Any:
        """Run the function slowly, with `print` working in its kernels and every access checked."""
        given = bound_arguments(self._name, self._signature, args, kwargs)
        return run(self.procedure(*args, **kwargs), given, None, is_interpreted=True)

    @opaque
    def procedure(self, *args: Any, **kwargs: Any) -> Procedure:
        """The function's plain loops, for such arguments. A type such as `f32[64, 64]` will do for an array."""
        return self._loops(*_kinds(self._read(args, kwargs, None)[1], has_strides=False))

    def _read(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: str | None
    ) -> tuple[Placement, dict[str, Any]]:
        given = bound_arguments(self._name, self._signature, args, kwargs)
        arrays = {name: value for name, value in given.items() if is_array(value)}
        place = Placement(arrays, next(iter(arrays.values()), None), target)
        return place, given | {name: place.read(value, name, ELEMENTS) for name, value in arrays.items()}

    def _compile(self, constants: Mapping[str, Any], kinds: Kinds, target: Cpu | Gpu) -> tuple[Runnable, Interface]:
        trace, interface = self._traced(constants, kinds, is_guarded=True)
        return Runnable.of(trace, self._name, target), interface

    def _procedure(self, constants: Mapping[str, Any], kinds: Kinds) -> Procedure:
        trace, interface = self._traced(constants, kinds, is_guarded=False)
        return procedure_of(interface, plain_loops(trace.graph, trace.sources), Origin(self._body, constants))

    def _traced(self, constants: Mapping[str, Any], kinds: Kinds, is_guarded: bool) -> tuple[Trace, Interface]:
        trace = trace_for([kind.element for kind in kinds if kind], is_guarded)
        buffers, arguments = dict[str, Buffer](), dict[str, Any]()
        for name, kind in zip(self._signature.parameters, kinds, strict=True):
            if kind is None:
                arguments[name] = constants[name]
            elif isinstance(kind.element, Format):
                buffers[name] = nn.weight(name, (kind.shape[0], kind.shape[1]), kind.element)
                arguments[name] = WeightStandIn(trace, buffers[name])
            else:
                strides = tuple(map(lift, kind.strides)) or None
                buffers[name] = replace(array(name, kind.element, *kind.shape), strides=strides)
                arguments[name] = Traced(trace, buffers[name])
        call = self._signature.bind_partial()
        call.arguments.update(arguments)
        with trace.active():
            returned = self._body(*call.args, **call.kwargs)
        is_tuple, results = isinstance(returned, tuple | list), results_of(self._name, returned)
        return trace, Interface(
            self._name, self._signature, buffers, captured=trace.captured, results=results, returns_tuple=is_tuple
        )


def plan_of(function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], backend: Backend) -> Plan:
    """The kernels that a call with these arguments would run."""
    values = function._read(args, kwargs, None)[1]
    trace, _ = function._traced(*_kinds(values, has_strides=True), is_guarded=True)
    return lower(trace.graph, backend, Lowering(trace.captured_arrays, folds_scales=False), function._name)


def _kinds(values: Mapping[str, Any], has_strides: bool) -> tuple[dict[str, Any], Kinds]:
    """The constants among the arguments, and the kind of each argument."""

    def kind(name: str, value: Any) -> Signature | None:
        if isinstance(value, Weight):
            return Signature(value.shape, (), value.format)
        if isinstance(value, ArrayType):
            if variables(*value.shape):
                raise BitlatheError(f"{name} has a symbolic size, which only a kernel can take. Give its extents.")
            return Signature(tuple(map(static, value.shape)), (), value.dtype)
        if isinstance(value, np.ndarray | DeviceArray):
            return Signature(value.shape, (has_strides and strides_of(value)) or (), ELEMENTS[type_name(value.dtype)])
        return None

    kinds = {name: kind(name, value) for name, value in values.items()}
    return {name: values[name] for name in kinds if kinds[name] is None}, tuple(kinds.values())
