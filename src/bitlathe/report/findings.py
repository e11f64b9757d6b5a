"""What `explain` finds, as plain values. Their fields are the keys of its JSON."""

from dataclasses import dataclass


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


@dataclass(frozen=True, slots=True)
class Group:
    operators: list[str]
    tile: dict[str, int]


@dataclass(frozen=True, slots=True)
class Choice:
    """The best fusion under one level's capacity."""

    level: str
    capacity_bytes: int
    groups: list[Group]
    traffic_bytes: int
    unfused_bytes: int


@dataclass(frozen=True, slots=True)
class Curve:
    groups: list[list[str]]
    traffic_bytes: list[int | None]  # At each of the capacities. None where it does not fit.

    @property
    def label(self) -> str:
        return " | ".join(" + ".join(group) for group in self.groups)


@dataclass(frozen=True, slots=True)
class Fusion:
    choices: list[Choice]
    capacities_bytes: list[int]
    curves: list[Curve]


@dataclass(frozen=True, slots=True)
class Fallback:
    """An operator of a module that runs in PyTorch."""

    operator: str
    uses: int
    reason: str


@dataclass(frozen=True, slots=True)
class Findings:
    subject: str
    sizes: dict[str, int]
    target: str
    machine: str
    memory_bytes_per_second: float | None
    kernels: list[KernelFindings]
    predicted_seconds: float | None
    fusion: Fusion
    scope: str
    fallbacks: list[Fallback] | None = None  # Only a module can have any.
