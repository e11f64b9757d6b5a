"""When each kernel runs, and where its temporary buffers live."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bitlathe.ir.expr import Buffer


@dataclass(frozen=True, slots=True)
class Footprint:
    touches: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]


def plan_waves(kernels: Sequence[Footprint], widest: int) -> list[list[int]]:
    """Put each kernel in the earliest wave that has room and follows everything that it must follow."""
    waves: list[list[int]] = []
    written: dict[Buffer, int] = {}
    touched: dict[Buffer, int] = {}
    for index, kernel in enumerate(kernels):
        hazards = [*(written.get(b, -1) for b in kernel.touches), *(touched.get(b, -1) for b in kernel.writes)]
        wave = max(hazards, default=-1) + 1
        while wave < len(waves) and len(waves[wave]) == widest:
            wave += 1
        if wave == len(waves):
            waves.append([])
        waves[wave].append(index)
        written |= dict.fromkeys(kernel.writes, wave)
        touched |= {buffer: max(wave, touched.get(buffer, -1)) for buffer in kernel.touches}
    return waves


def plan_memory(waves: Sequence[Sequence[Footprint]], temporaries: Collection[Buffer]) -> list[list[Buffer]]:
    """Regions of memory, each shared by temporaries of one shape and type that are never live in the same wave."""
    lifetimes: dict[Buffer, list[int]] = {}
    for time, wave in enumerate(waves):
        for buffer in (buffer for kernel in wave for buffer in kernel.touches if buffer in temporaries):
            lifetimes.setdefault(buffer, []).append(time)
    regions: list[list[Buffer]] = []
    for buffer, (birth, *_) in lifetimes.items():
        for region in regions:
            tenant = region[-1]
            if lifetimes[tenant][-1] < birth and (tenant.shape, tenant.dtype) == (buffer.shape, buffer.dtype):
                region.append(buffer)
                break
        else:
            regions.append([buffer])
    return regions
