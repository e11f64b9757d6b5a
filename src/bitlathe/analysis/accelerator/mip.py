"""Tiles, loop orders and the mapping onto meshes, for all levels at once, as one mixed-integer program.

Each tile picks its sides by one-hot variables, so the logarithms of its footprints and of its traffic are linear. What
must be added up is their exponentials, which tangents bound from below. An answer is therefore checked in integers, and
a tile that overflows adds the tangents that rule it out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Final

from bitlathe.analysis.accelerator.boxes import thinned, useful_sides
from bitlathe.analysis.accelerator.scratchpad import Order, compartments, fits, orders, unit_tile
from bitlathe.analysis.footprint import footprint, tiled_footprint, touched
from bitlathe.analysis.linear_program import Linear, LinearProgram, weighted
from bitlathe.analysis.nest import Access, Nest
from bitlathe.ir.expr import ceil_div
from bitlathe.targets.target import Target

_MOST_OPTIONS: Final = 100  # For one tile, over all its loops.
_MOST_ROUNDS: Final = 8
_TRAFFIC_WEIGHT: Final = 0.05  # Of schedules that take the same time, the one that moves less is better.


@dataclass(frozen=True, slots=True)
class Stage:
    """How the tile that one level holds is fed to the units inside it."""

    order: Order  # Of the loops that walk it, in steps of `shared`.
    shared: tuple[int, ...]  # What all its units work on together.
    own: tuple[int, ...]  # What each of them holds.


def solve_mip(nest: Nest, target: Target) -> tuple[Stage, ...] | None:
    """A stage for each level, the nearest first. Every level must hold its unit tile. None if the search gives up."""
    model = _Model(nest, target)
    for _ in range(_MOST_ROUNDS):
        if not model.program.solve():
            break
        stages = model.stages()
        held = [stage.own for stage in stages[1:]]
        overflowing = [index for index, sides in enumerate(held) if not fits(nest, sides, target.levels[index])]
        if not overflowing:
            return stages
        for index in overflowing:
            model.rule_out(index, held[index])
    return None


class _Tile:
    """A choice of sides. Loops that meet in a subscript choose together, so that halos are exact."""

    def __init__(self, program: LinearProgram, nest: Nest, options: Sequence[Sequence[tuple[int, ...]]]) -> None:
        self.nest, self.program = nest, program
        # Each option is a whole tile, with ones along the other components' loops.
        self.choices = [dict(zip(some, program.one_hot(len(some)), strict=True)) for some in options]

    def picks(self, loop: int) -> dict[int, Linear]:
        """For each side of a loop, one if it is chosen and else zero."""
        choice = next(c for loops, c in zip(self.nest.components, self.choices, strict=True) if loop in loops)
        sides = sorted({option[loop] for option in choice})
        return {side: weighted((1, x) for option, x in choice.items() if option[loop] == side) for side in sides}

    def log_side(self, loop: int) -> Linear:
        return weighted((math.log(side), x) for side, x in self.picks(loop).items())

    def log_count(self, loop: int) -> Linear:
        return weighted((math.log(ceil_div(self.nest.extents[loop], side)), x) for side, x in self.picks(loop).items())

    def log_footprint(self, access: Access) -> Linear:
        return weighted((math.log(footprint(access, o)), x) for choice in self.choices for o, x in choice.items())

    def log_tiled_footprint(self, access: Access) -> Linear:
        extents = self.nest.extents
        base = math.log(tiled_footprint(access, [1] * len(extents), extents))
        changes = (
            (math.log(tiled_footprint(access, o, extents)) - base, x) for c in self.choices for o, x in c.items()
        )
        return weighted(changes) + base

    def sides(self) -> tuple[int, ...]:
        return tuple(self.program.chosen(self.picks(loop)) for loop in range(len(self.nest.loops)))


class _Model:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target, self.program = nest, target, LinearProgram()
        self.loops = range(len(nest.loops))
        self.held: dict[tuple[int, Access], tuple[Linear, Linear, int]] = {}  # A share of a level, its log, the bits.
        # own[l] is the tile of each unit that level l feeds, so own[l + 1] is the tile that level l holds.
        self.own = [self.tile([[1]] * len(nest.loops)), *map(self.level_tile, range(len(target.levels) - 1))]
        self.own.append(self.tile([[extent] for extent in nest.extents]))
        self.shared = [self.spread(index) for index in range(len(target.levels))]
        self.orders = [
            dict(zip(orders(nest), self.program.one_hot(len(orders(nest))), strict=True)) for _ in self.shared
        ]
        for inner, outer in zip(self.shared, self.own[1:], strict=True):
            self.nest_inside(inner, outer)
        self.minimise_time()

    def tile(self, sides: Sequence[Sequence[int]], level: int | None = None) -> _Tile:
        options = []
        for loops in self.nest.components:
            boxes = product(*(sides[loop] if loop in loops else [1] for loop in self.loops))
            options.append([box for box in boxes if level is None or fits(self.nest, box, self.target.levels[level])])
        return _Tile(self.program, self.nest, options)

    def candidate_sides(self, loop: int, unit: int) -> list[int]:
        """Even divisions of the extent, and round sides, which divide each other and fill meshes."""
        extent, together = self.nest.extents[loop], next(len(c) for c in self.nest.components if loop in c)
        most = max(int((_MOST_OPTIONS / len(self.nest.components) / len(self.target.levels)) ** (1 / together)), 3)
        widths = {unit, *(math.lcm(unit, axis) for level in self.target.levels for axis in level.mesh)}
        doubled = sorted({min(width << n, extent) for width in widths for n in range(extent.bit_length() + 1)})
        even = {side for width in widths for side in useful_sides(extent, width, most)}
        return sorted({*thinned(doubled, 2 * most), *thinned(sorted(even), most)})

    def level_tile(self, index: int) -> _Tile:
        unit = unit_tile(self.nest, self.target.levels[: index + 1])
        tile = self.tile([self.candidate_sides(loop, unit[loop]) for loop in self.loops], index)
        for accesses, bits in compartments(self.nest, self.target.levels[index]):
            shares = []
            for access in accesses:
                log_share = tile.log_footprint(access) + math.log(access.bits / bits)
                shares.append(self.program.exponential(log_share, 1e-3, 1))
                self.held[index, access] = shares[-1], log_share, bits
                self.program.at_most(log_share, 1e-9)
            self.program.at_most(weighted((1, share) for share in shares), 1)
        return tile

    def rule_out(self, index: int, sides: Sequence[int]) -> None:
        for access in self.nest.accesses:
            share, log_share, bits = self.held[index, access]
            self.program.tangent(share, log_share, access.bits * footprint(access, sides) / bits)

    def spread(self, index: int) -> _Tile:
        """Each axis of a level's mesh takes one loop, along which the shared tile is that many times a unit's own."""
        own, mesh = self.own[index], self.target.levels[index].mesh
        if not mesh:
            return own
        factors = {math.prod(some) for some in product(*((1, axis) for axis in mesh))}
        sides = [
            {min(side * factor, extent) for side in own.picks(loop) for factor in factors}
            for loop, extent in enumerate(self.nest.extents)
        ]
        shared = self.tile([sorted(some) for some in sides])
        takes = [self.program.one_hot(len(self.loops)) for _ in mesh]
        for loop in self.loops:
            room = weighted((math.log(axis), taken[loop]) for axis, taken in zip(mesh, takes, strict=True))
            self.program.at_most(shared.log_side(loop) - own.log_side(loop) - room, 1e-9)
        self.nest_inside(own, shared)
        return shared

    def nest_inside(self, inner: _Tile, outer: _Tile) -> None:
        """An outer side is a multiple of the inner one, or the whole extent. So tiles are ragged only at the end."""
        for loop, extent in enumerate(self.nest.extents):
            smaller, larger = inner.picks(loop), outer.picks(loop)
            for side in smaller:  # Taking a side's multiples along with it makes the relaxation tighter.
                chosen = weighted((1, x) for other, x in smaller.items() if other % side == 0 or other == extent)
                fitting = weighted((1, x) for other, x in larger.items() if other % side == 0 or other == extent)
                self.program.at_most(chosen - fitting, 0)

    def log_visits(self, index: int, access: Access) -> Linear:
        """The logarithm of the elements that cross between a level and its units, in all copies of it together."""
        shared, enclosing = self.shared[index], self.own[index + 1]
        total = shared.log_tiled_footprint(access)
        for loop in (loop for loop in self.loops if loop not in access.loops):
            still = (x for o, x in self.orders[index].items() if not set(o[o.index(loop) :]) & set(access.loops))
            saved, most = self.program.continuous(), math.log(self.nest.extents[loop])
            self.program.at_most(saved - weighted((most, x) for x in still), 0)
            self.program.at_most(saved - shared.log_count(loop) + enclosing.log_count(loop), 0)
            total += shared.log_count(loop) - saved
        return total

    def minimise_time(self) -> None:
        """Times are in units of one that no schedule can beat, which keeps the program's coefficients near 1."""
        nest, program, levels = self.nest, self.program, self.target.levels
        moved = sum(access.bits * touched(access, nest) for access in nest.accesses)
        unit = max(nest.iterations / self.target.copies(-1), moved / 8 / levels[-1].bandwidth)
        worst = 4 * nest.iterations * max(1, *(a.bits / 8 / level.bandwidth for a in nest.accesses for level in levels))
        longest = min(worst / unit, 1e4)

        time, log_copies, transfers = program.continuous(), Linear({}), []
        for index in reversed(range(len(levels))):
            parts, scale = [], 1 / (8 * levels[index].bandwidth * unit)
            for access in nest.accesses:
                log_bits = self.log_visits(index, access) + math.log(access.bits * (1 + access.writes))
                parts.append(program.exponential(log_bits - log_copies + math.log(scale), 1e-3, longest))
            first_visits = sum(a.bits * touched(a, nest) for a in nest.accesses if a.writes) / self.target.copies(index)
            transfers.append(weighted((1, part) for part in parts) - first_visits * scale)
            program.at_most(transfers[-1] - time, 0)
            for loop in self.loops if index else ():
                log_copies += self.own[index].log_count(loop) - self.shared[index].log_count(loop)
        log_steps = weighted((1, self.shared[0].log_count(loop)) for loop in self.loops) - log_copies
        program.at_most(program.exponential(log_steps - math.log(unit), 1e-1, longest) - time, 0)
        program.objective = time + weighted((_TRAFFIC_WEIGHT, transfer) for transfer in transfers)

    def stages(self) -> tuple[Stage, ...]:
        return tuple(
            Stage(self.program.chosen(order), shared.sides(), own.sides())
            for order, shared, own in zip(self.orders, self.shared, self.own, strict=False)
        )
