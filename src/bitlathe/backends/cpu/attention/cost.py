"""Tiles for attention: the query heads that share a key head, over a few tokens, are the rows of a small matmul."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final

import numpy as np

from bitlathe.analysis.footprint import Numbers
from bitlathe.analysis.tiling import Cut
from bitlathe.backends.attention import divisors
from bitlathe.backends.cpu.cost import most_rows, step_cycles
from bitlathe.graph.attention import AttentionSizes, Heads, attention_nest
from bitlathe.schedule.caches import Staging
from bitlathe.schedule.policy import SAMPLED_ROWS, Candidates, choose, task_sides
from bitlathe.targets.cpu import Cpu

SEGMENT_PAGES: Final = 4  # Enough to pay for a task and a merge, and few enough to share out evenly.
_STAGING_CYCLES: Final = 3  # To copy a vector of keys or values to scratch, transposed if need be.


@dataclass(frozen=True, slots=True)
class AttentionSchedule:
    rows: int  # Of the register tile.
    unit: int  # The number of rows is always a multiple of this.
    vectors: int  # Of the register tile.
    tokens: int  # Of a task.
    stages_values: bool = False  # Whether they are copied to scratch, or read where they are.

    def vectors_beside(self, rows: int, cpu: Cpu) -> int:
        """A tile of fewer rows is wider, until it has as many sums as can be under way at once, if they fit."""
        vectors, under_way = self.vectors, cpu.fma.latency * cpu.fma.per_cycle
        while rows * vectors < under_way and rows * (2 * vectors + 1) + cpu.fma.temporaries < cpu.family.registers:
            vectors *= 2
        return vectors


@lru_cache(maxsize=64)
def solve_attention(heads: Heads, steps: tuple[AttentionSizes, ...], cpu: Cpu) -> AttentionSchedule:
    def tile(vectors: int) -> AttentionSchedule:
        limit = most_rows(vectors, cpu.fma, False, cpu)
        unit = max(divisor for divisor in divisors(heads.group) if divisor <= limit)
        rows = limit // unit * unit
        return AttentionSchedule(rows, unit, vectors, math.lcm(rows, heads.group) // heads.group)

    widths = [v for v in divisors(max(heads.page_size // cpu.lanes, 1)) if most_rows(v, cpu.fma, False, cpu) > 0]
    # One tile serves a prompt, which fills it, and a decode step, which takes its least rows.
    best = min(map(tile, widths), key=lambda s: sum(_product_cycles(heads, s, rows, cpu) for rows in (s.rows, s.unit)))
    most = max(step.tokens for step in steps)
    is_reused, is_ragged = most * heads.group > 2 * best.rows, heads.value_size % cpu.lanes > 0
    best = replace(best, stages_values=not heads.is_paged and (is_reused or is_ragged))
    counts = [count for count in task_sides(most, best.tokens) if count < SAMPLED_ROWS[0] + best.tokens]
    samples = [attention_candidates(heads, best, np.array(counts), step, cpu) for step in steps]
    return replace(best, tokens=counts[choose(samples, cpu)[0]])


def attention_candidates(
    heads: Heads, tile: AttentionSchedule, task_tokens: Numbers, step: AttentionSizes, cpu: Cpu
) -> Candidates:
    rows = step.tokens * heads.group
    visited = step.key_heads * step.seen(task_tokens) * (heads.size + heads.value_size) / cpu.lanes
    copying = (not heads.has_transposed_keys) * _STAGING_CYCLES * np.ceil(step.tokens / task_tokens)
    segments = [Cut((2,), step.segment)] if step.segment else []
    return Candidates(
        attention_nest(heads, step),
        task_cuts=(Cut((0,), 1), Cut((1,), task_tokens * heads.group), *segments),
        inner_cuts=(Cut((2,), heads.page_size), Cut((1,), tile.rows)),
        compute=visited * (rows * _product_cycles(heads, tile, min(tile.rows, rows), cpu) + copying),
        stagings={0: Staging(1, 32), 1: Staging(1, 32 * (1 + heads.page_size / heads.size))},  # With the scores.
    )


def _product_cycles(heads: Heads, tile: AttentionSchedule, rows: int, cpu: Cpu) -> float:
    widens = heads.is_paged and heads.dtype.bits < 32
    return step_cycles(rows, tile.vectors, cpu.fma, widens, cpu) / (rows * tile.vectors)
