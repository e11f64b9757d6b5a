"""The proof of a lower bound, and the arithmetic that checks it. No solver is involved here."""

import math
from dataclasses import dataclass
from fractions import Fraction

from bitlathe.analysis.hbl import Inequalities, inequalities
from bitlathe.analysis.nest import Nest


@dataclass(frozen=True, slots=True)
class Certificate:
    """Exponents that limit how many iterations can run on a given number of bits."""

    nest: Nest  # The one that is bounded, or one whose points and elements stand one to one for its own.
    accesses: tuple[int, ...]
    s: tuple[Fraction, ...]  # One for each of those accesses.
    z: tuple[Fraction, ...]  # One for each box of their inequalities.

    @property
    def sigma(self) -> float:
        return float(sum(self.s))

    def is_valid(self) -> bool:
        """In exact arithmetic, against inequalities that are derived again from the nest."""
        system, exponents = inequalities(self.nest, self.accesses), self.s + self.z
        return (
            system is not None
            and (len(self.s), len(self.z)) == (len(system.accesses), len(system.boxes))
            and not any(self.nest.accesses[j].once for j in self.accesses)
            and all(exponent >= 0 for exponent in exponents)
            and all(row.shortfall(exponents) <= 0 for row in system.rows)
        )

    def log_scale(self) -> float:
        """At most `exp(log_scale) * X ** sigma` iterations touch no more than X bits.

        The product of the footprints' powers is largest when each array's share of X is its share of sigma.
        """
        system = inequalities(self.nest, self.accesses)
        assert system is not None
        shares: dict[str, float] = {}  # References to one array share its storage.
        for j, s in zip(self.accesses, self.s, strict=True):
            shares[self.nest.accesses[j].array] = shares.get(self.nest.accesses[j].array, 0) + float(s)
        bits = narrowest_bits(self.nest)
        arrays = sum(s * math.log(s / (self.sigma * bits[array])) for array, s in shares.items() if s)
        return arrays + sum(float(z) * size for z, size in zip(self.z, log_box_sizes(self.nest, system), strict=True))

    def stretch_bound(self, iterations: float, memory: float, stretch: float) -> float:
        """Cut a run into stretches that each load `stretch` bits. One sees at most those and what memory held."""
        most = self.log_scale() + self.sigma * math.log(memory + stretch)
        return stretch * (math.exp(math.log(iterations) - most) - 1)

    def footprint_bound(self, iterations: float) -> float:
        """The fewest bits that so many iterations can touch."""
        return math.exp((math.log(iterations) - self.log_scale()) / self.sigma) if self.sigma else 0


def narrowest_bits(nest: Nest) -> dict[str, float]:
    return {a.array: min(b.bits for b in nest.accesses if b.array == a.array) for a in nest.accesses}


def log_box_sizes(nest: Nest, system: Inequalities) -> list[float]:
    return [sum(math.log(nest.extents[loop]) for loop in box) for box in system.boxes]
