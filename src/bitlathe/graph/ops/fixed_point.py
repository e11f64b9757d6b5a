"""Activations as bytes, with one scale and one zero point that are known beforehand."""

from typing import NamedTuple

from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.nn import elementwise
from bitlathe.ir.expr import Buffer, Expr, maximum, minimum
from bitlathe.ir.functions import round_even
from bitlathe.ir.types import f32, i8


class FixedPoint(NamedTuple):
    """A byte stands for `(byte - zero) * scale`."""

    scale: float
    zero: int

    @staticmethod
    def covering(low: float, high: float) -> "FixedPoint":
        """Zero is exact, since padding and ReLU make it."""
        low, high = min(low, 0), max(high, 0)
        scale = max((high - low) / 255, 1e-30)
        return FixedPoint(scale, round(-low / scale) - 128)

    def encoded(self, g: Graph, x: Buffer) -> Buffer:
        """A value beyond its range saturates, and NaN is the least."""

        def byte(value: Expr) -> Expr:
            return minimum(maximum(round_even(value.cast(f32) * (1 / self.scale)) + self.zero, -128), 127).cast(i8)

        return elementwise(g, "bytes", byte, x)

    def value(self, byte: Expr) -> Expr:
        return (byte.cast(f32) - self.zero) * self.scale
