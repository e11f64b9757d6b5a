"""Tiles for attention: the query heads that share a key head, over a few tokens, are the rows of a small matmul."""

import math
from dataclasses import dataclass

from bitlathe.solver.registers import divisors, most_rows, step_cycles
from bitlathe.targets.target import Target


@dataclass(frozen=True, slots=True)
class AttentionSchedule:
    rows: int  # Of the register tile.
    unit: int  # The number of rows is always a multiple of this.
    vectors: int  # The most in the register tile.
    tokens: int  # Of a task.


def solve_attention(heads: int, head_size: int, page_size: int, decodes: bool, target: Target) -> AttentionSchedule:
    """`heads` query heads share each key head."""

    def tile(vectors: int) -> AttentionSchedule:
        limit = most_rows(vectors, target.fma, False, target)
        unit = max(divisor for divisor in divisors(heads) if divisor <= limit)
        rows = limit // unit * unit
        # A task's queries, scores and outputs stay in the first cache while the pages stream through it.
        whole = math.lcm(rows, heads) // heads
        fitting = target.l1.capacity * 3 // 4 // (4 * heads * (2 * head_size + page_size))
        return AttentionSchedule(rows, unit, vectors, max(fitting // whole, 1) * whole)

    def cycles_per_product(s: AttentionSchedule) -> float:
        sizes = (s.rows, s.unit)  # A prompt's tile, and a decode step's.
        return sum(step_cycles(rows, s.vectors, target.fma, decodes, target) / (rows * s.vectors) for rows in sizes)

    widths = [v for v in divisors(max(page_size // target.lanes, 1)) if most_rows(v, target.fma, False, target) > 0]
    return min(map(tile, widths), key=cycles_per_product)
