"""The least traffic between a fast memory and a slow one that any order of a nest's iterations can have.

An optimiser only proposes exponents. The figure comes from their certificate, after it is checked, so an optimiser that
stops early gives a weaker bound and never a false one.
"""

import math
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from typing import Final

import numpy as np

from bitlathe.analysis.certificate import Certificate, log_box_sizes, narrowest_bits
from bitlathe.analysis.convolution import split_filters
from bitlathe.analysis.footprint import touched
from bitlathe.analysis.hbl import Inequalities, rational, systems
from bitlathe.analysis.hbl_program import solve_hbl
from bitlathe.analysis.nest import Nest

SCOPE: Final = (
    "The bound covers every order of these iterations, with caches empty at the start and results written back. "
    "It says nothing of Strassen, Winograd, FFTs, lookup tables, skipped zeros or a product factored another way."
)
_STRETCHES: Final = 2 ** (np.arange(-12, 36) / 4)  # As multiples of the memory.
_GAP: Final = 1e-8
_REFINEMENTS: Final = 8


class Argument(Enum):
    COMPULSORY = "every element moves once"
    STRETCHES = "few iterations can run between loads"
    FOOTPRINT = "one processor's share of the iterations touches this much"


@dataclass(frozen=True, slots=True)
class Bound:
    """Bits that the busiest processor loads and stores."""

    bits: float
    argument: Argument
    certificate: Certificate | None = None
    stretch: float | None = None


@lru_cache(maxsize=256)
def lower_bound(nest: Nest, memory: float, processors: int = 1) -> Bound:
    """The strongest bound on the busiest of some processors, each of which has `memory` bits to itself."""
    found = [Bound(compulsory_bits(nest) / processors, Argument.COMPULSORY)]
    share, split = nest.iterations / processors, split_filters(nest)
    for form in (nest, split.nest) if split else (nest,):
        for system in systems(form):
            if system.accesses and system.rows:
                found.append(_by_stretches(form, system, share, memory))
                found += [_by_footprint(form, system, share)] if processors > 1 else []
    best = max(found, key=lambda bound: bound.bits)
    assert best.certificate is None or best.certificate.is_valid(), "the exponents were not repaired"
    return best


def compulsory_bits(nest: Nest) -> float:
    """The traffic if every element that the nest touches moves just once."""
    return sum(
        bits * max(touched(access, nest) for access in nest.accesses if access.array == array)
        for array, bits in narrowest_bits(nest).items()
    )


def least_bits(nest: Nest, memories: np.ndarray, processors: np.ndarray) -> np.ndarray:
    """A quicker and weaker `lower_bound`, for several machines at once and with no certificate. It is for pruning."""
    stretches = 2 * memories  # The best length for a matrix product.
    most = solve_hbl(nest, next(systems(nest)), memories + stretches, gap=0.3).iterations
    by_stretches = stretches * (nest.iterations / processors / most - 1)
    return np.asarray(np.maximum(compulsory_bits(nest) / processors, by_stretches))


def certified(nest: Nest, system: Inequalities, proposed: np.ndarray) -> Certificate:
    """The solver's exponents as small fractions that meet the inequalities exactly."""
    count, log_boxes = len(system.accesses), log_box_sizes(nest, system)
    is_used = [True] * count + [size > 0 for size in log_boxes]  # A box of one point may have any exponent.
    exponents = [rational(round(value, 6)) for value in np.nan_to_num(proposed, nan=1) * is_used]
    for row in system.rows:  # Whatever rounding took from a row, its smallest box gives back.
        if (missing := row.shortfall(exponents)) > 0:
            box = min((g for g in range(len(log_boxes)) if row.ranks[count + g]), key=log_boxes.__getitem__)
            exponents[count + box] += missing / Fraction(row.ranks[count + box])
    return Certificate(nest, system.accesses, tuple(exponents[:count]), tuple(exponents[count:]))


def _by_stretches(nest: Nest, system: Inequalities, iterations: float, memory: float) -> Bound:
    stretches = memory * _STRETCHES
    solution = solve_hbl(nest, system, memory + stretches, gap=_GAP)
    strongest = np.argmax(stretches * (iterations / solution.iterations - 1))
    certificate = certified(nest, system, solution.exponents[strongest])
    tried = [*stretches.tolist(), *([memory / (certificate.sigma - 1)] if certificate.sigma > 1.01 else [])]
    bits, best = max((certificate.stretch_bound(iterations, memory, stretch), stretch) for stretch in tried)
    return Bound(bits, Argument.STRETCHES, certificate, best)


def _by_footprint(nest: Nest, system: Inequalities, iterations: float) -> Bound:
    """The fewest bits that so many iterations touch, by Newton's method from below: a certificate is a tangent."""
    best = Bound(0, Argument.FOOTPRINT)
    for _ in range(_REFINEMENTS):
        memory = best.bits or sum(narrowest_bits(nest).values()) * math.e
        certificate = certified(nest, system, solve_hbl(nest, system, memory, gap=_GAP).exponents[0])
        if (bits := certificate.footprint_bound(iterations)) <= best.bits:
            break
        best = Bound(bits, Argument.FOOTPRINT, certificate)
    return best
