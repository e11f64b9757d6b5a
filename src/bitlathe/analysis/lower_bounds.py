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

from bitlathe.analysis.accelerator.convolution import split_filters
from bitlathe.analysis.certificate import Certificate, log_box_sizes, narrowest_bits
from bitlathe.analysis.footprint import touched
from bitlathe.analysis.hbl import Inequalities, rational, systems
from bitlathe.analysis.nest import Nest

SCOPE: Final = (
    "The bound covers every order of these iterations, with caches empty at the start and results written back. "
    "It says nothing of Strassen, Winograd, FFTs, lookup tables, skipped zeros or a product factored another way."
)
_STRETCHES: Final = tuple(2 ** (quarter / 4) for quarter in range(-12, 36))  # As multiples of the memory.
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
    """Each processor has `memory` bits to itself. One of them runs at least its even share of the iterations."""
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
    return sum(
        bits * max(touched(access, nest) for access in nest.accesses if access.array == array)
        for array, bits in narrowest_bits(nest).items()
    )


def tightest(nest: Nest, system: Inequalities, bits: float) -> Certificate:
    """The exponents that allow the fewest iterations on `bits` bits. The problem is convex."""
    from scipy.optimize import LinearConstraint, minimize

    count, widths = len(system.accesses), narrowest_bits(nest)
    member = np.array([[nest.accesses[j].array == array for j in system.accesses] for array in widths], float)
    log_room, log_boxes = np.log(bits / np.array([*widths.values()])), np.array(log_box_sizes(nest, system))

    def log_iterations(exponents: np.ndarray) -> tuple[float, np.ndarray]:
        shares = np.maximum(member @ exponents[:count], 1e-12)
        slopes = np.concatenate([(np.log(shares / shares.sum()) + log_room) @ member, log_boxes])
        return float(slopes @ exponents), slopes

    ranks, dimensions = system.arrays()
    start, rows = np.ones(ranks.shape[1]), LinearConstraint(ranks, lb=dimensions)
    options = {"ftol": 1e-12, "maxiter": 200}
    result = minimize(  # type: ignore[call-overload]
        log_iterations, start, jac=True, method="SLSQP", bounds=[(0, 1)] * len(start), constraints=rows, options=options
    )
    exponents = [rational(round(value, 6)) for value in np.nan_to_num(result.x, nan=1)]
    for row in system.rows:  # Whatever rounding took from a row, its smallest box gives back.
        if (missing := row.shortfall(exponents)) > 0:
            box = min((g for g in range(len(log_boxes)) if row.ranks[count + g]), key=log_boxes.__getitem__)
            exponents[count + box] += missing / Fraction(row.ranks[count + box])
    return Certificate(nest, system.accesses, tuple(exponents[:count]), tuple(exponents[count:]))


def _by_stretches(nest: Nest, system: Inequalities, iterations: float, memory: float) -> Bound:
    def around(stretch: float) -> Bound:
        certificate = tightest(nest, system, memory + stretch)
        multiples = [*_STRETCHES, *([1 / (certificate.sigma - 1)] if certificate.sigma > 1.01 else [])]
        bits, best = max((certificate.stretch_bound(iterations, memory, m * memory), m * memory) for m in multiples)
        return Bound(bits, Argument.STRETCHES, certificate, best)

    best = max((around(multiple * memory) for multiple in _STRETCHES[::8]), key=lambda bound: bound.bits)
    for _ in range(_REFINEMENTS):
        assert best.stretch is not None
        if (better := around(best.stretch)).bits <= best.bits:
            break
        best = better
    return best


def _by_footprint(nest: Nest, system: Inequalities, iterations: float) -> Bound:
    """Each certificate is a tangent to the true curve, so this is Newton's method, from below."""
    best = Bound(0, Argument.FOOTPRINT)
    for _ in range(_REFINEMENTS):
        certificate = tightest(nest, system, best.bits or sum(narrowest_bits(nest).values()) * math.e)
        if (bits := certificate.footprint_bound(iterations)) <= best.bits:
            break
        best = Bound(bits, Argument.FOOTPRINT, certificate)
    return best
