"""What `explain` says of one kernel: its schedule, and its traffic beside the lower bound at each level."""

import math
from dataclasses import dataclass

from bitlathe.analysis.access_patterns import plain_name
from bitlathe.analysis.hbl import exponent, inequalities
from bitlathe.analysis.lower_bounds import Bound
from bitlathe.analysis.nest import Nest


@dataclass(frozen=True, slots=True)
class Proof:
    """A bound's certificate: an exponent for each reference to an array, and one for each loop."""

    s: list[tuple[str, str]]
    z: list[tuple[str, str]]
    stretch_bytes: float | None


@dataclass(frozen=True, slots=True)
class Boundary:
    """The traffic between a level and the next, for the busiest of its copies."""

    name: str
    capacity_bytes: int
    copies: int
    traffic_bytes: int
    lower_bound_bytes: int
    argument: str
    certificate: Proof | None
    simulated_bytes: int | None = None

    @property
    def ratio(self) -> float:
        return self.traffic_bytes / max(self.lower_bound_bytes, 1)


@dataclass(frozen=True, slots=True)
class KernelFindings:
    name: str
    calls: int
    kind: str
    instruction: str | None
    decoder: str | None
    loops: dict[str, int]
    tiles: dict[str, dict[str, int]]  # The nearest first.
    choices: dict[str, str]
    exponent: float | None
    levels: list[Boundary]
    operations: int
    memory_bytes: int  # Of all cores together.
    peak_operations_per_second: float | None
    predicted_seconds: float | None  # None if the machine has no speeds.


def boundary(name: str, capacity: int, copies: int, traffic_bits: float, bound: Bound) -> Boundary:
    proof = None
    if certificate := bound.certificate:
        nest, system = certificate.nest, inequalities(certificate.nest, certificate.accesses)
        assert system is not None
        arrays = (plain_name(nest.accesses[j].array) for j in certificate.accesses)
        boxes = (",".join(nest.loops[loop] for loop in box) for box in system.boxes)
        s, z = zip(arrays, map(str, certificate.s), strict=True), zip(boxes, map(str, certificate.z), strict=True)
        proof = Proof([*s], [*z], bound.stretch and bound.stretch / 8)
    return Boundary(
        name, capacity, copies, math.ceil(traffic_bits / 8), round(bound.bits / 8), bound.argument.value, proof
    )


def exponent_of(nest: Nest) -> float | None:
    optimum = exponent(nest)
    return float(optimum.sigma) if optimum else None


def loops_of(nest: Nest) -> dict[str, int]:
    return dict(zip(nest.loops, nest.extents, strict=True))
