"""The contraction template: `epilogue(sum(x * w))`, for every format, instruction and index map.

    for each task: some rows by some panels, of one batch
        for each block of the sum:                       x stays in the second cache; packed there, if staged
            for each panel:                              it stays in the first; converted there, if staged
                for each register tile of rows:          the sums stay in registers
                    multiply, step by step
                    after the last block, apply the epilogue
        if another contraction takes the results, round them and store them for it

Each total receives its terms in the order of the sum under every schedule, so a schedule never changes a result's bits.
A long sum is cut into *chains* at fixed steps, whose f32 totals are added up in f64.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from bitlathe.analysis.access_patterns import Sizes
from bitlathe.backends.cpu.cost import even_tiles
from bitlathe.backends.cpu.gemm.cost import Schedule, candidates, fewest_panels, has_exact_remainder, table_of
from bitlathe.backends.cpu.gemm.prefetch import Prefetcher
from bitlathe.backends.cpu.gemm.register_tile import Accumulators, RegisterTile, Rows, TaskLoops
from bitlathe.backends.cpu.gemm.results import Results
from bitlathe.backends.cpu.gemm.search import solve, solve_ranges
from bitlathe.backends.cpu.gemm.steps import DepthBlock, register_tiles
from bitlathe.backends.cpu.gemm.view import View, views_of
from bitlathe.backends.cpu.summary import Summary
from bitlathe.graph.contraction import Contraction
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Const, Expr, Interval, Var, ceil_div, lift, maximum, minimum, round_up, select, static
from bitlathe.ir.stmt import Kernel, Let
from bitlathe.ir.types import f64, i64
from bitlathe.schedule.loops import is_multiple
from bitlathe.targets.cpu import Cpu


@dataclass(frozen=True, slots=True)
class Gemm:
    contraction: Contraction

    def schedules(self, cpu: Cpu) -> tuple[Schedule, ...]:
        """Its schedule, or one for each range of the number of rows if that is symbolic."""
        products = tuple(view.product({}) for view in views_of(self.contraction, cpu))
        return (solve(products, cpu),) if not products[0].symbolic else solve_ranges(products, cpu)

    def build(self, cpu: Cpu) -> Kernel:
        return self.instantiate(self.schedules(cpu), cpu)

    def task(self, cpu: Cpu) -> dict[Var, int]:
        """The sides of a task in a product of fixed matrices. Neighbouring tasks differ along the second."""
        (s,) = self.schedules(cpu)
        c = views_of(self.contraction, cpu)[s.view].c
        (i,), (j,), m = c.rows.variables, c.columns.variables, static(c.rows.size)
        panels = ceil_div(static(c.columns.size), s.vectors * cpu.lanes)
        strips = ceil_div(panels, ceil_div(panels, s.panels)) * s.vectors
        sides = [(i, ceil_div(m, ceil_div(m, s.task_rows))), (j, strips * cpu.lanes)]
        return dict(sides[::-1] if s.rows_first else sides)

    def instantiate(self, schedules: tuple[Schedule, ...], cpu: Cpu) -> Kernel:
        """One kernel that picks among `schedules` by the number of rows that it is called with."""
        k, c, views = Builder(), self.contraction, views_of(self.contraction, cpu)
        # Each batch of a grouped product picks for itself.
        own_rows = Var("rows", i64, Interval(0, bounds(c.rows.size).high)) if c.ragged else None
        ranges = zip(schedules, (1, *((each.up_to or 0) + 1 for each in schedules)), strict=False)
        *smaller, largest = variants = [_Variant(k, views[each.view], each, own_rows, least) for each, least in ranges]

        def branches() -> Iterator[_Variant]:
            with ExitStack() as other_branches:
                for variant in smaller:
                    with k.when(variant.applies):
                        yield variant
                    other_branches.enter_context(k.otherwise())
                yield largest

        if not (c.ragged and own_rows is not None):
            count = largest.tasks
            for variant in reversed(smaller):
                count = select(variant.applies, variant.tasks, count)
            for task in k.parallel(c.batch.size * count):
                for variant in branches():
                    variant.task(*variant.batch_of(task))
            return k.kernel("contraction")
        most = _most_tasks(variants, c.rows.size)
        for task in k.parallel(c.ragged.batches * most):  # Empty batches would unbalance the threads' shares.
            batch, own = k.let("batch", task // most), k.let("in_batch", task % most)
            k.add(Let(own_rows, c.rows_in(batch)))
            for variant in branches():
                with k.when(own < variant.tasks):
                    variant.task(batch, own)
        return k.kernel("contraction")

    def summary(self, sizes: Sizes, cpu: Cpu) -> Summary:
        views = views_of(self.contraction, cpu)
        rows = views[0].product(sizes)
        s = next(s for s in self.schedules(cpu) if s.up_to is None or rows.extent(rows.rows) <= s.up_to)
        view = views[s.view]
        product, bounded, (x, w) = view.product(sizes), view.c.nest(sizes, exact=True), view.tiles(s, sizes)
        axes = (product.rows, product.columns, product.depth)
        m, n, k = ("·".join(product.nest.loops[loop] for loop in axis) or "1" for axis in axes)
        width = s.vectors * product.instruction.rows
        task = {m: min(s.task_rows, product.extent(product.rows)), n: s.panels * width}
        out = view.c.epilogue.encoded
        return Summary(
            "contraction",
            product.instruction,
            f"{view.w.description}, {'once per panel' if s.staged else 'as it is used'}",
            {"registers": {m: s.rows, n: width}, "panel": {n: width, k: s.depth}, "task": task},
            candidates(product, table_of([s]), cpu),
            bounded,
            2 * bounded.iterations,
            {
                "order": f"tasks ({f'{n}, {m}' if s.rows_first else f'{m}, {n}'}), then {k}, {n}, {m}",
                "broadcast": "packed for each block" if s.stages_rows else "read in place",
                "moves, x": str(x),
                "moves, w": str(w),
            }
            | ({"epilogue": out.layout.description} if out else {}),
        )


class _Variant:
    """The template under one schedule, for at least so many rows."""

    def __init__(self, k: Builder, view: View, schedule: Schedule, own_rows: Expr | None, least: int) -> None:
        self.k, self.view, self.c, self.schedule, self.least = k, view, view.c, schedule, least
        self.steps, (self.x_tile, self.w_tile) = view.steps(k, schedule), view.tiles(schedule, {})
        self.loops = TaskLoops(self.steps, view, schedule, self.x_tile, self.w_tile)
        self.prefetcher = Prefetcher(self.steps, view, schedule)
        self.instruction, self.lanes = view.instruction, view.instruction.rows
        self.m = view.c.rows.size if own_rows is None else own_rows
        self.strips = view.w.strips
        is_static = isinstance(self.strips, Const)
        assert not is_static or schedule.vectors <= static(self.strips), "a panel is no wider than w"
        self.moves_back = is_static and not is_multiple(self.strips, schedule.vectors)
        self.panels = ceil_div(self.strips, schedule.vectors)
        self.column_blocks = ceil_div(self.panels, schedule.panels)
        self.width = schedule.vectors * self.lanes
        self.bundle = fewest_panels(self.c.epilogue.granule, self.width)
        assert schedule.panels % self.bundle == 0, "a task finishes whole groups"
        self.row_blocks = ceil_div(self.m, schedule.task_rows)
        self.even = even_tiles(static(self.m), schedule.rows, self.instruction) if self.c.has_fixed_rows else None
        self.tasks = self.row_blocks * self.column_blocks  # Of one batch.

    @property
    def applies(self) -> Expr:
        assert self.schedule.up_to is not None, "only the last schedule has no limit"
        return self.m <= self.schedule.up_to

    def task(self, batch: Expr, task: Expr) -> None:
        k, s, steps = self.k, self.schedule, self.c.length
        row_block, column_block = self.place_of(task)
        # Rows and panels are dealt evenly, so that no task converts an operand for the sake of a few.
        first_row, rows = self.rows_of(row_block)
        first_panel = k.let("first_panel", self.first_panel(column_block))
        panels = self.panels // self.column_blocks
        if self.panels % (self.column_blocks * self.bundle) is not lift(0):
            panels = k.let("panels", minimum(self.first_panel(column_block + 1), self.panels) - first_panel)
        results = Results(k, self.view, s, batch, first_row, first_panel * self.width)

        blocks, height = maximum(ceil_div(steps, s.depth), 1), self.instruction.height
        is_blocked = blocks is not lift(1)
        has_whole_blocks = is_multiple(steps, s.depth) and bounds(steps).low > 0  # An empty sum still has one block.
        held = s.panels * s.task_rows if is_blocked else s.rows
        totals = Accumulators.allocate(k.scratch, "totals", self.c.dtype, held, s.vectors, self.instruction)
        wide = (
            Accumulators.allocate(k.scratch, "wide", f64, held, s.vectors, self.instruction)
            if self.view.chain
            else None
        )
        for number in k.serial(blocks, "block"):
            start = number * s.depth
            depth = k.let("depth", s.depth if has_whole_blocks else minimum(steps - start, s.depth))
            block = DepthBlock(batch, start, depth, lift(s.depth))
            x = self.view.x.source(self.steps, self.x_tile, block, first_row, rows)
            for index in k.serial(panels, "panel"):
                # The last panel moves back to stay whole. The strips that it repeats are not stored again.
                new = (first_panel + index) * s.vectors
                strip = k.let("strip", minimum(new, self.strips - s.vectors)) if self.moves_back else new
                panel = self.view.w.panel(self.steps, self.w_tile, block, strip)
                for row, size in self.register_tiles(rows):
                    present = k.let("present", minimum(rows - row, size) if height > 1 else size)
                    own = totals.starting_at(index * s.task_rows + row if is_blocked else lift(0))
                    tile = RegisterTile(self.loops, Rows(first_row, row, size, present), x, panel, own)
                    with k.when(number >= blocks - 1):
                        self.prefetcher.results(panel, first_row + row, size)
                    with k.when(number < 1):
                        tile.clear()
                    tile.multiply(
                        self.prefetcher.for_tile(panel, index, panels, row), wide and wide.starting_at(own.first)
                    )
                    with k.when(number >= blocks - 1):
                        results.finish(present, first_row + row, panel, new - strip, own.vector)
        results.encode(rows, panels * self.width, column_block >= self.column_blocks - 1)

    def rows_of(self, row_block: Expr) -> tuple[Expr, Expr]:
        """The first of a block's rows, and their number."""
        k, size = self.k, self.schedule.rows
        if self.even is None:
            share = k.let("share", round_up((self.m + self.row_blocks - 1) // self.row_blocks, size))
            first = k.let("first_row", row_block * share)
            return first, k.let("rows", minimum(self.m - first, share))
        whole, short = self.even
        tiles = (block * (whole + short) // self.row_blocks for block in (row_block, row_block + 1))
        start, end = (tile * size - maximum(tile - whole, 0) for tile in tiles)
        if self.row_blocks is lift(1):
            return lift(0), self.m
        first = k.let("first_row", start, below=static(self.m))
        return first, k.let("rows", end - first, below=self.schedule.task_rows + 1)

    def register_tiles(self, rows: Expr) -> Iterator[tuple[Expr, int]]:
        """Loop over the register tiles of a task's rows, giving each one's first row and size."""
        k, size, height = self.k, self.schedule.rows, self.instruction.height
        if self.even is None:
            counts = range(self.least, (self.schedule.up_to or self.least + size) + 1)
            remainders = {round_up(count, height) % size for count in counts}
            is_exact = has_exact_remainder(self.view.product({}), self.schedule, self.schedule.streams)
            yield from register_tiles(k, round_up(rows, height), size, height, remainders if is_exact else None)
            return
        short = k.let("short", -rows % size) if self.even[1] else lift(0)
        whole = k.let("whole", ceil_div(rows, size) - short)
        yield from ((tile * size, size) for tile in k.serial(whole, "tile"))
        if self.even[1]:
            yield from ((whole * size + tile * (size - 1), size - 1) for tile in k.serial(short, "tile"))

    def first_panel(self, column_block: Expr) -> Expr:
        return column_block * ceil_div(self.panels, self.bundle) // self.column_blocks * self.bundle

    def batch_of(self, task: Expr) -> tuple[Expr, Expr]:
        """A task's batch, and its number within that."""
        if not self.c.batch.variables:
            return lift(0), task
        return self.k.let("batch", task // self.tasks), self.k.let("in_batch", task % self.tasks)

    def place_of(self, task: Expr) -> tuple[Expr, Expr]:
        """The block of rows and the block of columns."""
        if self.schedule.rows_first:
            return task % self.row_blocks, self.k.let("column_block", task // self.row_blocks)
        return task // self.column_blocks, self.k.let("column_block", task % self.column_blocks)


def _most_tasks(variants: Sequence[_Variant], longest: Expr) -> Expr:
    """The most tasks that a batch of up to `longest` rows can have, whichever of the variants it takes."""
    most, below = lift(0), 0
    for variant in variants:
        s = variant.schedule
        tasks = ceil_div(minimum(longest, s.up_to) if s.up_to else longest, s.task_rows) * variant.column_blocks
        most, below = maximum(most, select(longest > below, tasks, 0)), s.up_to or 0
    return most
