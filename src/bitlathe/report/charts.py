"""The geometry of the page's two charts. Both have logarithmic axes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from bitlathe.report.findings import Findings
from bitlathe.report.text import rate, size
from bitlathe.targets.target import Target

WIDTH: Final = 880
HEIGHT: Final = 420
LEFT, RIGHT, TOP, BOTTOM = 100, WIDTH - 30, 26, HEIGHT - 50
_MOST_TICKS: Final = 9


class Mark(NamedTuple):
    x: float
    y: float
    label: str
    tip: str = ""


class Line(NamedTuple):
    points: str  # As SVG spells them.
    label: str


@dataclass(frozen=True, slots=True)
class Axis:
    title: str
    low: float  # Powers of `base`.
    high: float
    base: int
    start: int
    end: int
    spell: Callable[[float], str]

    @staticmethod
    def over(
        title: str, values: Iterable[float], base: int, start: int, end: int, spell: Callable[[float], str]
    ) -> "Axis":
        powers = [math.log(value, base) for value in values]
        return Axis(title, math.floor(min(powers) - 0.01), math.ceil(max(powers) + 0.01), base, start, end, spell)

    def at(self, value: float) -> float:
        share = (math.log(value, self.base) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        powers = range(int(self.low), int(self.high) + 1, math.ceil((self.high - self.low + 1) / _MOST_TICKS))
        return [(self.at(float(self.base) ** power), self.spell(float(self.base) ** power)) for power in powers]


@dataclass(frozen=True, slots=True)
class Chart:
    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)
    dots: list[Mark] = field(default_factory=list)
    rules: list[Mark] = field(default_factory=list)  # Upright.

    def add_line(self, points: Sequence[tuple[float, float]], label: str) -> None:
        self.lines.append(Line(" ".join(f"{self.x.at(x)},{self.y.at(y)}" for x, y in points), label))


def roofline(findings: Findings) -> Chart | None:
    """None if no kernel does arithmetic. A machine with no speeds is drawn in units of its memory's bandwidth."""
    bandwidth = findings.memory_bytes_per_second
    kernels = [(number, kernel) for number, kernel in enumerate(findings.kernels, 1) if kernel.operations]
    if not kernels:
        return None
    intensities = [kernel.operations / kernel.memory_bytes for _, kernel in kernels]
    speeds = [
        k.operations / k.predicted_seconds if k.predicted_seconds else k.operations / k.memory_bytes for _, k in kernels
    ]
    busiest_last = sorted((kernel for _, kernel in kernels), key=lambda kernel: kernel.operations)
    peaks = {peak: k.instruction or "all units" for k in busiest_last if (peak := k.peak_operations_per_second)}
    slope = bandwidth or 1
    ridges = [peak / slope for peak in peaks]
    x = Axis.over("operations per byte from memory", [*intensities, *ridges], 10, LEFT, RIGHT, "{:g}".format)
    left, right = 10.0**x.low, 10.0**x.high
    heights = [*speeds, left * slope, *(peaks or [right * slope])]
    title, spell = ("predicted speed", rate) if bandwidth else ("most operations per byte's time", "{:g}".format)
    chart = Chart(x, Axis.over(title, heights, 10, BOTTOM, TOP, spell))
    for (peak, name), ridge in zip(peaks.items(), ridges, strict=True):
        chart.add_line(
            [(left, left * slope), (ridge, peak), (right, peak)], f"{name}: {rate(peak)}, and {size(slope)}/s"
        )
    if not peaks:
        chart.add_line([(left, left), (right, right)], "the memory's limit; this machine has no speeds of its own")
    for (number, kernel), intensity, speed in zip(kernels, intensities, speeds, strict=True):
        chart.dots.append(Mark(chart.x.at(intensity), chart.y.at(speed), str(number), kernel.name))
    return chart


def traffic_by_capacity(findings: Findings, target: Target) -> Chart | None:
    fusion = findings.fusion
    series = [
        [(c, t) for c, t in zip(fusion.capacities_bytes, curve.traffic_bytes, strict=True) if t]
        for curve in fusion.curves
    ]
    if not any(series):
        return None
    chart = Chart(
        Axis.over("cache size", fusion.capacities_bytes, 2, LEFT, RIGHT, size),
        Axis.over("traffic", (traffic for points in series for _, traffic in points), 2, BOTTOM, TOP, size),
    )
    for curve, points in zip(fusion.curves, series, strict=True):
        if points:
            chart.add_line(points, curve.label)
    for index, level in enumerate(target.levels[:-1]):
        chart.rules.append(Mark(chart.x.at(target.capacity(index)), TOP, level.name))
    return chart
