"""What `explain` finds, as plain values. Their fields are the keys of its JSON."""

from dataclasses import dataclass

from bitlathe.analysis.findings import KernelFindings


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
