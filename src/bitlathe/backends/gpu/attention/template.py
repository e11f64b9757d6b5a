"""Flash attention over a paged cache: causal, grouped-query, with an online softmax, in f32. It also decodes.

A block is one warp. Its rows are some query heads of one key head, for a few tokens, and they share each key and value
that it reads. For the scores a thread takes a position of a page, and for the sums some elements of the head.

When tokens are too few to fill the machine, as in decoding, a sequence's pages are dealt to several blocks. Each leaves
its sums, its peak and its norm, and a second kernel merges them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final

import numpy as np

from bitlathe.backends.cpu.cost import divisors
from bitlathe.backends.gpu.attention.tensor_cores import ROWS, instruction_for, tensor_attention
from bitlathe.backends.gpu.launch import MOST_BLOCKS, PARTIALS, Launch
from bitlathe.backends.gpu.loops import across_warp, by_rule
from bitlathe.graph.attention import PagedAttention
from bitlathe.ir.builder import Builder
from bitlathe.ir.compute import Compute, reduce, scatter
from bitlathe.ir.expr import (
    Expr,
    Load,
    Op,
    Size,
    ceil_div,
    exp,
    fma,
    iota,
    lift,
    maximum,
    minimum,
    pick,
    select,
    static,
)
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32
from bitlathe.ir.walk import applied
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu

PARTS: Final = Size("parts")
_MOST_ROWS: Final = 16
_MOST_SUMS: Final = 64  # In a thread's registers.
_RESIDENT: Final = 8
_MOST_PARTS: Final = 64


@dataclass(frozen=True, slots=True)
class Rows:
    """Those of a block."""

    heads: int
    tokens: int
    parts: int  # That its pages are dealt into.


def _solve_rows(attention: PagedAttention, tokens: int, sequences: int, pages: int, gpu: Gpu) -> Rows:
    heads = attention.heads
    most = max(min(_MOST_SUMS // ceil_div(heads.size, gpu.warp), _MOST_ROWS), 1)
    together = max(divisor for divisor in divisors(heads.group) if divisor <= most)
    length = most // together if tokens > sequences else 1
    blocks = ceil_div(tokens, length) * attention.key_heads * heads.group // together
    return Rows(together, length, max(min(gpu.multiprocessors * _RESIDENT // max(blocks, 1), pages, _MOST_PARTS), 1))


def attention_launches(attention: PagedAttention, tokens: int, sequences: int, pages: int, gpu: Gpu) -> list[Launch]:
    if tokens > sequences and (instruction := instruction_for(attention, gpu)):
        length = ROWS // attention.heads.group
        return [Launch(tensor_attention(attention, instruction), instruction.name, {"block": {"token": length}})]
    pages = min(pages, ceil_div(attention.window, attention.heads.page_size) + 1) if attention.window else pages
    rows = _solve_rows(attention, tokens, sequences, pages, gpu)
    heads, size = map(static, attention.output.shape[1:])
    sizes = {PARTS: rows.parts, PARTIALS.shape[0]: (rows.parts > 1) * tokens * heads * rows.parts * (size + 2)}
    tiles = {"block": {"token": rows.tokens, "head": rows.heads}, "blocks that share a sequence": {"page": rows.parts}}
    launches = [Launch(_kernel(attention, replace(rows, parts=min(rows.parts, 2))), gpu.fma.name, tiles)]
    launches += [by_rule(_merged(attention), tokens * heads * size, gpu)] * (rows.parts > 1)
    return [replace(launch, sizes=sizes) for launch in launches]


def _partial(attention: PagedAttention, token: Expr, head: Expr, part: Expr, element: Expr | int) -> Load:
    """The sums, then the peak, then the norm."""
    _, heads, size = attention.output.shape
    return PARTIALS[((token * heads + head) * PARTS + part) * (size + 2) + element]


@lru_cache(maxsize=64)
def _merged(attention: PagedAttention) -> Compute:
    size = attention.heads.size

    def element(token: Expr, head: Expr, i: Expr) -> Expr:
        def at(part: Expr, place: Expr | int) -> Expr:
            return _partial(attention, token, head, part, place)

        peak = reduce(Op.MAX, PARTS, lambda part: at(part, size))

        def weighted(place: Expr | int) -> Expr:
            return reduce(Op.ADD, PARTS, lambda part: at(part, place) * exp(at(part, size) - peak))

        return select(peak.equals(peak), weighted(i) / weighted(size + 1), peak)  # Named first, it is found once.

    return scatter(attention.output.shape, lambda *point: attention.output[point], element)


@lru_cache(maxsize=64)
def _kernel(attention: PagedAttention, rows: Rows) -> Kernel:
    k, heads = Builder(), attention.heads
    blocks = attention.batch.blocks(attention.output.shape[0], rows.tokens)
    across = attention.key_heads * heads.group // rows.heads
    for block, thread in k.grid(blocks * across * PARTS, heads.page_size):
        number, parts = k.let("number", block, MOST_BLOCKS), k.let("parts", PARTS, MOST_BLOCKS)
        task = k.let("task", number // parts, MOST_BLOCKS)
        # The last tokens have the most to attend to, so they start first.
        for found in attention.batch.block(k, k.let("block", blocks - 1 - task // across), rows.tokens):
            _Warp(k, attention, rows, thread, k.let("head", task % across * rows.heads), *found).attend(
                number % parts, parts
            )
    return replace(k.kernel("attention"), resident=_RESIDENT)


@dataclass
class _Warp:
    k: Builder
    a: PagedAttention
    rows: Rows
    thread: Expr
    head: Expr  # The first.
    sequence: Expr
    token: Expr
    position: Expr
    tokens: Expr

    def __post_init__(self) -> None:
        k, self.size, self.count = self.k, self.a.heads.size, self.rows.tokens * self.rows.heads
        self.warp = self.a.heads.page_size  # Each thread takes one slot of a page.
        self.key_head, self.turns = k.let("key_head", self.head // self.a.heads.group), ceil_div(self.size, self.warp)
        self.queries = k.shared("queries", f32, self.count, self.size)
        self.weights = k.shared("weights", f32, self.count, self.warp)
        self.sums = k.registers("sums", f32, self.count, self.turns)
        self.scores, self.peaks, self.norms = (
            k.registers(name, f32, self.count) for name in ("scores", "peaks", "norms")
        )

    def attend(self, part: Expr, parts: Expr) -> None:
        k, a = self.k, self.a
        for row in k.serial(self.count, "row"):
            for _, element in self.elements():
                point = self.token + self.later(row), self.head + row % self.rows.heads, element
                k.store(self.queries[row, element], applied(a.value, a.axes, point))
        for row in k.unrolled(self.count, "row"):
            k.store(self.peaks[row], float(np.finfo(np.float32).min))  # Finite, since a row may see nothing here.
            k.store(self.norms[row], 0)
            for turn in k.unrolled(self.turns):
                k.store(self.sums[row, turn], 0)
        first = k.let("first", a.first_seen(self.position) // self.warp + part)
        span = k.let(
            "span", maximum(ceil_div(self.position + self.tokens, self.warp) - first + parts - 1, 0), MOST_BLOCKS
        )
        for trip in k.serial(span // parts, "trip"):
            index = k.let("index", trip * parts + first)
            page, visible = (
                k.let("page", a.batch.block_table[self.sequence, index]),
                self.position + 1 - index * self.warp,
            )
            k.run(ptx.warp_barrier())
            self.score(page)
            self.weigh(page, visible)
            k.run(ptx.warp_barrier())
            self.add_values(page, visible)
        self.store(part)

    def later(self, row: Expr) -> Expr:
        """How far its token is from the first. A row past the last token repeats that one."""
        return minimum(row // self.rows.heads, self.tokens - 1)

    def elements(self) -> Iterator[tuple[Expr, Expr]]:
        for turn in self.k.unrolled(self.turns, "turn"):
            with self.k.when(turn * self.warp + self.thread < self.size):
                yield turn, turn * self.warp + self.thread

    def score(self, page: Expr) -> None:
        k, lanes = self.k, math.gcd(self.size, 4)
        together = math.gcd(self.size // lanes, 4)  # So many loads are on their way at once.
        for row in k.unrolled(self.count):
            k.store(self.scores[row], 0)
        for trip in k.serial(self.size // lanes // together, "trip"):
            for vector in k.unrolled(together):
                first = (trip * together + vector) * lanes
                keys = [
                    k.let("key", self.a.keys.level(page, self.key_head, self.thread, first + i)) for i in range(lanes)
                ]
                for row in k.unrolled(self.count):
                    k.store(self.scores[row], _dot(self.queries[row, first + iota(lanes)], keys, self.scores[row]))

    def weigh(self, page: Expr, visible: Expr) -> None:
        """Each thread keeps its own part of a norm, until the end."""
        k, a, place = self.k, self.a, (page, self.key_head, self.thread)
        for row in k.unrolled(self.count):
            is_seen = a.sees(visible + self.later(row), self.thread)
            score = k.let("score", select(is_seen, a.keys.factored(*place, self.scores[row]), -math.inf))
            peak = k.let("peak", maximum(across_warp(k, Op.MAX, score, self.warp), self.peaks[row]))
            decay, weight = k.let("decay", exp(self.peaks[row] - peak)), k.let("weight", exp(score - peak))
            k.store(self.peaks[row], peak)
            k.store(self.norms[row], fma(self.norms[row], decay, weight))
            k.store(self.weights[row, self.thread], a.values.factored(*place, weight))
            for turn in k.unrolled(self.turns):
                k.store(self.sums[row, turn], decay, Op.MUL)

    def add_values(self, page: Expr, visible: Expr) -> None:
        k = self.k

        def value(slot: Expr, turn: Expr) -> Expr:
            element = minimum(turn * self.warp + self.thread, self.size - 1)
            return k.let("value", self.a.values.level(page, self.key_head, slot, element))

        shared = maximum(minimum(visible, self.warp), 0)  # The slots that every row sees, if they start with the first.
        if self.a.window:
            shared = select(self.a.sees(visible + self.tokens - 1, lift(0)), shared, 0)
        fours = k.let("fours", shared // 4)
        for four in k.serial(fours, "four"):
            for turn in k.unrolled(self.turns):
                values = [value(four * 4 + slot, turn) for slot in range(4)]
                for row in k.unrolled(self.count):
                    k.store(
                        self.sums[row, turn], _dot(self.weights[row, four * 4 + iota(4)], values, self.sums[row, turn])
                    )
        # A zero weight would not do for a row that cannot see a value, since that may be infinite.
        for extra in k.serial(minimum(visible + self.tokens - 1, self.warp) - fours * 4, "extra"):
            for turn in k.unrolled(self.turns):
                slot = fours * 4 + extra
                own = value(slot, turn)
                for row in k.unrolled(self.count):
                    total, is_seen = self.sums[row, turn], self.a.sees(visible + self.later(row), slot)
                    k.store(total, select(is_seen, fma(self.weights[row, slot], own, total), total))

    def store(self, part: Expr) -> None:
        k, a = self.k, self.a
        for row in k.unrolled(self.count):
            norm = across_warp(k, Op.ADD, k.let("own", self.norms[row]), self.warp)
            token, head = self.token + row // self.rows.heads, self.head + row % self.rows.heads
            with k.when(row // self.rows.heads < self.tokens):
                for turn, element in self.elements():
                    if self.rows.parts == 1:
                        k.store(a.output[token, head, element], self.sums[row, turn] / norm)
                    else:
                        k.store(_partial(a, token, head, part, element), self.sums[row, turn])
                with k.when((self.thread < 2) & (lift(self.rows.parts) > 1)):
                    place = _partial(a, token, head, part, self.size + self.thread)
                    k.store(place, select(self.thread.equals(0), self.peaks[row], norm))


def _dot(vector: Expr, scalars: list[Expr], total: Expr) -> Expr:
    for lane, scalar in enumerate(scalars):
        total = fma(pick(vector, [lane]), scalar, total)
    return total
