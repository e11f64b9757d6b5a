"""Several loops that run as one index, as the rows, the columns or the sum of a matrix product do."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bitlathe.ir.expr import Const, Expr, Var, flatten, lift, minimum, unflatten
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.types import boolean
from bitlathe.locks import cached_property


@dataclass(frozen=True)
class Loops(Composite):
    """Loops that run as one index, the last of them fastest."""

    variables: tuple[Var, ...] = ()
    extents: tuple[Expr, ...] = ()
    padding: int = 0  # Indices that follow each run of the last loop, and stand for nothing.

    @property
    def shape(self) -> tuple[Expr, ...]:
        return (*self.extents[:-1], self.extents[-1] + self.padding) if self.extents else ()

    @cached_property
    def size(self) -> Expr:
        return math.prod(self.shape, start=lift(1))

    @property
    def is_static(self) -> bool:
        return isinstance(self.size, Const)

    @property
    def position(self) -> Expr:
        """The one index, from its loops."""
        return flatten(self.variables, self.shape)

    def at(self, index: Expr) -> dict[Var, Expr]:
        return dict(zip(self.variables, unflatten(index, self.shape), strict=True))

    def bound(self, values: Sequence[Expr]) -> dict[Var, Expr]:
        return dict(zip(self.variables, values, strict=True))

    def among(self, some: Collection[Var]) -> "Loops":
        kept = [at for at, var in enumerate(self.variables) if var in some]
        return Loops(tuple(self.variables[at] for at in kept), tuple(self.extents[at] for at in kept))

    def __add__(self, inner: "Loops") -> "Loops":
        return Loops(self.variables + inner.variables, self.extents + inner.extents)

    def holds(self, index: Expr) -> Expr:
        """Whether `index` lies before the end and outside the padding."""
        in_run = index % self.shape[-1] < self.extents[-1] if self.padding else lift(1, boolean)
        return (index < self.size) & in_run

    def nearest(self, index: Expr) -> Expr:
        """`index`, clamped so that it lies neither past the end nor in padding."""
        index = minimum(index, self.size - 1)
        return (
            minimum(index, index // self.shape[-1] * self.shape[-1] + self.extents[-1] - 1) if self.padding else index
        )

    def ending_with(self, last: Var) -> "Loops":
        order = sorted(zip(self.variables, self.extents, strict=True), key=lambda loop: loop[0] is last)
        variables, extents = zip(*order, strict=True)
        return Loops(variables, extents)
