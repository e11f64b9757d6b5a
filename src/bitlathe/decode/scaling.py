"""Dequantisation, `(level - zero) * scale + minimum`, for every decoder on every target."""

from dataclasses import dataclass, replace

from bitlathe.decode.lanewise import ratio_to
from bitlathe.ir.expr import Expr, fma


@dataclass(frozen=True, slots=True)
class Scaling:
    """The scale and the offset of one group of a matrix, as f32 expressions. Any of them may be absent."""

    scale: Expr | None = None
    zero: Expr | None = None
    minimum: Expr | None = None

    @property
    def parts(self) -> list[Expr]:
        return [part for part in (self.scale, self.zero, self.minimum) if part is not None]

    def in_units(self, unit: float) -> "Scaling":
        """For levels that are counted in multiples of `unit`, and give values in the same multiples."""
        return self if unit == 1 or self.minimum is None else replace(self, minimum=self.minimum * (1 / unit))

    def value(self, level: Expr, bias: int = 0, is_exact: bool = False) -> Expr:
        """The value of a level that holds an extra `bias`. If products with the scale are exact, one fma removes it."""
        if bias and is_exact and self.zero is None and self.scale is not None:
            value = fma(level, self.scale, self.scale * -bias)
        else:
            value = level - bias if bias else level
            value = value if self.zero is None else value - self.zero
            value = value if self.scale is None else value * self.scale
        return value if self.minimum is None else value + self.minimum

    def level(self, value: Expr) -> Expr:
        """What is left of a value to round to the element. It is the inverse of `value`."""
        value = value if self.minimum is None else value - self.minimum
        value = value if self.scale is None else ratio_to(self.scale, value)
        return value if self.zero is None else value + self.zero

    def factors(self, centre: int) -> tuple[Expr, ...]:
        """For a sum of activations times levels less `centre`: its factor, and any factor of the activations' sum."""
        assert self.scale is not None
        if self.zero is not None:
            return self.scale, (centre - self.zero) * self.scale
        if self.minimum is not None:
            return self.scale, fma(self.scale, centre, self.minimum) if centre else self.minimum
        return (self.scale,)
