"""Flash attention on tensor cores, for prompts.

A block's rows are the query heads of one key head for some tokens, 16 to a warp. Its warps share each page of keys and
values through shared memory, and the next page is copied meanwhile. The scores come out of `mma` in the very layout in
which the next `mma` takes its weights, so they never leave the registers.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final

import numpy as np

from bitlathe.backends.gpu.activations import tensor_cores_for
from bitlathe.backends.gpu.launch import MOST_BLOCKS
from bitlathe.backends.gpu.loops import across_warp
from bitlathe.graph.attention import PagedAttention
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Op, ceil_div, iota, join, maximum, minimum, pick, select
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, u32
from bitlathe.ir.walk import applied
from bitlathe.schedule.loops import shared_out
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu, WarpInstruction

ROWS: Final = 64
_LARGEST_HEAD: Final = 128  # The queries and sums of a larger one would not fit the registers.
_PIECE: Final = 8  # Elements in 16 bytes. Each row in shared memory has one spare, so that 8 rows use all the banks.
_BY_ROW: Final = (0, 0, 1, 1)  # A thread has two sums of its first row, and then two of its second.


def instruction_for(attention: PagedAttention, gpu: Gpu) -> WarpInstruction | None:
    heads = attention.heads
    fits = heads.dtype.bits == 16 and heads.size % 16 == 0 and heads.size <= _LARGEST_HEAD and heads.group <= ROWS
    return tensor_cores_for(attention.keys.format.element, gpu) if attention.may_round and fits else None


@lru_cache(maxsize=64)
def tensor_attention(attention: PagedAttention, instruction: WarpInstruction) -> Kernel:
    k, key_heads, length = Builder(), attention.key_heads, ROWS // attention.heads.group
    blocks = attention.batch.blocks(attention.output.shape[0], length)
    for block, thread in k.grid(blocks * key_heads, ROWS // instruction.rows * instruction.warp):
        number = k.let("number", block, MOST_BLOCKS)
        # The last tokens have the most to attend to, so they start first.
        for found in attention.batch.block(k, k.let("block", blocks - 1 - number // key_heads), length):
            _Block(k, attention, instruction, thread, k.let("key_head", number % key_heads), *found).attend()
    return replace(k.kernel("attention"), resident=2)


@dataclass
class _Block:
    k: Builder
    a: PagedAttention
    instruction: WarpInstruction
    thread: Expr
    key_head: Expr
    sequence: Expr
    token: Expr
    position: Expr
    tokens: Expr

    def __post_init__(self) -> None:
        k, self.size, self.group, dtype = self.k, self.a.heads.size, self.a.heads.group, self.a.heads.dtype
        self.warp = self.instruction.warp
        self.lane, self.pair = self.thread % self.warp, self.thread % 4 * 2
        self.rows = [self.thread // self.warp * 16 + self.lane // 4 + half for half in (0, 8)]
        self.keys = k.shared("keys", dtype, 2, self.size, self.warp + _PIECE)
        self.values = k.shared("values", dtype, 2, self.warp, self.size + _PIECE)
        self.queries = k.registers("queries", u32.vector(4), self.size // 16)
        self.scores = k.registers("scores", f32.vector(4), self.warp // 8)
        self.sums = k.registers("sums", f32.vector(4), self.size // 8)
        self.peaks, self.norms = (k.registers(name, f32.vector(2))[()] for name in ("peaks", "norms"))

    def attend(self) -> None:
        k, a = self.k, self.a
        pages = k.let("pages", ceil_div(self.position + self.tokens, self.warp))
        first = k.let("first", a.first_seen(self.position) // self.warp)
        self.fetch(first)
        for step in k.unrolled(self.size // 16):
            columns = [step * 16 + half + self.pair + iota(2) for half in (0, 8)]
            parts = [
                applied(a.value, a.axes, (*self.point(row), at)).broadcast(2) for at in columns for row in self.rows
            ]
            k.store(self.queries[step], self.words(parts))
        for tile in k.unrolled(self.size // 8):
            k.store(self.sums[tile], 0)
        k.store(self.peaks, float(np.finfo(np.float32).min))
        k.store(self.norms, 0)
        for trip in k.serial(pages - first, "page"):
            index = first + trip
            k.run(ptx.wait_for_copies(0))
            k.run(ptx.block_barrier())
            with k.when(index + 1 < pages):
                self.fetch(index + 1)
            self.score(index % 2)
            self.weigh(self.position + 1 - index * self.warp)
            for step in k.unrolled(self.warp // 16):
                weights = k.let("weights", self.words([self.scores[2 * step], self.scores[2 * step + 1]]))
                self.multiply(self.sums, weights, self.values, index % 2, step)
        self.store()

    def point(self, row: Expr) -> tuple[Expr, Expr]:
        """Its token and its head. A row past the last token repeats that one."""
        return self.token + minimum(row // self.group, self.tokens - 1), self.key_head * self.group + row % self.group

    def words(self, parts: list[Expr]) -> Expr:
        return join(parts).cast(self.a.heads.dtype).bitcast(u32)

    def fetch(self, index: Expr) -> None:
        """A value that no row sees may be anything, which a zero weight would not cancel, so it becomes zero."""
        k, a, pieces = self.k, self.a, self.size * self.warp // _PIECE
        page = k.let("page", a.batch.block_table[self.sequence, index])
        for place in shared_out(k, pieces, self.thread, ROWS // self.instruction.rows * self.warp):
            element, slot = place * _PIECE // self.warp, place * _PIECE % self.warp
            source = a.keys.code(page, self.key_head, slot, element)
            k.run(ptx.copy_16_bytes(self.keys[index % 2, element, slot], source))
            slot, element = place * _PIECE // self.size, place * _PIECE % self.size
            source = a.values.code(page, self.key_head, slot, element)
            exists = index * self.warp + slot < self.position + self.tokens
            exists = exists & (index * self.warp + slot >= a.first_seen(self.position)) if a.window else exists
            k.run(ptx.copy_16_bytes(self.values[index % 2, slot, element], source, exists))
        k.run(ptx.commit_copies())

    def multiply(self, sums: Buffer, left: Expr, right: Buffer, stage: Expr, step: Expr) -> None:
        """One step of 16 rows of `right`."""
        k, instruction = self.k, self.instruction
        for pair in k.unrolled(sums.extents[0] // 2):
            row = right[stage, step * 16 + self.lane % 16, pair * 16 + self.lane // 16 * _PIECE]
            words = k.let("right", ptx.load_matrices(row, 4, transposed=True))
            for half in range(2):
                total, own = sums[2 * pair + half], pick(words, (2 * half, 2 * half + 1))
                k.store(total, ptx.mma(instruction.depth, instruction.types, total, left, own))

    def score(self, stage: Expr) -> None:
        for tile in self.k.unrolled(self.warp // 8):
            self.k.store(self.scores[tile], 0)
        for step in self.k.unrolled(self.size // 16):
            self.multiply(self.scores, self.queries[step], self.keys, stage, step)

    def weigh(self, visible: Expr) -> None:
        """Four threads share a row. Each keeps its own part of the norm, until the end."""
        k = self.k
        later = minimum((self.rows[0] + iota(4) // 2 * 8) // self.group, self.tokens - 1)
        highest = k.variable("highest", pick(self.peaks, _BY_ROW))
        for tile in k.unrolled(self.warp // 8):
            is_seen = self.a.sees(visible, tile * 8 + self.pair + iota(4) % 2 - later)
            k.store(self.scores[tile], select(is_seen, self.scores[tile], -math.inf))
            k.store(highest, self.scores[tile], Op.MAX)
        peaks = across_warp(k, Op.MAX, k.let("own", maximum(*_columns(highest))), threads=4)
        decays = k.let("decays", ptx.quick_exp(self.peaks - peaks))
        k.store(self.peaks, peaks)
        k.store(self.norms, decays, Op.MUL)
        for tile in k.unrolled(self.warp // 8):
            k.store(self.scores[tile], ptx.quick_exp(self.scores[tile] - pick(peaks, _BY_ROW)))
            k.store(self.norms, sum(_columns(self.scores[tile]), self.norms))
        for tile in k.unrolled(self.size // 8):
            k.store(self.sums[tile], pick(decays, _BY_ROW), Op.MUL)

    def store(self) -> None:
        k = self.k
        inverses = k.let("inverses", 1 / across_warp(k, Op.ADD, k.let("own", self.norms), threads=4))
        for half, row in enumerate(self.rows):
            with k.when(row // self.group < self.tokens):
                for tile in k.unrolled(self.size // 8):
                    value = pick(self.sums[tile], (2 * half, 2 * half + 1)) * pick(inverses, [half])
                    k.store(self.a.output[*self.point(row), tile * 8 + self.pair + iota(2)], value)


def _columns(sums: Expr) -> tuple[Expr, Expr]:
    """A thread's first and second, each for both its rows."""
    return pick(sums, (0, 2)), pick(sums, (1, 3))
