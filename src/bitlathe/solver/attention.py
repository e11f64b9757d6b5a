"""Tiles for attention: the query heads that share a key head, over a few tokens, are the rows of a small matmul."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from bitlathe.solver.caches import Staging
from bitlathe.solver.footprint import Numbers
from bitlathe.solver.nest import Access, Nest
from bitlathe.solver.policy import SAMPLED_ROWS, Candidates, choose, task_sides
from bitlathe.solver.registers import divisors, most_rows, step_cycles
from bitlathe.solver.subspaces import identity
from bitlathe.solver.tiling import Cut
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.ptx import WARP


@dataclass(frozen=True, slots=True)
class Heads:
    key_heads: int
    group: int  # The query heads that share each key head.
    size: int
    page_size: int
    cache_bits: int


@dataclass(frozen=True, slots=True)
class AttentionSchedule:
    rows: int  # Of the register tile.
    unit: int  # The number of rows is always a multiple of this.
    vectors: int  # The most in the register tile.
    tokens: int  # Of a task.


def page_size(target: Cpu | Gpu) -> int:
    """Positions in a page of the KV cache: the fewest that fill whole vectors, and whole lines even at a byte each.

    On a GPU, each thread of a warp takes one.
    """
    return WARP if isinstance(target, Gpu) else math.lcm(target.family.line_bytes, target.lanes)


@lru_cache(maxsize=64)
def solve_attention(heads: Heads, cpu: Cpu) -> AttentionSchedule:
    def tile(vectors: int) -> AttentionSchedule:
        limit = most_rows(vectors, cpu.fma, False, cpu)
        unit = max(divisor for divisor in divisors(heads.group) if divisor <= limit)
        rows = limit // unit * unit
        return AttentionSchedule(rows, unit, vectors, math.lcm(rows, heads.group) // heads.group)

    widths = [v for v in divisors(max(heads.page_size // cpu.lanes, 1)) if most_rows(v, cpu.fma, False, cpu) > 0]
    # One tile serves a prompt, which fills it, and a decode step, which takes its least rows.
    best = min(map(tile, widths), key=lambda s: sum(_product_cycles(heads, s, rows, cpu) for rows in (s.rows, s.unit)))
    counts = task_sides(SAMPLED_ROWS[0], best.tokens)
    samples = [attention_candidates(heads, best, np.array(counts), m, SAMPLED_ROWS[0], cpu) for m in SAMPLED_ROWS]
    return replace(best, tokens=counts[choose(samples, cpu)[0]])


def attention_nest(heads: Heads, tokens: int, positions: int) -> Nest:
    """A score needs whole rows, so these iterations are in no free order: only the arrays' sizes bound the traffic."""
    head, row, position, element = identity(4)
    return Nest(
        ("head", "row", "position", "element"),
        (heads.key_heads, tokens * heads.group, positions, heads.size),
        (
            Access("output", (head, row, element), 32, writes=True),
            Access("queries", (head, row, element), 32),
            Access("keys", (head, position, element), heads.cache_bits),
            Access("values", (head, position, element), heads.cache_bits),
        ),
    )


def attention_candidates(
    heads: Heads, tile: AttentionSchedule, task_tokens: Numbers, tokens: int, positions: int, cpu: Cpu
) -> Candidates:
    """The tokens are the last of so many positions."""
    nest = attention_nest(heads, tokens, positions)
    # A task goes on to the page of its last token, so a longer one works on more that its first tokens cannot see.
    seen = positions - (tokens - np.minimum(task_tokens, tokens)) / 2
    products = 2 * nest.iterations * seen / positions / cpu.lanes
    return Candidates(
        nest,
        task_cuts=(Cut((0,), 1), Cut((1,), task_tokens * heads.group)),
        inner_cuts=(Cut((2,), heads.page_size), Cut((1,), tile.rows)),
        compute=products * _product_cycles(heads, tile, min(tile.rows, tokens * heads.group), cpu),
        stagings={0: Staging(1, 32), 1: Staging(1, 32 * (1 + heads.page_size / heads.size))},  # With the scores.
    )


def _product_cycles(heads: Heads, tile: AttentionSchedule, rows: int, cpu: Cpu) -> float:
    return step_cycles(rows, tile.vectors, cpu.fma, heads.cache_bits < 32, cpu) / (rows * tile.vectors)
