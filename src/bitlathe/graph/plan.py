"""When each kernel runs, and where its temporary buffers live."""

from bisect import bisect_left, insort_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Final

from bitlathe.decode.decoder import Decoder
from bitlathe.graph.groups import Group, Grouped
from bitlathe.graph.loop import LoopEdge
from bitlathe.graph.monomials import Monomial
from bitlathe.graph.passes.constants import Stages
from bitlathe.ir.expr import Buffer, Expr, Size
from bitlathe.ir.fingerprint import Fingerprint, fingerprint
from bitlathe.ir.stmt import Parameter
from bitlathe.runtime.pool_kernels import WAVE_STEPS

_MOST_WASTE: Final = 32  # A region is not kept from larger temporaries by one that is so many times smaller.


@dataclass(frozen=True, slots=True)
class Footprint:
    touches: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    """Waves that run `count` times. Their kernels take `step` as an argument."""

    waves: range
    step: Size
    count: Expr


@dataclass(frozen=True, slots=True)
class Plan:
    """A graph as kernels: all that running, explaining and exporting start from."""

    # By digest, with its parameters. Groups of one structure, such as a model's layers, are compiled once.
    groups: Mapping[str, tuple[Group, tuple[Parameter, ...]]]
    waves: list[list[Fingerprint]]  # Each step's kernel and arguments. Those of a wave do not depend on each other.
    regions: list[list[Buffer]]  # Temporaries that share their memory.
    steps: list[Group]  # In program order.
    weights: dict[Buffer, Decoder]  # How each weight must be packed, and the buffers that take its planes.
    stages: Stages  # The graph that it came from, and the work on constants that must be done first.
    repeats: Sequence[Repeat] = ()

    def __str__(self) -> str:
        return "\n".join(" | ".join(self.groups[step.digest][0].name for step in wave) for wave in self.waves)


def plan_groups(grouped: Grouped, stages: Stages) -> Plan:
    def given(parameters: Sequence[Parameter]) -> tuple[Any, ...]:
        return tuple(grouped.arguments.get(parameter, parameter) for parameter in parameters)

    groups = [group for group in grouped.groups if not isinstance(group, LoopEdge)]
    pairs = [(group, fingerprint(group)) for group in groups]
    steps = [Fingerprint(own.digest, given(own.parameters)) for _, own in pairs]
    footprints = [
        Footprint(given([p for p in own.parameters if isinstance(p, Buffer)]), given(group.writes))
        for group, own in pairs
    ]
    waves, repeats, live = list[list[int]](), list[Repeat](), list[list[Footprint]]()
    for run, edge in _runs(grouped.groups):
        own_waves = [[run[at] for at in wave] for wave in plan_waves(footprints[run.start : run.stop], WAVE_STEPS)]
        own_live = [[footprints[index] for index in wave] for wave in own_waves]
        if edge and own_waves:
            repeats.append(Repeat(range(len(waves), len(waves) + len(own_waves)), edge.step, edge.count))
            own_live = [[*chain(*own_live)]]  # The next step needs them all again.
        waves += own_waves
        live += own_live
    return Plan(
        {own.digest: (group, own.parameters) for group, own in pairs},
        [[steps[index] for index in wave] for wave in waves],
        plan_memory(live, grouped.temporaries),
        groups,
        grouped.weights,
        stages,
        repeats,
    )


def _runs(groups: Sequence[Group]) -> Iterator[tuple[range, LoopEdge | None]]:
    """The numbers of the kernels between each two edges of loops, with the edge that ends them if they are a loop."""
    start = end = 0
    for group in groups:
        if isinstance(group, LoopEdge):
            yield range(start, end), None if group.is_start else group
            start = end
        else:
            end += 1
    yield range(start, end), None


def plan_waves(kernels: Sequence[Footprint], widest: int) -> list[list[int]]:
    """Put each kernel in the earliest wave that has room and follows everything that it must follow."""
    waves: list[list[int]] = []
    written: dict[Buffer, int] = {}
    touched: dict[Buffer, int] = {}
    first_open = 0
    for index, kernel in enumerate(kernels):
        hazards = [*(written.get(b, -1) for b in kernel.touches), *(touched.get(b, -1) for b in kernel.writes)]
        while first_open < len(waves) and len(waves[first_open]) == widest:
            first_open += 1
        wave = max(max(hazards, default=-1) + 1, first_open)
        while wave < len(waves) and len(waves[wave]) == widest:
            wave += 1
        if wave == len(waves):
            waves.append([])
        waves[wave].append(index)
        written |= dict.fromkeys(kernel.writes, wave)
        touched |= {buffer: max(wave, touched.get(buffer, -1)) for buffer in kernel.touches}
    return waves


def plan_memory(waves: Sequence[Sequence[Footprint]], temporaries: Collection[Buffer]) -> list[list[Buffer]]:
    """Regions of memory, each shared by temporaries that are never live in the same wave. Its largest comes first.

    A temporary takes the smallest free region that holds it, or else the largest, which grows. Sizes are compared only
    where they have the same symbolic factors.
    """
    touched = [dict.fromkeys(b for kernel in wave for b in kernel.touches if b in temporaries) for wave in waves]
    deaths = {buffer: time for time, buffers in enumerate(touched) for buffer in buffers}
    sizes = {buffer: Monomial.of(buffer.nbytes) for buffer in deaths}
    regions: list[list[Buffer]] = []
    homes: dict[Buffer, list[Buffer]] = {}
    free = defaultdict[object, list[list[Buffer]]](list)  # By size, and of equals the most recently used first.

    def capacity(region: list[Buffer]) -> int:
        return sizes[region[0]].number

    for time, buffers in enumerate(touched):
        for buffer in sorted((b for b in buffers if b not in homes), key=lambda b: -sizes[b].number):
            need, choices = sizes[buffer].number, free[sizes[buffer].powers]
            at = min(bisect_left(choices, need, key=capacity), len(choices) - 1)
            if choices and capacity(choices[at]) <= _MOST_WASTE * need:
                homes[buffer] = region = choices.pop(at)
                region.insert(0 if need > capacity(region) else len(region), buffer)
            else:
                regions.append(homes.setdefault(buffer, [buffer]))
        for buffer in (buffer for buffer in buffers if deaths[buffer] == time):
            insort_left(free[sizes[buffer].powers], homes[buffer], key=capacity)
    return regions
