"""How a procedure is called: what each of its Python parameters stands for."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.frontends.arrays import type_name
from bitlathe.frontends.kernels.types import ELEMENTS
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.weight import Weight
from bitlathe.ir.expr import Buffer, Expr, Size
from bitlathe.ir.printer import show
from bitlathe.ir.types import boolean
from bitlathe.ir.walk import variables
from bitlathe.runtime.sizes import evaluate


@dataclass(frozen=True, slots=True)
class Interface:
    name: str
    signature: inspect.Signature
    buffers: Mapping[str, Buffer]  # Two names share one if they were given the same array.
    numbers: frozenset[str] = frozenset()  # Buffers that hold one of Python's numbers.
    grid: tuple[Expr, ...] = ()  # Its extents, where they are symbolic.
    captured: Mapping[Buffer, Any] = field(default_factory=dict)  # Arrays and weights that a function uses unasked.
    results: tuple[Buffer, ...] = ()
    returns_tuple: bool = False
    backward: Callable[..., Any] | None = None

    @property
    def parameters(self) -> list[Buffer]:
        return [*dict.fromkeys([*self.buffers.values(), *self.captured, *self.results])]

    def arguments(self, values: Mapping[str, Any], place: Placement) -> tuple[dict[Buffer, Any], Any]:
        """The array for each buffer of the kernel, and the new arrays among them that will hold the results."""
        results = [place.new(buffer.extents, buffer.dtype.numpy) for buffer in self.results]
        arguments = {buffer: values[name] for name, buffer in self.buffers.items()} | dict(self.captured)
        arguments |= {b: place.read(x, "a result", ELEMENTS) for b, x in zip(self.results, results, strict=True)}
        return arguments, results

    def returned(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self.returns_tuple else next(iter(results), None)

    def sizes(self, values: Mapping[str, Any], grid: Mapping[Expr, int]) -> dict[Expr, int]:
        """The value of each symbolic size. Arrays and weights of another type or shape than expected are refused."""
        sizes = dict(grid)
        for name, buffer in self.buffers.items():
            for extent, length in zip(buffer.shape, values[name].shape, strict=False):
                if isinstance(extent, Size):
                    sizes.setdefault(extent, length)
        for name, buffer in self.buffers.items():
            value = values[name]
            element = value.format if isinstance(value, Weight) else ELEMENTS[type_name(value.dtype)]
            is_same = len(value.shape) == len(buffer.shape) and all(
                not variables(extent) <= sizes.keys() or evaluate(extent, sizes) == length
                for extent, length in zip(buffer.shape, value.shape, strict=True)
            )
            if element != (buffer.format or buffer.dtype) or not is_same:
                known = "".join(
                    f", and {show(size)} is {sizes[size]}" for size in variables(*buffer.shape) if size in sizes
                )
                raise ShapeError(
                    f"{self.name} takes {name} as {buffer.format or buffer.dtype}[{', '.join(map(show, buffer.shape))}]"
                    f"{known}, but it is {element}{list(value.shape)}. Convert it, or change the annotation."
                )
        return sizes


def bound_arguments(
    name: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        hint = " Give its own target by position, since target= names a device." * ("'target'" in str(error))
        raise BitlatheError(f"{name} takes ({', '.join(signature.parameters)}): {error}.{hint}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def as_number(name: str, value: Any, buffer: Buffer) -> np.ndarray:
    dtype = buffer.dtype
    fits = isinstance(value, Integral) and (dtype == boolean or dtype.holds(int(value), int(value)))
    if not (fits or (dtype.is_float and isinstance(value, Real)) or isinstance(value, np.bool_)):
        raise BitlatheError(f"{name} is {value!r:.40}, which is no {dtype}. Pass such a number.")
    return np.array(value, dtype.numpy)
