"""Tiles for a GPU's contraction, and the dealing of their steps to its blocks.

A *tile* is some strips of the weight, one to a warp, by some rows of activations. A *step* takes it through some of the
sum. The steps of all tiles are numbered in a row, and each block takes an equal *share* of them. A share of one tile is
data-parallel, one that divides a tile is split-K, and one that fills the machine exactly once is stream-K.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Final

from bitlathe.ir.expr import ceil_div, round_up
from bitlathe.targets.nvidia import (
    MOST_REGISTERS,
    MOST_TILE_ROWS,
    REGISTERS,
    RESERVED_SHARED_BYTES,
    Gpu,
    WarpInstruction,
)
from bitlathe.targets.ptx import COPY_BYTES

_LARGEST_BATCH: Final = 4096  # More rows than this take its tile.
_OTHER_REGISTERS: Final = 96  # For operands, decoding and addresses. In f32, each row also holds some activations.
_MOST_STAGES: Final = 6
_DEEPEST: Final = 256  # The columns of a step.
_DEEPEST_GATHERED: Final = 64  # Each element that a thread gathers in a step may need an address of its own.
# Rows times columns that are unrolled for a warp's f32 arithmetic. Tensor cores take 8 times as many.
_LONGEST_STEP: Final = 4096
_LONGEST_SUM: Final = 1 << 15  # The columns that one block adds up. Its f32 accumulators would drift over more.
_ISSUED: Final = 100  # The operations that a multiprocessor's threads keep up in a cycle.
_MEMORY_LATENCY: Final = 1000
_STEP_CYCLES: Final = 100  # Its barrier, and the wait for its first operands and its last products.
_STEP_OPERATIONS: Final = 40  # Of each thread, for a step's addresses, copies and barrier.
_EXPOSED: Final = 0.1  # Of the lesser of two kinds of work that overlap, the share that the other does not hide.
_SHARING_CYCLES: Final = 2500  # The fences and the ticket of a tile that several blocks share.


@dataclass(frozen=True, slots=True)
class Problem:
    batches: int
    rows: int
    strips: int
    strip: int  # The rows of the weight in each.
    columns: int
    instruction: WarpInstruction
    unit: int  # A step's depth is a multiple of this.
    weight_bits: float  # Of an element, with its share of the scales.
    decode: float  # Operations for each weight.
    factors: int  # That scale each segment's sums: none, a scale, or a scale and an offset.
    is_packed: bool  # If not, threads gather both operands through their index maps.
    by_warp_groups: bool


@dataclass(frozen=True, slots=True)
class Tiling:
    warps: int  # That multiply.
    rows: int
    depth: int
    stages: int  # Steps that shared memory holds.
    resident: int  # Blocks on a multiprocessor at once.
    threads: int  # Of a block, with the warp group that only copies.
    by_warp_groups: bool


@dataclass(frozen=True, slots=True)
class WorkPartition:
    tiles: int
    steps: int  # Of each.
    share: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.tiles * self.steps, self.share)

    @property
    def splits_tiles(self) -> bool:
        return self.share % self.steps != 0

    @property
    def kind(self) -> str:
        return "data-parallel" if not self.splits_tiles else "stream-K" if self.steps % self.share else "split-K"


def solve(problem: Problem, gpu: Gpu) -> tuple[Tiling, WorkPartition]:
    """The tiling, which is code, goes by the next power of two of the rows. The share is only an argument."""
    tiling = _best_tiling(replace(problem, rows=min(1 << (problem.rows - 1).bit_length(), _LARGEST_BATCH)), gpu)
    return tiling, _best_partition(replace(problem, rows=round_up(problem.rows, tiling.rows)), tiling, gpu)


@lru_cache(maxsize=1024)
def _best_partition(problem: Problem, tiling: Tiling, gpu: Gpu) -> WorkPartition:
    return min(partitions(problem, tiling, gpu), key=lambda partition: cycles(problem, tiling, partition, gpu))


@lru_cache(maxsize=1024)
def _best_tiling(problem: Problem, gpu: Gpu) -> Tiling:
    def time(tiling: Tiling) -> float:
        return min(cycles(problem, tiling, partition, gpu) for partition in partitions(problem, tiling, gpu))

    return min(tilings(problem, gpu), key=time)


def tilings(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    """Each tiling that fits the registers and the shared memory."""
    on_tensor_cores, by_groups = bool(problem.instruction.types), problem.by_warp_groups
    least = problem.instruction.height
    sums_per_row = 1 + bool(problem.factors) if on_tensor_cores else gpu.fma.weights.layout.fragment.shape[0]
    # The others need more registers beside their sums: for addresses, for offsets, or for operands in f32.
    is_lean = on_tensor_cores and problem.is_packed and problem.factors < 2
    most = min(MOST_TILE_ROWS // sums_per_row // (1 if is_lean else 2), gpu.most_tile_rows)
    counts = [
        rows for rows in (least << n for n in range(8)) if rows <= most and (rows == least or rows < 2 * problem.rows)
    ]
    deepest = _DEEPEST if problem.is_packed else _DEEPEST_GATHERED
    depths = [each for each in (problem.unit << n for n in range(3)) if problem.columns % each == 0 and each <= deepest]
    for warps, rows, depth, resident in product((4, 8), counts, depths or [problem.unit], (1, 2, 3, 4)):
        tiling = Tiling(warps, rows, depth, 2, resident, (warps + gpu.warp_group * by_groups) * gpu.warp, by_groups)
        room = gpu.capacity(0) // resident - 3 * RESERVED_SHARED_BYTES  # With barriers, and what alignment wastes.
        stages = min(int(room // _stage_bytes(problem, tiling)), _MOST_STAGES if problem.is_packed else 2)
        # A block that is alone can hand its producers' registers to the warps that multiply.
        threads = warps * gpu.warp if resident == 1 else tiling.threads
        registers = rows * (sums_per_row + 4 * (not on_tensor_cores)) + _OTHER_REGISTERS
        if problem.is_packed and not by_groups:  # Each of a thread's copies of activations has an address of its own.
            registers += 2 * int(rows * depth * problem.instruction.activation_bytes) // (COPY_BYTES * tiling.threads)
        fits = registers <= MOST_REGISTERS and registers * threads * resident <= REGISTERS
        if stages >= 2 and fits and (rows == least or rows * depth <= _LONGEST_STEP * (8 if on_tensor_cores else 1)):
            yield replace(tiling, stages=stages)


def partitions(problem: Problem, tiling: Tiling, gpu: Gpu) -> Iterator[WorkPartition]:
    tiles = problem.batches * ceil_div(problem.strips, tiling.warps) * ceil_div(problem.rows, tiling.rows)
    steps, slots = problem.columns // tiling.depth, gpu.multiprocessors * tiling.resident
    if problem.columns > _LONGEST_SUM:
        yield WorkPartition(tiles, steps, min(_LONGEST_SUM // tiling.depth, ceil_div(tiles * steps, slots)))
        return
    yield WorkPartition(tiles, steps, steps)
    # With more, blocks that run together would no longer find each other's operands in the cache.
    if tiles < 4 * slots:
        yield from (WorkPartition(tiles, steps, steps // parts) for parts in (2, 4, 8, 16) if steps % parts == 0)
        yield WorkPartition(tiles, steps, ceil_div(tiles * steps, slots))


def memory_bytes(problem: Problem) -> float:
    """The traffic to memory, if each array moves once."""
    outputs = problem.strips * problem.strip
    rows = problem.rows * (problem.columns + outputs) * problem.instruction.activation_bytes
    return problem.batches * (outputs * problem.columns * problem.weight_bits / 8 + rows)


def cache_bytes(problem: Problem, tiling: Tiling, partition: WorkPartition) -> float:
    """What all the multiprocessors take from the cache."""
    return partition.tiles * partition.steps * _step_bytes(problem, tiling)


def cycles(problem: Problem, tiling: Tiling, partition: WorkPartition, gpu: Gpu) -> float:
    together = min(tiling.resident, ceil_div(partition.blocks, gpu.multiprocessors))
    weights, per_unit = tiling.warps * problem.strip * tiling.depth, gpu.levels[1].bandwidth / gpu.multiprocessors
    multiplying = weights * tiling.rows / problem.instruction.per_cycle
    decoding = (weights * (problem.decode + 0.25) + tiling.warps * gpu.warp * _STEP_OPERATIONS) / _ISSUED
    arithmetic = max(multiplying, decoding) + min(multiplying, decoding) * (
        _EXPOSED if problem.instruction.types else 1
    )
    # Two warps on each of the four schedulers hide most of each other's waits.
    arithmetic *= together / min(together * tiling.warps / 8, 1) ** 0.5
    streaming = memory_bytes(problem) / gpu.levels[-1].bandwidth
    waves = ceil_div(partition.blocks, gpu.multiprocessors * together)
    copying = max(together * _step_bytes(problem, tiling) / per_unit, streaming / (waves * partition.share))
    # A stage is refilled while the others are worked on, and must be back in good time.
    step = max(arithmetic + _STEP_CYCLES, copying, (_MEMORY_LATENCY + copying) / (tiling.stages - 1.25))

    block = partition.share * step + _MEMORY_LATENCY * (1 + partition.share // partition.steps)
    partial = tiling.warps * problem.strip * tiling.rows * 4 / per_unit
    sharing = partition.splits_tiles * (_SHARING_CYCLES + partial * (2 + partition.steps / partition.share))
    return waves * (block + partition.share * _EXPOSED * min(arithmetic, copying)) + sharing


def _step_bytes(problem: Problem, tiling: Tiling) -> float:
    activations = tiling.rows * problem.instruction.activation_bytes
    return tiling.depth * (activations + tiling.warps * problem.strip * problem.weight_bits / 8)


def _stage_bytes(problem: Problem, tiling: Tiling) -> float:
    return _step_bytes(problem if problem.is_packed else replace(problem, weight_bits=0), tiling)
