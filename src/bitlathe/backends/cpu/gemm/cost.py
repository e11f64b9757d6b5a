"""The candidates for `y[b, m, n] = sum(x[b, m, k] * w[b, n, k])`, and the cycles of their arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from math import ceil, gcd, prod
from typing import Any, Final

import numpy as np

from bitlathe.analysis.accelerator.boxes import thinned
from bitlathe.analysis.nest import Nest
from bitlathe.analysis.tiling import Cut
from bitlathe.backends.cpu.cost import cycles, even_tiles, most_rows, row_tiles, step_cycles
from bitlathe.decode.activations import ActivationLayout
from bitlathe.ir.expr import ceil_div, round_up
from bitlathe.schedule.caches import Staging, lines_held
from bitlathe.schedule.policy import SAMPLED_ROWS, Candidates, choose, task_sides
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

OUTPUT, X, W = range(3)  # The first accesses of a contraction's nest.

_TOLERANCE: Final = 1.05  # A range of M gets code of its own only if the next larger one is slower by more than this.
_HOPELESS: Final = 1.25  # A register tile whose arithmetic is so many times the best one's is not tiled further.
_TILE_CYCLES: Final = 60  # Entering a register tile's loop, and leaving it by a branch that is hard to predict.
_SEGMENT_CYCLES: Final = 4  # Its loop, its prefetches and the wait for its last sums.
_PENDING_LINES: Final = 16  # That a core can be fetching at once.
_PACKING_SPEED: Final = 4  # Of a copy between caches, over that of memory.
SIDES_TRIED: Final = 7  # Along each axis of a task.


@dataclass(frozen=True, slots=True)
class Product:
    """One way to see a contraction as matrix products, in which x is broadcast and the lanes of a vector span w."""

    nest: Nest
    batch: tuple[int, ...]  # Each of these four is some of the nest's loops, run as one.
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    depth: tuple[int, ...]
    instruction: Instruction
    strips: int  # Vectors that cover the columns.
    unit: int  # A block's depth is a multiple of this.
    decode: float | None  # Operations to make an operand of w in registers. None if it must be staged.
    stage_cycles: float  # For one operand of w.
    row_stagings: tuple[bool, ...]  # What `Schedule.stages_rows` may be.
    row_stage_cycles: float  # For a vector of x.
    finish_cycles: float  # For a vector of results.
    feed: ActivationLayout | None = None  # If x is encoded.
    granule: int = 1  # A task's columns are a multiple of this.
    segment: int | None = None  # If sums are scaled: their length.
    is_packed: bool = False  # Whether w is.
    symbolic: tuple[int, ...] = ()  # The loops of the rows whose extents are only samples.

    def extent(self, axis: tuple[int, ...]) -> int:
        return prod(self.nest.extents[loop] for loop in axis)

    def with_rows(self, count: int) -> "Product":
        """With at least so many, by its last symbolic loop."""
        extents = [1 if loop in self.symbolic else extent for loop, extent in enumerate(self.nest.extents)]
        extents[self.symbolic[-1]] = ceil_div(count, prod(extents[loop] for loop in self.rows))
        return replace(self, nest=replace(self.nest, extents=tuple(extents)))


@dataclass(frozen=True, slots=True)
class Schedule:
    """A task is `task_rows` by `panels` panels; a panel is `vectors` strips; the registers hold `rows` of a panel."""

    rows: int
    vectors: int
    staged: bool  # Whether a panel is converted once into scratch, and not by every register tile.
    holds_totals: bool  # Whether the f32 totals stay in registers, beside any integer sums, and not in scratch.
    task_rows: int
    panels: int
    depth: int  # The steps of a panel that all of a task's rows take before the next panel is touched.
    stages_rows: bool = False  # Whether a task packs each block of x into scratch.
    rows_first: bool = False  # Whether tasks that follow each other share their columns, and not their rows.
    view: int = 0  # Which of the products.
    up_to: int | None = None  # The largest M that takes this schedule.

    @property
    def streams(self) -> bool:
        """With one register tile, nothing of w is used twice: it just streams by."""
        return self.task_rows <= self.rows


_CHOICES: Final = [field.name for field in fields(Schedule) if field.name not in ("view", "up_to")]


@lru_cache(maxsize=256)
def solve(products: tuple[Product, ...], cpu: Cpu) -> Schedule:
    tiles = [[*register_tiles(product, cpu)] for product in products]
    # Floats that are packed for their tile come at no cost that another tile could save.
    is_ready = products[0].is_packed and not products[0].feed and not products[0].decode
    limit = (1 if is_ready else _HOPELESS) * min(cost for some in tiles for _, cost in some)
    found = []
    for view, (product, some) in enumerate(zip(products, tiles, strict=True)):
        if hopeful := [tile for tile, cost in some if cost <= limit or _is_thin(product, cpu)]:
            table = space(product, hopeful, SIDES_TRIED)
            best, time = choose([candidates(product, table, cpu)], cpu)
            found.append((time, schedule_at(table, best, view)))
    return min(found, key=lambda entry: entry[0])[1]


def solve_ranges(products: tuple[Product, ...], cpu: Cpu) -> tuple[Schedule, ...]:
    """Schedules for a symbolic M, that of the smallest range first."""
    chosen: list[Schedule] = []
    for samples in dict.fromkeys(tuple(product.with_rows(m) for product in products) for m in SAMPLED_ROWS):
        best = solve(samples, cpu)
        if not chosen:
            chosen.append(best)
            continue
        larger, own = (choose([candidates(samples[s.view], table_of([s]), cpu)], cpu)[1] for s in (chosen[0], best))
        if larger > _TOLERANCE * own:
            chosen.insert(0, replace(best, up_to=samples[0].extent(samples[0].rows)))
    return tuple(chosen)


def fewest_panels(granule: int, width: int) -> int:
    """Of this width, that make a multiple of `granule` columns."""
    return granule // gcd(granule, width)


def register_tiles(product: Product, cpu: Cpu) -> Iterator[tuple[Schedule, float]]:
    """Each that fits the registers, as the smallest task, with the cycles of its arithmetic."""
    instruction, m = product.instruction, product.extent(product.rows)
    height, is_ranged = instruction.height, bool(product.symbolic)
    stagings = (
        [True] if product.decode is None else [False, True] if product.decode or not product.is_packed else [False]
    )
    holdings = {not product.segment} | (set() if instruction.tiles else {True})
    for vectors in range(1, min(cpu.family.widest_panel, product.strips) + 1):
        for staged, holds in ((s, h) for s in stagings for h in holdings):
            is_doubled = bool(holds and product.segment)  # Totals beside the sums, and room to scale those.
            fitting = most_rows(vectors, instruction, bool(product.decode) and not staged, cpu, 2 * is_doubled)
            if most := min(ceil_div(m, height), fitting // height // (1 + is_doubled)) * height:
                even = most if is_ranged or height > 1 else ceil_div(m, ceil_div(m, most))
                for rows in {most, even, min(most, _uncrowded_rows(product, cpu))}:
                    panels = fewest_panels(product.granule, vectors * instruction.rows)
                    tile = Schedule(rows, vectors, staged, holds, rows, panels, product.unit)
                    staging = staged * product.stage_cycles * product.strips * _steps(product)
                    yield tile, _tile_cycles(product, tile, cpu) + staging


def space(product: Product, tiles: Sequence[Schedule], sides: int) -> np.ndarray:
    """A row of `Schedule`'s choices for each legal schedule with one of these tiles, at about `sides` sizes an axis."""
    m, k = product.extent(product.rows), product.extent(product.depth)
    depths = thinned([min(depth, k) for depth in task_sides(k, product.unit)][::-1], sides + 2)
    orders = [0] if product.is_packed else [0, 1]
    tables = []
    for tile in tiles:
        row_counts = task_sides(m, tile.rows)
        row_counts = row_counts[: sides - 2] + row_counts[sides - 1 : -3 : 2]
        panels = thinned(task_sides(ceil_div(product.strips, tile.vectors), tile.panels)[::-1], sides + 2)
        choices: list[Any] = [tile.rows, tile.vectors, tile.staged, tile.holds_totals, row_counts, panels, depths]
        tables.append(np.stack(np.meshgrid(*choices, product.row_stagings, orders), axis=-1).reshape(-1, len(_CHOICES)))
    table = np.concatenate(tables).astype(float)
    rows, vectors, _, _, task_rows, panels_, depth, _, rows_first = table.T
    is_distinct = (rows_first == 0) | ((task_rows < m) & (panels_ * vectors < product.strips))
    # A packed weight that streams is read strip by whole strip, which is what its prefetching expects.
    return table[is_distinct & ((depth == k) | (task_rows > rows) | (not product.is_packed))]  # type: ignore[no-any-return]


def table_of(schedules: Sequence[Schedule]) -> np.ndarray:
    return np.array([[getattr(schedule, name) for name in _CHOICES] for schedule in schedules], float)


def schedule_at(table: np.ndarray, index: int, view: int) -> Schedule:
    values = (field.type(value) for field, value in zip(fields(Schedule), table[index], strict=False))  # type: ignore[operator]
    return replace(Schedule(*values), view=view)


def candidates(product: Product, table: np.ndarray, cpu: Cpu) -> Candidates:
    rows, vectors, staged, _, task_rows, panels, depth, stages_rows, rows_first = table.T
    m, n, k = (product.extent(axis) for axis in (product.rows, product.columns, product.depth))
    all_panels, instruction = np.ceil(product.strips / vectors), product.instruction
    row_blocks, column_blocks = np.ceil(m / task_rows), np.ceil(all_panels / panels)

    keys = table[:, :4] @ (1 << 12, 1 << 2, 2, 1)
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    compute = np.array([_tile_cycles(product, schedule_at(table, first, 0), cpu) for first in firsts])[kinds]
    entering = np.where(depth > product.unit, _TILE_CYCLES, _TILE_CYCLES / 3)  # One trip needs no loop.
    compute += np.ceil(k / depth) * all_panels * (2 * m * vectors + entering * np.ceil(m / rows))
    operand = instruction.weights.vector.nbytes  # Those that overflow the first cache are written out of it.
    spilled = (depth / instruction.depth * vectors * operand > cpu.capacity(0)) * operand / cpu.levels[1].bandwidth
    compute += staged * row_blocks * all_panels * vectors * _steps(product) * (product.stage_cycles + spilled)
    compute += stages_rows * column_blocks * m * k / cpu.lanes * product.row_stage_cycles
    evicted = np.maximum(1 - _uncrowded_rows(product, cpu) / rows, 0) * (1 - stages_rows)  # Fetched again at each step.
    compute += evicted * all_panels * m * _steps(product) * cpu.family.line_bytes / cpu.levels[1].bandwidth
    if not product.is_packed:
        lines = all_panels * k * np.ceil(vectors * cpu.family.vector_bytes / cpu.family.line_bytes)
        compute += (task_rows > rows) * row_blocks * lines  # Each is prefetched.
        # A tile asks for its share of a later panel at once, and waits for all that the core cannot have on its way.
        burst = depth * vectors * cpu.family.vector_bytes / np.ceil(task_rows / rows)
        waited = np.maximum(1 - _PENDING_LINES * cpu.family.line_bytes / burst, 0)
        compute += waited * n * k * product.nest.accesses[W].bits / 8 * cpu.cores / cpu.levels[-1].bandwidth
    compute += m * product.strips * product.finish_cycles

    scales = 32 * (1 + product.feed.has_totals) / product.feed.segment if product.feed and product.segment else 0
    # A quarter of the best number of streams was measured to draw three quarters as much. Too many also draw less.
    streams = np.where(task_rows <= rows, vectors, 1) if product.is_packed else cpu.family.streams
    drag = np.maximum(cpu.family.streams / streams, streams / cpu.family.streams) ** 0.2
    if instruction.height > 1:  # Nothing of w arrives while a task packs its rows.
        drag = drag * (1 + task_rows / (_PACKING_SPEED * n / column_blocks))
    return Candidates(
        product.nest,
        task_cuts=(
            Cut(product.batch, 1),
            Cut(product.rows, np.where(rows_first, m, m / row_blocks)),
            Cut(product.columns, n / column_blocks),
            Cut(product.rows, m / row_blocks),
        ),
        inner_cuts=(Cut(product.depth, depth), Cut(product.columns, n / all_panels), Cut(product.rows, rows)),
        compute=compute * product.extent(product.batch),
        stagings={
            OUTPUT: Staging(3, max(instruction.sums.element.bits, 32)),
            X: Staging(4, instruction.activations.element.bits, stages_rows > 0),
            W: Staging(5, instruction.weights.element.bits + scales, staged > 0),
        },
        drag=drag,
        prefetched=(OUTPUT, *range(W + 1, len(product.nest.accesses))) if product.is_packed else (),
    )


def _is_thin(product: Product, cpu: Cpu) -> bool:
    """Whether memory may set the pace, so that slower arithmetic can still win."""
    return min(product.extent(product.rows), product.extent(product.columns)) <= cpu.family.registers


def _uncrowded_rows(product: Product, cpu: Cpu) -> int:
    """The rows of x, where it lies, of which the first cache can hold a line each."""
    x = product.nest.accesses[X]
    if product.feed or not product.rows:  # Encoded rows are an odd number of lines apart.
        return lines_held(cpu.levels[0], cpu.family.line_bytes)
    # A stride that only the call will tell is most likely that of a dense matrix.
    step = abs(x.steps[product.rows[-1]]) if x.steps else product.extent(product.depth)
    return lines_held(cpu.levels[0], ceil(step * x.bits / 8))


def _steps(product: Product) -> float:
    return product.extent(product.depth) / product.instruction.depth


def _tile_cycles(product: Product, tile: Schedule, cpu: Cpu) -> float:
    """The inner loops of one batch."""
    instruction, feed, rows, vectors = product.instruction, product.feed, tile.rows, tile.vectors
    decode, m, height = 0 if tile.staged else product.decode or 0, product.extent(product.rows), instruction.height

    def through_depth(size: int) -> float:
        time = _steps(product) * step_cycles(size, vectors, instruction, decode, cpu)
        if feed and product.segment:  # Each segment's sums are converted, scaled and added to the totals.
            scaled = min(size, m)
            operations = scaled * vectors * (feed.scaling_operations + 1) + vectors * feed.shifted
            accesses = (2 + feed.has_totals) * scaled + vectors + (0 if tile.holds_totals else 2 * scaled * vectors)
            if instruction.tiles:  # They come out through memory, and those of another tall one by shuffles.
                accesses += (size + scaled) * vectors
            else:
                operations += size * vectors * (height > 1)
            time += (
                product.extent(product.depth) / feed.segment * (cycles(operations, accesses, 0, cpu) + _SEGMENT_CYCLES)
            )
        return time

    if not product.symbolic and (even := even_tiles(m, rows, instruction)):
        return (even[0] * through_depth(rows) + even[1] * through_depth(rows - 1)) * ceil_div(product.strips, vectors)
    whole, rest = divmod(round_up(m, height), rows)
    smaller = (bands * height for bands in row_tiles(rows // height)[1:] if rest // height & bands)
    return (whole * through_depth(rows) + sum(map(through_depth, smaller))) * ceil_div(product.strips, vectors)
