"""When each kernel runs, and where its temporary buffers live."""

from bisect import bisect_left, insort_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Final

from bitlathe.graph.monomials import Monomial
from bitlathe.ir.expr import Buffer

_MOST_WASTE: Final = 32  # A region is not kept from larger temporaries by one that is so many times smaller.


@dataclass(frozen=True, slots=True)
class Footprint:
    touches: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]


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
