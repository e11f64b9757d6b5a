"""Extents and strides as products, so that symbolic ones can be compared and divided."""

import math
from collections import Counter
from dataclasses import dataclass

from bitlathe.ir.expr import Binary, Const, Expr, Op, lift
from bitlathe.ir.printer import show


@dataclass(frozen=True, slots=True)
class Monomial:
    """A number times powers of sizes. Whatever is not a product counts as a size of its own."""

    number: int = 1
    powers: frozenset[tuple[Expr, int]] = frozenset()

    @staticmethod
    def of(extent: Expr) -> "Monomial":
        match extent:
            case Const(value):
                return Monomial(int(value))
            case Binary(Op.MUL, a, b):
                return Monomial.of(a) * Monomial.of(b)
        return Monomial(1, frozenset({(extent, 1)}))

    def __mul__(self, other: "Monomial") -> "Monomial":
        return Monomial(self.number * other.number, frozenset((self._counts + other._counts).items()))

    def over(self, divisor: "Monomial") -> "Monomial | None":
        """The quotient, if it is sure to be whole."""
        if not divisor.number or self.number % divisor.number or divisor._counts - self._counts:
            return None
        return Monomial(self.number // divisor.number, frozenset((self._counts - divisor._counts).items()))

    def expression(self) -> Expr:
        """Its sizes are in an order that every process shares, as the code's cache needs."""
        return math.prod(sorted(self._counts.elements(), key=show), start=lift(self.number))

    @property
    def _counts(self) -> Counter[Expr]:
        return Counter(dict(self.powers))
