"""The table of rules, and what a rule is given.

A rule takes a `Site` and then every argument of its operator's schema, in order. A tensor is a `Buffer`, and a symbolic
number an `Expr`. It returns a buffer for each result, with the right elements in row-major order: they are then
rounded to the result's type and given its shape. It raises `Unsupported` for whatever it cannot do as PyTorch does.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

import torch

from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import arrays
from bitlathe.graph.ops.arrays import Point
from bitlathe.ir.expr import Buffer, Expr, Index, Op
from bitlathe.ir.types import DType
from bitlathe.torch.operators.scalars import Number, converted, number, widened
from bitlathe.torch.values import Symbols

Operand: TypeAlias = Buffer | Number
Rule: TypeAlias = Callable[..., Buffer | Sequence[Buffer | None]]
RuleT = TypeVar("RuleT", bound=Rule)

aten: Final = torch.ops.aten
# Another library's operator may not be loaded yet, so its key is its name.
RULES: Final[dict[torch._ops.OpOverload | str, Rule]] = {}


def rule(*operators: torch._ops.OpOverload | str) -> Callable[[RuleT], RuleT]:
    def enter(function: RuleT) -> RuleT:
        assert RULES.keys().isdisjoint(operators), "an operator is defined once"
        RULES.update(dict.fromkeys(operators, function))
        return function

    return enter


class Draw(NamedTuple):
    """Truth values that PyTorch's generator must draw for each call."""

    example: torch.Tensor
    probability: float


@dataclass(frozen=True, slots=True)
class Site:
    """One call of an operator in a graph: what its rule builds on, and the results that it must give."""

    g: Graph
    node: torch.fx.Node
    results: Sequence[Buffer | None]  # As PyTorch lays them out. All but one are None if nothing uses them.
    faults: list[Buffer]  # Truth values, any of which means that PyTorch would have raised an error.
    on_gpu: bool
    weights: dict[Buffer, Buffer]  # For each tensor of packed bytes, the weight that it holds.
    draws: dict[Buffer, Draw]  # The random masks that a call needs, in the order of drawing.
    symbols: Symbols
    rounded: dict[Buffer, Buffer]  # For the input of each calibrated convolution, the values of its bytes.

    @property
    def name(self) -> str:
        return str(self.node.target._opname).strip("_")

    @property
    def shape(self) -> Point:
        return self._first.shape

    @property
    def dtype(self) -> DType:
        return self._first.dtype

    def compute(self, element: Callable[..., Expr], shape: Sequence[Index] | None = None) -> Buffer:
        """Add an operation with the first result's type and, unless another is given, its shape."""
        extents = self.shape if shape is None else shape
        return self.g.compute(self.name, extents, lambda *point: converted(element(*point), self.dtype))

    def promoted(self, x: Buffer) -> Buffer:
        """A whole tensor in the first result's type."""
        return x if x.dtype == self.dtype else self.compute(lambda *i: x[i], x.shape)

    def read(self, operand: Operand, point: Point, dtype: DType | None = None) -> Expr:
        """An operand's element at a point of the result, promoted to `dtype` or the result's, and widened."""
        if isinstance(operand, Buffer):
            return widened(converted(arrays.broadcast_at(operand, point, self.shape), dtype or self.dtype))
        return number(operand, dtype or self.dtype)

    def map(self, function: Callable[..., Expr], *operands: Operand, dtype: DType | None = None) -> Buffer:
        return self.compute(lambda *point: function(*(self.read(operand, point, dtype) for operand in operands)))

    def forbid(self, shape: Sequence[Index], is_wrong: Callable[..., Expr]) -> None:
        """Make the call an error if `is_wrong` holds at any point. The rule must still keep within its arrays."""
        self.faults.append(self.g.compute("fault", (), lambda: arrays.reduce_box(Op.OR, shape, is_wrong)))

    def faulted(self) -> Buffer | None:
        return any_of(self.g, self.faults)

    @property
    def _first(self) -> Buffer:
        return next(filter(None, self.results))


def any_of(g: Graph, faults: list[Buffer]) -> Buffer | None:
    """Whether any of some truth values holds. It takes their place in the list."""
    while len(faults) > 1:  # As a tree, since passes recurse through an expression.
        pairs = [faults[at : at + 2] for at in range(0, len(faults), 2)]
        faults[:] = [arrays.broadcast(g, "fault", (), operator.or_, some[0], some[-1]) for some in pairs]
    return faults[0] if faults else None


def is_view(node: torch.fx.Node) -> bool:
    """Whether an operator's result shares its input's memory. The schema of `_unsafe_view` does not say so."""
    return bool(node.target.is_view) or node.target is aten._unsafe_view.default


def overloads(name: str, *kinds: str) -> list[torch._ops.OpOverload]:
    return [getattr(getattr(aten, name), kind) for kind in kinds or ("Tensor", "Scalar")]


def mapping(function: Callable[..., Expr], dtype: DType | None = None) -> Callable[..., Buffer]:
    """The rule that applies a function to operands of `dtype`, or of the result's type."""
    return lambda site, *operands: site.map(function, *operands, dtype=dtype)


def axis_of(dim: int, x: Buffer) -> int:
    return dim % max(len(x.shape), 1)


def axes_of(dims: Any, x: Buffer) -> list[int]:
    """The sorted, non-negative axes that `dims` names. None, or an empty list, means all."""
    chosen = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted(dim % len(x.shape) for dim in chosen) if x.shape else []
