"""How a procedure is called: what each of its Python parameters stands for."""

import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from bitlathe.api.weight import Weight
from bitlathe.dsl.front.types import ELEMENTS
from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.ir.expr import Buffer, Expr, Size
from bitlathe.ir.printer import show
from bitlathe.ir.types import boolean
from bitlathe.ir.walk import variables
from bitlathe.lang.calls import constant_key
from bitlathe.runtime.sizes import evaluate


@dataclass(frozen=True, slots=True)
class Interface:
    name: str
    signature: inspect.Signature
    buffers: Mapping[str, Buffer]  # Two names share one if they were given the same array.
    constants: Mapping[str, Hashable]
    numbers: frozenset[str] = frozenset()  # Buffers that hold one of Python's numbers.
    grid: Mapping[Expr, int] = field(default_factory=dict)
    captured: Mapping[Buffer, Any] = field(default_factory=dict)  # Arrays and weights that a function uses unasked.
    results: tuple[Buffer, ...] = ()
    returns_tuple: bool = False

    def check_constants(self, given: Mapping[str, Any]) -> None:
        for name, key in self.constants.items():
            if constant_key(name, given[name]) != key:
                raise BitlatheError(
                    f"this procedure was made for another {name} than {given[name]!r:.40}. Make one for it."
                )

    def sizes(self, values: Mapping[str, Any]) -> dict[Expr, int]:
        """Of arrays and weights, which must be those that it was made for."""
        sizes = dict(self.grid)
        for name, buffer in self.buffers.items():
            for extent, length in zip(buffer.shape, values[name].shape, strict=False):
                if isinstance(extent, Size):
                    sizes.setdefault(extent, length)
        for name, buffer in self.buffers.items():
            value = values[name]
            element = value.format if isinstance(value, Weight) else ELEMENTS[value.dtype.name]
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
        raise BitlatheError(f"{name} takes ({', '.join(signature.parameters)}): {error}.") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def as_number(name: str, value: Any, buffer: Buffer) -> np.ndarray:
    dtype = buffer.dtype
    fits = isinstance(value, Integral) and (dtype == boolean or dtype.holds(int(value), int(value)))
    if not (fits or (dtype.is_float and isinstance(value, Real)) or isinstance(value, np.bool_)):
        raise BitlatheError(f"{name} is {value!r:.40}, which is no {dtype}. Pass such a number.")
    return np.array(value, dtype.numpy)
