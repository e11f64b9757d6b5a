"""`@kernel`: Python's loops, branches and assignments, compiled. `@instruction` takes such a kernel as its meaning."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext, suppress
from functools import update_wrapper
from numbers import Integral
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from bitlathe.errors import BitlatheError, KernelError
from bitlathe.formats.format import Format
from bitlathe.frontends.arrays import is_array, type_name
from bitlathe.frontends.joining import joining
from bitlathe.frontends.kernels.checks import check
from bitlathe.frontends.kernels.reader import read
from bitlathe.frontends.kernels.scatters import with_ordered_updates
from bitlathe.frontends.kernels.specialisations import Origin, Specialisations
from bitlathe.frontends.kernels.syntax import syntax_of
from bitlathe.frontends.kernels.tile import Place, Tile, Type, as_dtype
from bitlathe.frontends.kernels.types import ELEMENTS, ArrayType
from bitlathe.frontends.kernels.values import Values, scope_over
from bitlathe.frontends.kernels.writer import Writer, is_writing
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.trace import StandIn, wants_interpreter
from bitlathe.frontends.traced import Traced
from bitlathe.frontends.under_torch import known, opaque
from bitlathe.frontends.weight import Weight
from bitlathe.ir.builder import counter, nested
from bitlathe.ir.expr import Buffer, Expr, Size, lift
from bitlathe.ir.stmt import LoopKind, Source
from bitlathe.ir.types import DType, f32
from bitlathe.ir.walk import variables
from bitlathe.lang.calls import where_it_lies
from bitlathe.lang.instructions import Instruction
from bitlathe.lang.interface import Interface, bound_arguments
from bitlathe.lang.primitives import kernel_of
from bitlathe.lang.procedures import Procedure, on_grid, procedure_of, run
from bitlathe.lang.repeats import Repeats
from bitlathe.runtime.device import DeviceArray


def kernel(function: Callable[..., Any]) -> "Kernel":
    """Compile a function that writes to some of its arrays, once for each set of shapes, types and constants."""
    if not isinstance(function, FunctionType):
        raise BitlatheError(f"a {type(function).__name__} cannot be a kernel. Put @lang.kernel directly over a `def`.")
    syntax_of(function.__code__)
    return Kernel(_Definition(function), ())


def instruction(*, llvm: str | None = None, ptx: str | None = None) -> Callable[[Callable[..., Any]], Instruction]:
    """Declare an instruction by its meaning: a kernel over small annotated arrays, of which it writes one.

    `llvm` spells it for a CPU and `ptx` for a GPU. In them `{a}` is what the array `a` holds, as one vector, and
    `{result}` is what is written. Before its first use on a target, it is compared with its meaning.
    """
    if not any((llvm, ptx)) or not all(isinstance(text, str | None) for text in (llvm, ptx)):
        raise BitlatheError("an instruction needs a spelling. Give llvm= or ptx= a string.")

    def declare(function: Callable[..., Any]) -> Instruction:
        try:
            loops = kernel_of(kernel(function).procedure())
        except KernelError:
            raise
        except BitlatheError:
            raise BitlatheError("annotate every operand of an instruction, as in `a: lang.i16[16]`.") from None
        return Instruction(function, loops, llvm, ptx)

    return declare


class Kernel:
    """What `@kernel` returns. Called inside another kernel, it is written out in place, and may return a value."""

    _key, _grid = "", tuple[int, ...]()  # Dynamo may hash a stand-in that was never initialised.

    def __init__(self, definition: "_Definition", grid: tuple[int, ...]) -> None:
        self._definition, self._grid = definition, grid
        self._key = definition.key
        update_wrapper(self, definition.function, updated=())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and (self._key, self._grid) == (other._key, other._grid)

    def __hash__(self) -> int:
        return hash((self._key, self._grid))

    def backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give the kernel a gradient, by a function that is traced as the body of a `@lang.function` is.

        It takes the gradient of each array of floats that the kernel writes, and then the kernel's arguments as they
        are after it has run. It returns a gradient, or None, for each of the kernel's arrays as it was before.
        """
        if not callable(function):
            raise BitlatheError(f"a {type(function).__name__} is no function. Put @kernel.backward over a `def`.")
        vars(self._definition.function)["backward"] = function  # So what it reads is a part of what was compiled.
        return function

    def __getitem__(self, grid: Any) -> "Kernel":
        """The kernel as a grid of programs, each of which finds its place with `program_id`."""
        extents = grid if isinstance(grid, tuple | list) else (grid,)
        if not all(isinstance(extent, Integral) and 0 <= int(extent) < 1 << 31 for extent in extents):
            raise BitlatheError(f"the grid is {grid!r:.60}. Give a count of programs for each axis, below 2**31.")
        return Kernel(self._definition, tuple(map(int, extents)))

    def _repeated(self, *args: Any, target: str | None = None, **kwargs: Any) -> Any:
        return self._definition.repeats.again(args, kwargs, target, self._grid)

    @joining(_repeated, writes=True)
    def __call__(self, *args: Any, target: str | None = None, **kwargs: Any) -> Any:
        given = self._definition.bound(args, kwargs)
        if is_writing() and not self._grid:
            return read(self._definition.function, given)
        call = self._definition.repeats.described(args, kwargs, target, self._grid)
        return run(self._definition.procedure(given, self._grid), given, target, wants_interpreter(), call)

    @opaque
    def interpret(self, *args: Any, **kwargs: Any) -> None:
        """Run the kernel slowly, with `print` working and every access checked."""
        given = self._definition.bound(args, kwargs)
        run(self._definition.procedure(given, self._grid), given, None, is_interpreted=True)

    @opaque
    def procedure(self, *args: Any, **kwargs: Any) -> Procedure:
        """The kernel's loops, for such arguments. A type such as `f32[64]` or an annotation will do for an array."""
        return self._definition.procedure(self._definition.bound(args, kwargs, may_omit=True), self._grid)


class _Array(NamedTuple):
    element: DType | Format
    shape: tuple[Expr, ...]
    same_as: str | None = None
    is_number: bool = False


class _Definition:
    def __init__(self, function: FunctionType) -> None:
        self.function, self.name, self.signature = function, function.__name__, inspect.signature(function)
        self.annotations = _annotations(function)
        self._built, self.key = Specialisations(function, self._build), known(self)
        self.repeats = Repeats(function)

    def __getitem__(self, grid: tuple[int, ...]) -> Kernel:
        return Kernel(self, grid)

    def bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], may_omit: bool = False) -> dict[str, Any]:
        left_out = [*self.signature.parameters.values()][len(args) :] if may_omit else []
        names = (each.name for each in left_out if each.default is not None)
        annotated = {name: self.annotations[name] for name in names if name in self.annotations}
        return bound_arguments(self.name, self.signature, args, {**annotated, **kwargs})

    def procedure(self, given: Mapping[str, Any], grid: tuple[int, ...]) -> Procedure:
        arrays = {name: value for name, value in given.items() if is_array(value)}
        place = Placement(arrays, next(iter(arrays.values()), None), None)
        owners, kinds, constants = dict[Hashable, str](), list[_Array | None](), {}
        for name, value in given.items():
            value = place.read(value, name, ELEMENTS) if name in arrays else value
            if (kind := self._kind(name, value)) is None:
                constants[name] = value
            elif name in arrays or isinstance(value, StandIn):
                owner = owners.setdefault(
                    (id(value) if isinstance(value, StandIn) else where_it_lies(value), kind), name
                )
                kind = kind._replace(same_as=owner if owner != name else None)
            kinds.append(kind)
        if not any(kind and variables(*kind.shape) for kind in kinds):
            return self._built(constants, tuple(kinds), grid)
        return on_grid(self._built(constants, tuple(kinds), (None,) * len(grid)), grid)

    def _kind(self, name: str, value: Any) -> _Array | None:
        """The type and shape that an argument has in the kernel, or None for a constant."""
        annotation = None if value is None else self.annotations.get(name)
        if isinstance(annotation, Type):
            return _Array(as_dtype(annotation), (), is_number=True)
        if isinstance(value, Weight):
            return _Array(value.format, tuple(map(lift, value.shape)))
        if isinstance(declared := annotation or value, ArrayType):
            return _Array(declared.dtype, declared.shape)
        if isinstance(value, np.ndarray | DeviceArray | Traced):
            return _Array(ELEMENTS[type_name(value.dtype)], tuple(map(lift, value.shape)))
        return None

    def _build(
        self, constants: Mapping[str, Any], kinds: tuple[_Array | None, ...], grid: tuple[int | None, ...]
    ) -> Procedure:
        w, buffers, arguments = Writer(), dict[str, Buffer](), dict(constants)
        code, extents = self.function.__code__, tuple(Size("programs") if n is None else lift(n) for n in grid)
        w.source = source = Source(code.co_filename, code.co_firstlineno)
        w.programs = tuple(counter(f"program{axis}", extent) for axis, extent in enumerate(extents))
        with w.active():
            for name, kind in zip(self.signature.parameters, kinds, strict=True):
                if kind is None:
                    continue
                dtype, format = (f32, kind.element) if isinstance(kind.element, Format) else (kind.element, None)
                buffer = buffers[name] = (
                    buffers[kind.same_as] if kind.same_as else Buffer(name, dtype, kind.shape, format=format)
                )
                arguments[name] = Tile(Values(buffer[()])) if kind.is_number else Place(Values.of(buffer))
                w.settled.update([buffer] * kind.is_number)
            programs = w.watching({self.name: self.function, **constants}) if grid else nullcontext()
            with w.within(scope_over(w.programs, extents)) as statements, programs:
                if read(self.function, arguments) is not None:
                    raise KernelError(f"{self.name} returns a value. Store it to one of its arrays instead.", source)
        body = nested(zip(w.programs, extents, strict=True), LoopKind.PARALLEL, tuple(statements), source)
        check(body)
        body = with_ordered_updates(body)
        shapes = [extent for buffer in buffers.values() for extent in buffer.shape]
        for size in variables(*body, *shapes) - {*shapes, *extents}:
            if isinstance(size, Size):
                raise KernelError(
                    f"no array has {size.name} alone as an extent, so it is unknown. Annotate one.", source
                )
        numbers = frozenset(name for name in buffers if isinstance(self.annotations.get(name), Type))
        symbolic = tuple(extent for extent in extents if isinstance(extent, Size))
        interface = Interface(
            self.name, self.signature, buffers, numbers, symbolic, backward=vars(self.function).get("backward")
        )
        return procedure_of(interface, body, Origin(self.function, constants))


def _annotations(function: FunctionType) -> dict[str, Type | ArrayType]:
    """The annotations of a function's parameters that are types of the language. Others are ignored."""
    found = {}
    for name, annotation in inspect.get_annotations(function).items():
        if isinstance(annotation, str):
            with suppress(NameError, SyntaxError, AttributeError):
                annotation = eval(annotation, function.__globals__, dict(inspect.getclosurevars(function).nonlocals))
        if isinstance(annotation, Type | ArrayType):
            found[name] = annotation
    return found
