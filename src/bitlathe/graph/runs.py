"""Sorting rows by a small key, such as the expert that each is routed to, into runs of rows that share one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from bitlathe.ir.builder import Builder, array, loop_variable
from bitlathe.ir.expr import Buffer, Expr, Op, ceil_div, lift, maximum, minimum
from bitlathe.ir.operation import Operation
from bitlathe.ir.stmt import Block, LoopKind
from bitlathe.ir.types import i32, i64

MOST_KEYS: Final = 4096  # Their counts must fit a GPU's shared memory.
_LONGEST_RUN: Final = 256  # A popular key gets several runs, so that its rows can be shared out.
_MOST_THREADS: Final = 64
_MOST_COUNTS: Final = 8192  # Of all threads together.
_SHARE: Final = 64  # The fewest rows that repay a thread its own counts.


@dataclass(frozen=True)
class SortIntoRuns(Operation):
    """A stable counting sort of the entries of `source`, a matrix of keys below `count`, taken in row-major order.

    A product whose row i picks its weight by `keys[i]` is a grouped product: it takes each run as one matrix.
    """

    source: Buffer
    count: int
    order: Buffer  # For each sorted row, the entry that it came from.
    places: Buffer  # For each entry, its sorted row.
    keys: Buffer  # Of each sorted row.
    starts: Buffer  # The first row of each run, and then the number of rows. The last runs may be empty.
    run_keys: Buffer
    used: Buffer  # The number of runs that are not empty.

    @staticmethod
    def of(source: Buffer, count: int) -> "SortIntoRuns":
        assert len(source.shape) == 2 and 0 < count <= MOST_KEYS
        rows = source.shape[0] * source.shape[1]
        runs = minimum(rows, count + maximum(source.shape[1], rows // _LONGEST_RUN))
        shapes = {"order": (rows,), "places": source.shape, "keys": (rows,), "starts": (runs + 1,), "run_keys": (runs,)}
        buffers = (array(name, i32, *shape) for name, shape in (shapes | {"used": (1,)}).items())
        return SortIntoRuns(source, count, *buffers)

    @property
    def longest(self) -> Expr:
        """The most rows in a run. A row of the source seldom repeats a key, so its number of rows is enough."""
        return minimum(self.source.shape[0], _LONGEST_RUN)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.order, self.places, self.keys, self.starts, self.run_keys, self.used

    @property
    def pinned(self) -> tuple[Buffer, ...]:
        return (self.source,)

    def loops(self) -> Block:
        """One program. Each of its threads counts a range of the entries, and later puts the same ones in place."""
        k, (rows,), (runs,), width = Builder(), self.order.shape, self.run_keys.shape, self.source.shape[1]
        threads = min(_MOST_THREADS, _MOST_COUNTS // self.count)
        busy = minimum(ceil_div(rows, _SHARE), threads)
        share = (rows + busy - 1) // busy

        def each_thread() -> Iterator[Expr]:
            return k.loop(loop_variable("thread", threads), threads, LoopKind.THREADS)

        def each_key() -> Iterator[Expr]:
            for thread in each_thread():
                for turn in k.serial(ceil_div(self.count - thread, threads), "turn"):
                    yield k.let("key", turn * threads + thread, below=self.count)

        def each_entry() -> Iterator[tuple[Expr, Expr, Expr]]:
            for thread in each_thread():
                for at in k.serial(minimum(rows - thread * share, share), "at"):
                    entry = k.let("entry", thread * share + at)
                    yield thread, entry, k.let("key", self.source[entry // width, entry % width].cast(i64))

        for _ in k.parallel(1):
            counts = k.shared("counts", i32, threads, self.count)
            first_rows, first_runs = (k.shared(name, i32, self.count + 1) for name in ("first_rows", "first_runs"))
            for key in each_key():
                for thread in k.serial(busy, "thread"):
                    k.store(counts[thread, key], 0)
            for thread, _, key in each_entry():
                k.store(counts[thread, key], 1, Op.ADD)
            for key in each_key():  # Each thread's count becomes that of all the threads before it.
                total = k.variable("total", lift(0, i32))
                for thread in k.serial(busy, "thread"):
                    own = k.let("own", counts[thread, key])
                    k.store(counts[thread, key], total)
                    k.store(total, own, Op.ADD)
                k.store(first_rows[key + 1], total)
                k.store(first_runs[key + 1], (total + self.longest.cast(i32) - 1) // self.longest.cast(i32))
            for sums in (first_rows, first_runs):
                k.store(sums[0], 0)
                for key in k.serial(self.count, "key"):
                    k.store(sums[key + 1], sums[key], Op.ADD)
            for thread, entry, key in each_entry():
                row = k.let("row", first_rows[key] + counts[thread, key])
                k.store(counts[thread, key], 1, Op.ADD)
                k.store(self.places[entry // width, entry % width], row)
                k.store(self.order[row.cast(i64)], entry.cast(i32))
                k.store(self.keys[row.cast(i64)], key.cast(i32))
            for key in each_key():
                first, run = (k.let("first", sums[key].cast(i64)) for sums in (first_rows, first_runs))
                length = k.let("length", first_rows[key + 1].cast(i64) - first)
                parts = k.let("parts", first_runs[key + 1].cast(i64) - run)
                for part in k.serial(parts, "part"):
                    k.store(self.starts[run + part], (first + part * length // parts).cast(i32))
                    k.store(self.run_keys[run + part], key.cast(i32))
            k.store(self.used[0], first_runs[self.count])
            for thread in each_thread():
                used = k.let("used", first_runs[self.count].cast(i64))
                for turn in k.serial(ceil_div(runs + 1 - used - thread, threads), "turn"):
                    k.store(self.starts[used + turn * threads + thread], rows.cast(i32))
        return k.block()
