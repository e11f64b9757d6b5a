"""The schedule of a nest on a machine of scratchpads, and its predicted time."""

import math
from dataclasses import dataclass
from functools import lru_cache

from bitlathe.analysis.accelerator.boxes import best_box
from bitlathe.analysis.accelerator.mip import Stage, solve_mip
from bitlathe.analysis.accelerator.scratchpad import compartments, orders, traffic_bits, unit_tile
from bitlathe.analysis.accelerator.skew import skew
from bitlathe.analysis.convolution import split_filters
from bitlathe.analysis.footprint import footprint_bits
from bitlathe.analysis.nest import Nest, Reindexing
from bitlathe.analysis.subspaces import identity
from bitlathe.analysis.tiling import Cut, cuts_of
from bitlathe.errors import TargetError
from bitlathe.targets.target import Target


@dataclass(frozen=True, slots=True)
class AcceleratorSchedule:
    target: Target
    loops: Reindexing  # The stages are in terms of these.
    stages: tuple[Stage, ...]  # One for each level, the nearest first.

    def tile(self, level: int) -> tuple[int, ...]:
        return self.stages[level + 1].own if level + 1 < len(self.stages) else self.loops.nest.extents

    def copies(self, level: int) -> float:
        """How many times less the busiest copy of a level does than all of them. Level -1 is the units that compute."""
        return math.prod(
            math.ceil(extent / own) / math.ceil(extent / shared)
            for stage in self.stages[level + 1 :]
            for extent, own, shared in zip(self.loops.nest.extents, stage.own, stage.shared, strict=True)
        )

    def traffic(self, level: int) -> float:
        """Bits between one copy of a level and the units that it feeds. What several of them need is sent once."""
        stage = self.stages[level]
        return float(traffic_bits(self.loops.nest, stage.shared, stage.order, self.tile(level))) / self.copies(level)

    @property
    def compute_cycles(self) -> float:
        return self.loops.nest.iterations / self.copies(-1)

    @property
    def cycles(self) -> float:
        """Transfers overlap the arithmetic and each other."""
        transfers = (self.traffic(index) / 8 / level.bandwidth for index, level in enumerate(self.target.levels))
        return max(self.compute_cycles, *transfers)

    def cuts(self, level: int) -> tuple[Cut, ...]:
        """The loops down to the tile that a level's units share."""
        cuts: tuple[Cut, ...] = ()
        for stage in reversed(self.stages[level + 1 :]):
            cuts += cuts_of(stage.shared, stage.order) + cuts_of(stage.own, stage.order, spatial=True)
        return cuts + cuts_of(self.stages[level].shared, self.stages[level].order)


@lru_cache(maxsize=64)
def plan(nest: Nest, target: Target) -> AcceleratorSchedule:
    """The best of boxes in the nest's own loops, in loops with filters split, and in skewed loops."""
    others = (form for form in (split_filters(nest), skew(nest)) if form and not _too_small(form.nest, target))
    plans = [plan_as_given(nest, target), *(_solved(form, target) for form in others)]
    return min(plans, key=lambda found: found.traffic(1) if _is_one_memory(target) else found.cycles)


def plan_as_given(nest: Nest, target: Target) -> AcceleratorSchedule:
    """The best schedule whose tiles are boxes in the nest's own loops."""
    if complaint := _too_small(nest, target):
        raise TargetError(complaint)
    return _solved(Reindexing(nest, identity(len(nest.loops)), (0,) * len(nest.loops)), target)


def _is_one_memory(target: Target) -> bool:
    return len(target.levels) == 2 and target.copies(-1) == 1


def _solved(loops: Reindexing, target: Target) -> AcceleratorSchedule:
    if _is_one_memory(target):
        return _enumerated(loops, target)
    return AcceleratorSchedule(target, loops, solve_mip(loops.nest, target) or _unit_stages(loops.nest, target))


def _enumerated(loops: Reindexing, target: Target) -> AcceleratorSchedule:
    box = best_box(loops.nest, target.levels[0], unit_tile(loops.nest, target.levels[:1]))
    ones = (1,) * len(loops.nest.loops)
    return AcceleratorSchedule(target, loops, (Stage(box.order, ones, ones), Stage(box.order, box.sides, box.sides)))


def _unit_stages(nest: Nest, target: Target) -> tuple[Stage, ...]:
    """The smallest tiles, which are always legal."""
    units = (unit_tile(nest, target.levels[:index]) for index in range(len(target.levels)))
    return tuple(Stage(orders(nest)[0], unit, unit) for unit in units)


def _too_small(nest: Nest, target: Target) -> str | None:
    for index, level in enumerate(target.levels[:-1]):
        unit = unit_tile(nest, target.levels[: index + 1])
        for accesses, bits in compartments(nest, level):
            if (needed := footprint_bits(accesses, unit)) > bits:
                arrays = ", ".join(dict.fromkeys(access.array for access in accesses))
                return (
                    f"the {level.name} is too small for one tile: it has {bits // 8} bytes for {arrays}, and the "
                    f"smallest tile needs {math.ceil(needed / 8)}. Give it more memory, or use narrower formats."
                )
    return None
