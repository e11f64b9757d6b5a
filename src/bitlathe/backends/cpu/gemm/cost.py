"""The cost model of `y[b, m, n] = sum(x[b, m, k] * w[b, n, k])` on a CPU: what each schedule computes and moves."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from math import ceil, gcd, prod
from typing import Final

import numpy as np

from bitlathe.analysis.footprint import footprint_bits
from bitlathe.analysis.nest import Nest
from bitlathe.analysis.tiling import Cut
from bitlathe.backends.cpu.cost import FEW_ROWS, cycles, even_tiles, row_tiles, step_cycles
from bitlathe.decode.activations import ActivationLayout
from bitlathe.ir.expr import ceil_div, round_up
from bitlathe.schedule.caches import Staging, lines_held, usable_bytes
from bitlathe.schedule.policy import Candidates
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

OUTPUT, X, W = range(3)  # The first accesses of a contraction's nest.

_LONGEST_LOOP: Final = 3000  # In vector operations. A longer one overflows a core's cache of decoded instructions,
_FETCH_DRAG: Final = 1.2  # and is so many times slower. Measured on Zen 3.
_TILE_CYCLES: Final = 60  # Entering a register tile's loop, and leaving it by a branch that is hard to predict.
_STORE_CYCLES: Final = 0.5  # A segment's stores of totals come in a burst, which arithmetic does not hide.
PENDING_LINES: Final = 16  # The cache lines that a core can be fetching at once.
_PACKING_SPEED: Final = 4  # How many times faster a copy between caches is than one from memory.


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
    encoding: ActivationLayout | None  # How x is stored, if it is encoded.
    group: int  # The results in a row that share a scale, and that one task must therefore finish.
    segment: int | None  # The steps whose sum is scaled as one, if sums are scaled.
    is_packed: bool  # Whether w is stored in the order in which register tiles read it.
    symbolic: tuple[int, ...]  # The loops of the rows whose extents are only samples.

    def extent(self, axis: tuple[int, ...]) -> int:
        return prod(self.nest.extents[loop] for loop in axis)

    @property
    def steps(self) -> float:
        """The instruction's steps along the whole sum."""
        return self.extent(self.depth) / self.instruction.depth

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


CHOICES: Final = [field.name for field in fields(Schedule) if field.name not in ("view", "up_to")]


def table_of(schedules: Sequence[Schedule]) -> np.ndarray:
    """A row for each schedule, and a column for each of its choices."""
    return np.array([[getattr(schedule, name) for name in CHOICES] for schedule in schedules], float)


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
    by_run = [tile_cycles(product, schedule_at(table, int(at), 0), cpu) for at in np.flatnonzero(starts_run)]
    compute = np.array(by_run)[starts_run.cumsum() - 1]
    entering = np.where(depth > product.unit, _TILE_CYCLES, _TILE_CYCLES / 3)  # One trip needs no loop.
    compute += np.ceil(k / depth) * all_panels * (2 * m * vectors + entering * np.ceil(m / rows))
    operand = instruction.weights.vector.nbytes  # Those that overflow the first cache are written out of it.
    spilled = (depth / instruction.depth * vectors * operand > cpu.capacity(0)) * operand / cpu.levels[1].bandwidth
    compute += staged * row_blocks * all_panels * vectors * product.steps * (product.stage_cycles + spilled)
    compute += stages_rows * column_blocks * m * k / cpu.lanes * product.row_stage_cycles
    evicted = np.maximum(1 - uncrowded_rows(product, cpu) / rows, 0) * (1 - stages_rows)  # Fetched again at each step.
    compute += evicted * all_panels * m * product.steps * line / cpu.levels[1].bandwidth
    nbytes = footprint_bits(product.nest.accesses[W : W + 1], product.nest.extents) / 8  # Windows share lines.
    if not product.is_packed:
        lines = all_panels * k * np.ceil(vectors * cpu.family.vector_bytes / line)
        compute += (m > rows) * row_blocks * lines  # Each is prefetched.
        # A tile asks for its share of a later panel at once, and waits for all that the core cannot have on its way.
        burst = depth * vectors * cpu.family.vector_bytes / np.ceil(task_rows / rows)
        waited = np.maximum(1 - PENDING_LINES * line / burst, 0)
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


def uncrowded_rows(product: Product, cpu: Cpu) -> int:
    """The rows of x, where it lies, of which the first cache can hold a line each."""
    x = product.nest.accesses[X]
    if product.encoding or not product.rows:  # Encoded rows are an odd number of lines apart.
        return lines_held(cpu.levels[0], cpu.levels[0].granule)
    # A stride that only the call will tell is most likely that of a dense matrix.
    step = abs(x.steps[product.rows[-1]]) if x.steps else product.extent(product.depth)
    return lines_held(cpu.levels[0], ceil(step * x.bits / 8))


def fewest_panels(columns: int, width: int) -> int:
    """The fewest panels of `width` columns that together make a multiple of `columns`."""
    return columns // gcd(columns, width)


def has_exact_remainder(product: Product, tile: Schedule, streams: bool) -> bool:
    """Whether the rows that whole tiles leave take a single one, since a second would read or decode w again."""
    if not product.is_packed:
        return streams and tile.rows <= FEW_ROWS
    return streams or bool(product.decode and not tile.staged)


def tile_cycles(product: Product, tile: Schedule, cpu: Cpu) -> float:
    """The cycles of one batch's inner loops under a register tile, with its operands always at hand."""
    instruction, encoding, rows, vectors = product.instruction, product.encoding, tile.rows, tile.vectors
    decode, m, height = 0 if tile.staged else product.decode or 0, product.extent(product.rows), instruction.height

    def through_depth(size: int) -> float:
        time = product.steps * step_cycles(size, vectors, instruction, decode, cpu)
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
