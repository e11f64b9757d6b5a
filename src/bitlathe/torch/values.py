"""Translating PyTorch's dtypes and symbolic sizes to the IR's."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, Final

import sympy
import torch
from torch.utils._sympy import functions

from bitlathe.ir import types
from bitlathe.ir.expr import Buffer, Expr, Interval, Size, lift, maximum, minimum, sqrt
from bitlathe.ir.types import DType

DTYPES: Final = {
    torch.bool: types.boolean,
    torch.uint8: types.u8,
    torch.int8: types.i8,
    torch.int16: types.i16,
    torch.int32: types.i32,
    torch.int64: types.i64,
    torch.float16: types.f16,
    torch.bfloat16: types.bf16,
    torch.float32: types.f32,
    torch.float64: types.f64,
}


class Unsupported(Exception):
    """Why a node must run in PyTorch."""


@dataclass(frozen=True, slots=True)
class SymbolSource:
    """Where a call finds a symbol's value: in an integer, or along one axis of a tensor's shape or strides."""

    node: torch.fx.Node
    method: str | None = None
    axis: int = 0

    def read(self, value: Any) -> int:
        return int(getattr(value, self.method)(self.axis) if self.method else value)


class Symbols:
    """The sizes that a graph's inputs determine. Any other depends on data."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self.sources: dict[Expr, SymbolSource] = {}
        self._expressions: dict[sympy.Expr, Expr] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            self._bind(value, SymbolSource(node))
            if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
                for method in ("size", "stride"):
                    for axis, size in enumerate(getattr(value, method)()):
                        self._bind(size, SymbolSource(node, method, axis))

    def index(self, size: int | torch.SymInt) -> Expr:
        return lift(size) if isinstance(size, int) else self._translated(size.node.expr)

    def real(self, number: torch.SymFloat) -> Expr:
        return self._real(number.node.expr)

    def shape(self, tensor: torch.Tensor) -> tuple[Expr, ...]:
        return tuple(map(self.index, tensor.shape))

    def buffer(self, name: str, tensor: torch.Tensor) -> Buffer:
        """A buffer with a traced tensor's dtype, shape and strides."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            raise Unsupported("only plain strided tensors are implemented")
        shape, strides = self.shape(tensor), tuple(map(self.index, tensor.stride()))
        row_major = (self.index(math.prod(tensor.shape[axis + 1 :])) for axis in range(len(shape)))
        in_order = all(a is b or extent is lift(1) for a, b, extent in zip(strides, row_major, shape, strict=True))
        if in_order:
            return Buffer(name, dtype_of(tensor.dtype), shape)
        return Buffer(name, dtype_of(tensor.dtype), shape, strides=strides, is_aligned=True)  # `Form` sees to that.

    def _bind(self, size: Any, source: SymbolSource) -> None:
        if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol and symbol not in self._expressions:
            least = size.node.shape_env.bound_sympy(symbol).lower
            bounds = Interval(min(int(least), 2)) if isinstance(least, sympy.Integer) else Interval()
            self._expressions[symbol] = variable = Size(symbol.name, types.i64, bounds)
            self.sources[variable] = source

    def _translated(self, size: sympy.Expr) -> Expr:
        if size not in self._expressions:
            self._expressions[size] = self._translate(sympy.factor_terms(size) if size.is_Add else size)
        return self._expressions[size]

    def _translate(self, size: sympy.Expr) -> Expr:
        if size.is_Integer:
            return lift(int(size))
        if size.is_Symbol:
            raise Unsupported("a size or a number depends on the data")
        if not size.is_integer:
            raise Unsupported("a size is computed from floats")
        # A sum is left as it is inside a product, which is how it was factored.
        parts = [self._translate(part) if part.is_Add else self._translated(part) for part in size.args]
        match size:
            case sympy.Add():
                return sum(parts[1:], start=parts[0])
            case sympy.Mul():
                return math.prod(parts[1:], start=parts[0])
            case sympy.Pow() if size.exp.is_Integer and size.exp > 0:
                return math.prod([parts[0]] * int(size.exp), start=lift(1))
            case functions.FloorDiv():
                return parts[0] // parts[1]
            case functions.Mod() | functions.PythonMod() | sympy.Mod():
                return parts[0] % parts[1]
            case functions.Max() | sympy.Max():
                return reduce(maximum, parts)
            case functions.Min() | sympy.Min():
                return reduce(minimum, parts)
        raise Unsupported(f"the size {size} is more than arithmetic")

    def _real(self, number: sympy.Expr) -> Expr:
        if number.is_Number:
            return lift(float(number), types.f64)
        if number.is_integer or number.is_Symbol:
            return self._translated(number).cast(types.f64)
        first, *others = map(self._real, number.args)
        match number:
            case functions.ToFloat():
                return first
            case sympy.Add():
                return sum(others, start=first)
            case sympy.Mul():
                return math.prod(others, start=first)
            case functions.IntTrueDiv() | functions.FloatTrueDiv():
                return first / others[0]
            case functions.OpaqueUnaryFn_sqrt():
                return sqrt(first)
            case functions.FloatPow() if number.args[1].is_Number and abs(float(number.args[1])) == 0.5:
                return sqrt(first) if number.args[1] > 0 else 1 / sqrt(first)
        raise Unsupported(f"the number {number} is more than arithmetic")


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype} is not implemented")
    return DTYPES[dtype]
