"""The schedule of `y[b, m, n] = sum(x[b, m, k] * w[b, n, k])` on a CPU.

The registers give the register tiles. The HBL program's tile for each cache gives the tasks to try with each. The
policy predicts their time, and the communication lower bound says when no register tile that is left can win.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from math import ceil, gcd, inf, lcm, prod, sqrt
from operator import itemgetter, neg
from typing import Final

import numpy as np

from bitlathe.analysis.footprint import footprint_bits
from bitlathe.analysis.hbl_program import hbl_tiles
from bitlathe.analysis.nest import Nest
from bitlathe.analysis.tiling import Cut, tiles
from bitlathe.backends.cpu.cost import FEW_ROWS, cycles, even_tiles, most_rows, row_tiles, step_cycles
from bitlathe.decode.activations import ActivationLayout
from bitlathe.ir.expr import ceil_div, round_up
from bitlathe.schedule.caches import Staging, lines_held, usable_bytes
from bitlathe.schedule.policy import SAMPLED_ROWS, Candidates, cache_bits, choose, cycles_floor, task_sides
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

OUTPUT, X, W = range(3)  # The first accesses of a contraction's nest.
_M, _N, _K = range(3)  # The rows, columns and depth among a tile's sides.

_TOLERANCE: Final = 1.05  # A range of M gets code of its own only if the next larger one is slower by more than this.
_LONGEST_LOOP: Final = 3000  # In vector operations. A longer one overflows a core's cache of decoded instructions,
_FETCH_DRAG: Final = 1.2  # and is so many times slower. Measured on Zen 3.
_INEFFICIENT: Final = 1.25  # A register tile whose arithmetic is so many times the fastest one's is not used.
_ALIKE: Final = 1.01  # Arithmetic within this of the fastest is as good.
_TILE_CYCLES: Final = 60  # Entering a register tile's loop, and leaving it by a branch that is hard to predict.
_STORE_CYCLES: Final = 0.5  # A segment's stores of totals come in a burst, which arithmetic does not hide.
_PENDING_LINES: Final = 16  # The cache lines that a core can be fetching at once.
_PACKING_SPEED: Final = 4  # How many times faster a copy between caches is than one from memory.
_TASKS_PER_CORE: Final = (1, 4, 16, 64)  # Few tasks repeat the least work, and many keep the cores in step.
_SHALLOWER: Final = 3  # A panel so many times shallower is tried too: the HBL program knows nothing of set conflicts.
_FIRST_BATCH: Final = 1.15  # Register tiles whose floors are within this of the lowest are predicted together.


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
    stage_cycles: float  # To stage one operand of w.
    row_stagings: tuple[bool, ...]  # What `Schedule.stages_rows` may be.
    row_stage_cycles: float  # To pack a vector of x.
    finish_cycles: float  # To apply the epilogue to a vector of results.
    encoding: ActivationLayout | None = None  # How x is stored, if it is encoded.
    group: int = 1  # The results in a row that share a scale, and that one task must therefore finish.
    segment: int | None = None  # The steps whose sum is scaled as one, if sums are scaled.
    is_packed: bool = False  # Whether w is stored in the order in which register tiles read it.
    symbolic: tuple[int, ...] = ()  # The loops of the rows whose extents are only samples.

    def extent(self, axis: tuple[int, ...]) -> int:
        return prod(self.nest.extents[loop] for loop in axis)

    def with_rows(self, count: int) -> "Product":
        """The product with at least `count` rows, which its last symbolic loop provides."""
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
    view: int = 0  # Which of the products given to `solve` it is for.
    up_to: int | None = None  # The largest M that takes this schedule.

    @property
    def streams(self) -> bool:
        """With one register tile, nothing of w is used twice: it just streams by."""
        return self.task_rows <= self.rows


_CHOICES: Final = [field.name for field in fields(Schedule) if field.name not in ("view", "up_to")]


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


def fewest_panels(columns: int, width: int) -> int:
    """The fewest panels of `width` columns that together make a multiple of `columns`."""
    return columns // gcd(columns, width)


def register_tiles(product: Product, cpu: Cpu) -> Iterator[tuple[Schedule, float]]:
    """Each tile that fits the registers, as its unit task, with the fewest cycles that its arithmetic can take."""
    instruction, m, uncrowded = product.instruction, product.extent(product.rows), _uncrowded_rows(product, cpu)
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
            per_strip = staged * product.stage_cycles * _steps(product) + m * product.finish_cycles
            if most := min(ceil_div(m, height), fitting // height // (1 + is_doubled)) * height:
                even = most if is_ranged or height > 1 else ceil_div(m, ceil_div(m, most))
                for rows in {most, even, min(most, uncrowded)}:
                    tile = Schedule(rows, vectors, staged, holds, rows, panels, depth)
                    one_batch = _tile_cycles(product, tile, cpu) + per_strip * product.strips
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
        burst = _PENDING_LINES * cpu.levels[0].granule / (vectors * cpu.family.vector_bytes)
        rows = [*block[1:, _M], totals[1, _M], *m / parts[:-1], m]
        columns = np.array([*totals[1:, _N], *n / parts, n / sqrt(cpu.cores), 0])
        shallow = [k] if product.is_packed else [max(burst, least), least]
        depths = [*panel[:, _K], panel[0, _K] / _SHALLOWER, block[1, _K], *shallow]
        wanted[vectors] = rows, (columns / (vectors * product.instruction.rows)).tolist(), depths
    tables = ((tile, legal(product, tile, wanted[tile.vectors])) for tile in batch)
    return np.concatenate([table[_keeps_cores_busy(product, tile, table, cpu)] for tile, table in tables])


def _keeps_cores_busy(product: Product, tile: Schedule, table: np.ndarray, cpu: Cpu) -> np.ndarray:
    """Which schedules use as many cores at the bottom of a range of rows as at its sample, or cannot be narrower."""
    m, task_rows, panels = product.extent(product.rows), *(table[:, _CHOICES.index(c)] for c in ("task_rows", "panels"))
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


def table_of(schedules: Sequence[Schedule]) -> np.ndarray:
    """A row for each schedule, and a column for each of its choices."""
    return np.array([[getattr(schedule, name) for name in _CHOICES] for schedule in schedules], float)


def schedule_at(table: np.ndarray, index: int, view: int) -> Schedule:
    values = (field.type(value) for field, value in zip(fields(Schedule), table[index], strict=False))  # type: ignore[operator]
    return replace(Schedule(*values), view=view)


def candidates(product: Product, table: np.ndarray, cpu: Cpu) -> Candidates:
    """A table's schedules as the policy takes them: their loops, what they stage and the cycles of their arithmetic."""
    rows, vectors, staged, holds_totals, task_rows, panels, depth, stages_rows, rows_first = table.T
    line = cpu.levels[0].granule
    m, n, k = (product.extent(axis) for axis in (product.rows, product.columns, product.depth))
    all_panels, instruction = np.ceil(product.strips / vectors), product.instruction
    row_blocks, column_blocks = np.ceil(m / task_rows), np.ceil(all_panels / panels)

    register_tile = np.stack([rows, vectors, staged, holds_totals])  # A table has runs of rows that share one.
    starts_run = np.diff(register_tile, prepend=0).any(axis=0)
    by_run = [_tile_cycles(product, schedule_at(table, int(at), 0), cpu) for at in np.flatnonzero(starts_run)]
    compute = np.array(by_run)[starts_run.cumsum() - 1]
    entering = np.where(depth > product.unit, _TILE_CYCLES, _TILE_CYCLES / 3)  # One trip needs no loop.
    compute += np.ceil(k / depth) * all_panels * (2 * m * vectors + entering * np.ceil(m / rows))
    operand = instruction.weights.vector.nbytes  # Those that overflow the first cache are written out of it.
    spilled = (depth / instruction.depth * vectors * operand > cpu.capacity(0)) * operand / cpu.levels[1].bandwidth
    compute += staged * row_blocks * all_panels * vectors * _steps(product) * (product.stage_cycles + spilled)
    compute += stages_rows * column_blocks * m * k / cpu.lanes * product.row_stage_cycles
    evicted = np.maximum(1 - _uncrowded_rows(product, cpu) / rows, 0) * (1 - stages_rows)  # Fetched again at each step.
    compute += evicted * all_panels * m * _steps(product) * line / cpu.levels[1].bandwidth
    nbytes = footprint_bits(product.nest.accesses[W : W + 1], product.nest.extents) / 8  # Windows share lines.
    if not product.is_packed:
        lines = all_panels * k * np.ceil(vectors * cpu.family.vector_bytes / line)
        compute += (m > rows) * row_blocks * lines  # Each is prefetched.
        # A tile asks for its share of a later panel at once, and waits for all that the core cannot have on its way.
        burst = depth * vectors * cpu.family.vector_bytes / np.ceil(task_rows / rows)
        waited = np.maximum(1 - _PENDING_LINES * line / burst, 0)
        source = cpu.levels[-2 if nbytes < usable_bytes(cpu.levels[-2]) else -1]
        compute += waited * nbytes / product.extent(product.batch) * cpu.cores / source.bandwidth
    else:  # The strips that a task has too few tiles to prefetch are waited for.
        unfetched = 1 - np.minimum(_streams(m, rows, vectors, task_rows), 1)
        compute += unfetched * nbytes / product.extent(product.batch) * cpu.cores / cpu.levels[-1].bandwidth
    compute += m * product.strips * product.finish_cycles
    # Blocks are made of whole panels, so the busiest core may have one more than its share.
    own_tasks = np.ceil(product.extent(product.batch) * row_blocks * column_blocks / cpu.cores)
    share = np.where(rows_first, np.ceil(own_tasks / row_blocks), own_tasks) * all_panels / column_blocks
    compute *= np.ceil(share - 1e-9) / share

    encoding = product.encoding
    scales = 32 * (1 + encoding.has_totals) / encoding.segment if encoding and product.segment else 0
    # A quarter of the best number of streams was measured to draw three quarters as much. Too many also draw less.
    streams = _streams(m, rows, vectors, task_rows) if product.is_packed else cpu.family.streams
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


def _streams(m: int, rows: np.ndarray, vectors: np.ndarray, task_rows: np.ndarray) -> np.ndarray:
    """The strips of a packed weight that are being prefetched at once, on average.

    One register tile that takes all the rows fetches its whole panel. Several share out the next panel's strips, so a
    task that is short of tiles leaves some unfetched.
    """
    fetched = np.ceil(m / rows) * np.ceil(vectors / np.ceil(task_rows / rows)) / vectors
    return np.where(np.maximum(task_rows, m) <= rows, vectors, np.minimum(fetched, 1))


def _uncrowded_rows(product: Product, cpu: Cpu) -> int:
    """The rows of x, where it lies, of which the first cache can hold a line each."""
    x = product.nest.accesses[X]
    if product.encoding or not product.rows:  # Encoded rows are an odd number of lines apart.
        return lines_held(cpu.levels[0], cpu.levels[0].granule)
    # A stride that only the call will tell is most likely that of a dense matrix.
    step = abs(x.steps[product.rows[-1]]) if x.steps else product.extent(product.depth)
    return lines_held(cpu.levels[0], ceil(step * x.bits / 8))


def _steps(product: Product) -> float:
    return product.extent(product.depth) / product.instruction.depth


def has_exact_remainder(product: Product, tile: Schedule, streams: bool) -> bool:
    """Whether the rows that whole tiles leave take a single one, since a second would read or decode w again."""
    if not product.is_packed:
        return streams and tile.rows <= FEW_ROWS
    return streams or bool(product.decode and not tile.staged)


def _tile_cycles(product: Product, tile: Schedule, cpu: Cpu) -> float:
    """The cycles of one batch's inner loops under a register tile, with its operands always at hand."""
    instruction, encoding, rows, vectors = product.instruction, product.encoding, tile.rows, tile.vectors
    decode, m, height = 0 if tile.staged else product.decode or 0, product.extent(product.rows), instruction.height

    def through_depth(size: int) -> float:
        time = _steps(product) * step_cycles(size, vectors, instruction, decode, cpu)
        if (
            decode
            and product.unit / instruction.depth * vectors * (decode + size * instruction.operations) > _LONGEST_LOOP
        ):
            time *= _FETCH_DRAG
        if encoding and product.segment:  # Each segment's sums are converted, scaled and added to the totals.
            scaled = min(size, m)
            in_scratch = 0 if tile.holds_totals else scaled * vectors
            operations = scaled * vectors * (encoding.scaling_operations + 1) + vectors * encoding.shifted
            accesses = (2 + encoding.has_totals) * scaled + vectors + 2 * in_scratch
            if instruction.tiles:  # They come out through memory, and those of another tall one by shuffles.
                accesses += (size + scaled) * vectors
            else:
                operations += size * vectors * (height > 1)
            segments = product.extent(product.depth) / encoding.segment
            time += segments * (
                cycles(operations, accesses, 0, cpu) + cpu.family.segment_cycles + _STORE_CYCLES * in_scratch
            )
        return time

    if not product.symbolic and (even := even_tiles(m, rows, instruction)):
        return (even[0] * through_depth(rows) + even[1] * through_depth(rows - 1)) * ceil_div(product.strips, vectors)
    whole, rest = divmod(round_up(m, height), rows)
    time = whole * through_depth(rows)
    for bands in row_tiles(rows // height, has_exact_remainder(product, tile, streams=m <= rows))[1:]:
        count, rest = divmod(rest, bands * height)
        time += through_depth(bands * height) if count else 0
    return time * ceil_div(product.strips, vectors)
