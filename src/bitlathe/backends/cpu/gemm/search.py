"""The search for a contraction's fastest schedule on a CPU.

The registers give the register tiles. The HBL program's tile for each cache gives the tasks to try with each. The
policy predicts their time, and the communication lower bound says when no register tile that is left can win.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil, inf, lcm, sqrt
from operator import itemgetter, neg
from typing import Final

import numpy as np

from bitlathe.analysis.hbl_program import hbl_tiles
from bitlathe.analysis.tiling import Cut, tiles
from bitlathe.backends.cpu.cost import FEW_ROWS, most_rows
from bitlathe.backends.cpu.gemm.cost import (
    CHOICES,
    OUTPUT,
    PENDING_LINES,
    Product,
    Schedule,
    W,
    candidates,
    fewest_panels,
    schedule_at,
    table_of,
    tile_cycles,
    uncrowded_rows,
)
from bitlathe.ir.expr import ceil_div, round_up
from bitlathe.schedule.policy import SAMPLED_ROWS, cache_bits, choose, cycles_floor, task_sides
from bitlathe.targets.cpu import Cpu

_M, _N, _K = range(3)  # The rows, columns and depth among a tile's sides.

_TOLERANCE: Final = 1.05  # A range of M gets code of its own only if the next larger one is slower by more than this.
_INEFFICIENT: Final = 1.25  # A register tile whose arithmetic is so many times the fastest one's is not used.
_ALIKE: Final = 1.01  # Arithmetic within this of the fastest is as good.
_TASKS_PER_CORE: Final = (1, 4, 16, 64)  # Few tasks repeat the least work, and many keep the cores in step.
_SHALLOWER: Final = 3  # A panel so many times shallower is tried too: the HBL program knows nothing of set conflicts.
_FIRST_BATCH: Final = 1.15  # Register tiles whose floors are within this of the lowest are predicted together.


def solve(products: tuple[Product, ...], cpu: Cpu) -> Schedule:
    """The schedule with the fewest predicted cycles, among the candidates of all the ways to see one contraction."""
    return search(products, cpu)[1]


def solve_ranges(products: tuple[Product, ...], cpu: Cpu) -> tuple[Schedule, ...]:
    """Schedules for a symbolic M, that of the smallest range first. Each is solved for the top of its range."""
    largest, *smaller = dict.fromkeys(tuple(product.with_rows(m) for product in products) for m in SAMPLED_ROWS)
    chosen = [solve(largest, cpu)]

    def time(schedule: Schedule, rows: int) -> float:
        return choose([candidates(products[schedule.view].with_rows(rows), table_of([schedule]), cpu)], cpu)[1]

    for samples in smaller:
        own, top = solve(samples, cpu), samples[0].extent(samples[0].rows)
        if any(time(chosen[0], rows) > _TOLERANCE * time(own, rows) for rows in {top, _fewest_rows(top)}):
            chosen.insert(0, replace(own, up_to=top))
    return tuple(chosen)


def _fewest_rows(sample: int) -> int:
    """The bottom of the range that so many rows stand for."""
    return 1 + max((rows for rows in SAMPLED_ROWS if rows < sample), default=0)


@lru_cache(maxsize=256)
def search(products: tuple[Product, ...], cpu: Cpu) -> tuple[float, Schedule]:
    """The fewest predicted cycles and their schedule, by branch and bound over the register tiles.

    Tiles are taken in the order of their floors: their arithmetic, with the least traffic that any schedule can have.
    The search ends at the first floor that is no lower than the best time found.
    """
    floor = cycles_floor(products[0].nest, cpu)  # The products' nests differ only in the order of their loops.
    waiting = [(floor(compute), view, tile) for compute, view, tile in _efficient(products, cpu)]
    found, limit = [], _FIRST_BATCH * waiting[0][0]
    while waiting:
        view = waiting[0][1]
        product, batch = products[view], [entry for entry in waiting if entry[1] == view and entry[0] < limit]
        table = space(product, [tile for *_, tile in batch], cpu)
        best, time = choose([candidates(product, table, cpu)], cpu)
        found.append((time, schedule_at(table, best, view)))
        limit = min(time for time, _ in found)
        waiting = [entry for entry in waiting if entry[0] < limit and entry not in batch]
    return min(found, key=itemgetter(0))


def _efficient(products: tuple[Product, ...], cpu: Cpu) -> list[tuple[float, int, Schedule]]:
    """The register tiles whose arithmetic is near the fastest, with its cycles and their product, fastest first.

    The model knows arithmetic better than traffic, so only a thin product, whose pace memory may set, trades the two.
    """
    options = [(compute, view, tile) for view, p in enumerate(products) for tile, compute in register_tiles(p, cpu)]
    # Floats that are packed for their tile come at no cost that another tile could save.
    is_ready = products[0].is_packed and not products[0].encoding and not products[0].decode
    limit = (_ALIKE if is_ready else _INEFFICIENT) * min(compute for compute, _, _ in options)
    is_thin = min(map(products[0].extent, (products[0].rows, products[0].columns))) <= cpu.family.registers
    return sorted((option for option in options if option[0] <= limit or is_thin), key=itemgetter(0))


def register_tiles(product: Product, cpu: Cpu) -> Iterator[tuple[Schedule, float]]:
    """Each tile that fits the registers, as its unit task, with the fewest cycles that its arithmetic can take."""
    instruction, m, uncrowded = product.instruction, product.extent(product.rows), uncrowded_rows(product, cpu)
    height, is_ranged = instruction.height, bool(product.symbolic)
    stagings = (
        [True] if product.decode is None else [False, True] if product.decode or not product.is_packed else [False]
    )
    holdings = {not product.segment} | (set() if instruction.tiles else {True})
    for vectors in range(1, min(cpu.family.widest_panel, product.strips) + 1):
        panels, depth = _unit_task(product, vectors, cpu)
        for staged, holds in ((s, h) for s in stagings for h in holdings):
            is_doubled = bool(holds and product.segment)  # Totals beside the accumulators, and room to scale those.
            fitting = most_rows(vectors, instruction, bool(product.decode) and not staged, cpu, 2 * is_doubled)
            per_strip = staged * product.stage_cycles * product.steps + m * product.finish_cycles
            if most := min(ceil_div(m, height), fitting // height // (1 + is_doubled)) * height:
                even = most if is_ranged or height > 1 else ceil_div(m, ceil_div(m, most))
                for rows in {most, even, min(most, uncrowded)}:
                    tile = Schedule(rows, vectors, staged, holds, rows, panels, depth)
                    one_batch = tile_cycles(product, tile, cpu) + per_strip * product.strips
                    yield tile, one_batch * product.extent(product.batch)


def _unit_task(product: Product, vectors: int, cpu: Cpu) -> tuple[int, int]:
    """The panels and the depth of the smallest task. Every other task's are multiples of these.

    With a packed w, the first cache's granule is the hint: a task writes at least one of each row of results, and
    reads whole ones of x. Any other w must be free to take fewer of its rows at a time, for the prefetchers' sake.
    """
    width = vectors * product.instruction.rows
    panels, granule_bits = fewest_panels(product.group, width), 8 * cpu.levels[0].granule
    if not product.is_packed:
        return panels, product.unit
    columns = ceil(granule_bits / product.nest.accesses[OUTPUT].bits)
    steps = ceil_div(granule_bits, product.instruction.activations.element.bits)
    is_aligned = product.nest.extents[product.depth[-1]] % steps == 0
    return round_up(ceil_div(columns, width), panels), lcm(product.unit, steps) if is_aligned else product.unit


def space(product: Product, batch: Sequence[Schedule], cpu: Cpu) -> np.ndarray:
    """A table of the candidates for a batch of register tiles: the legal tasks whose sides are next to wanted ones.

    The HBL tiles give the sides that suit the caches. The program knows nothing of cores or prefetching, so also wanted
    are sides that share the work evenly, and depths that one burst of prefetches covers.
    """
    m, n, k = map(product.extent, (product.rows, product.columns, product.depth))
    parts = np.multiply(_TASKS_PER_CORE, cpu.cores / product.extent(product.batch))
    least = 0 if m <= FEW_ROWS else 2 * product.unit  # One trip does not repay reloading many rows' totals.
    by_width, wanted = {tile.vectors: tile for tile in batch}, {}
    for vectors, (panel, block, totals) in zip(by_width, cache_tiles(product, by_width.values(), cpu), strict=True):
        burst = PENDING_LINES * cpu.levels[0].granule / (vectors * cpu.family.vector_bytes)
        rows = [*block[1:, _M], totals[1, _M], *m / parts[:-1], m]
        columns = np.array([*totals[1:, _N], *n / parts, n / sqrt(cpu.cores), 0])
        shallow = [k] if product.is_packed else [max(burst, least), least]
        depths = [*panel[:, _K], panel[0, _K] / _SHALLOWER, block[1, _K], *shallow]
        wanted[vectors] = rows, (columns / (vectors * product.instruction.rows)).tolist(), depths
    tables = ((tile, legal(product, tile, wanted[tile.vectors])) for tile in batch)
    return np.concatenate([table[_keeps_cores_busy(product, tile, table, cpu)] for tile, table in tables])


def _keeps_cores_busy(product: Product, tile: Schedule, table: np.ndarray, cpu: Cpu) -> np.ndarray:
    """Which schedules use as many cores at the bottom of a range of rows as at its sample, or cannot be narrower."""
    m, task_rows, panels = product.extent(product.rows), *(table[:, CHOICES.index(c)] for c in ("task_rows", "panels"))
    fewest = _fewest_rows(m) if product.symbolic else m
    across = product.extent(product.batch) * np.ceil(ceil_div(product.strips, tile.vectors) / panels)
    at_bottom, at_sample = (np.minimum(across * np.ceil(rows / task_rows), cpu.cores) for rows in (fewest, m))
    return np.asarray((at_bottom == at_sample) | (panels == panels.min()))


def cache_tiles(product: Product, batch: Iterable[Schedule], cpu: Cpu) -> np.ndarray:
    """The HBL program's rows, columns and depth, by register tile, by the array that stays in place, and by cache.

    The template keeps three things in place: a panel of w while register tiles pass, a block of x while panels pass,
    and the totals while blocks of the sum pass. What passes limits the tile's sides, and the program shapes the rest.
    """
    nest, lanes, rooms = product.nest, product.instruction.rows, cache_bits(cpu)
    staged = replace(nest.accesses[W], bits=product.instruction.weights.element.bits)
    nest = replace(nest, accesses=(*nest.accesses[:W], staged, *nest.accesses[W + 1 :]))
    passing = [[(t.rows, t.vectors * lanes, inf), (inf, t.vectors * lanes, inf), (inf, inf, t.depth)] for t in batch]
    axes, longest = (product.rows, product.columns, product.depth), np.repeat(passing, len(rooms), axis=1)
    *_, (limits, _) = tiles(nest, [Cut(product.batch, 1), *map(Cut, axes, longest.reshape(-1, len(axes)).T)])
    by_problem = np.transpose(np.broadcast_arrays(*limits))
    sides = hbl_tiles(nest, np.resize(rooms, len(by_problem)), by_problem)
    along_axes = np.transpose([sides[:, axis].prod(axis=1) for axis in axes])
    return along_axes.reshape(len(passing), -1, len(rooms), len(axes))


def legal(product: Product, tile: Schedule, near: Sequence[Sequence[float]] | None = None) -> np.ndarray:
    """A table of the schedules with one register tile: all of them, or those `near` some rows, panels and depths."""
    m, k = product.extent(product.rows), product.extent(product.depth)
    sides = [
        task_sides(m, tile.rows),
        task_sides(ceil_div(product.strips, tile.vectors), tile.panels),
        [min(depth, k) for depth in task_sides(k, tile.depth)],
    ]
    sides = [*map(_next_to, near, sides)] if near else sides
    orders = [0] if product.is_packed else [0, 1]
    fixed = [tile.rows], [tile.vectors], [tile.staged], [tile.holds_totals]
    choices: list[Sequence[int]] = [*fixed, *sides, product.row_stagings, orders]
    table = np.empty((*map(len, choices), len(choices)))
    for column, values in enumerate(choices):
        table.swapaxes(column, -2)[..., column] = values
    table = table.reshape(-1, len(choices))
    rows, vectors, _, _, task_rows, panels, depth, _, rows_first = table.T
    is_distinct = (rows_first == 0) | ((task_rows < m) & (panels * vectors < product.strips))
    # A packed weight that streams is read strip by whole strip, which is what its prefetching expects.
    return table[is_distinct & ((depth == k) | (task_rows > rows) | (not product.is_packed))]  # type: ignore[no-any-return]


def _next_to(wanted: Sequence[float], sides: list[int]) -> list[int]:
    """Of some descending sides, the nearest above and the nearest below each wanted one."""
    below = {bisect_left(sides, -side, key=neg) for side in wanted}
    return [side for at, side in enumerate(sides) if at in below or at + 1 in below]
