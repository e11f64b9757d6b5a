"""Attention on a GPU, as one kernel.

A thread block's rows are some query heads of one key head, for a few tokens, and they share each key and value that it
reads. When such tasks are too few to fill the machine, as in decoding, several blocks divide the pages of each.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final

from bitlathe.backends.gpu.attention.merge import PARTS, record_length, tree_nodes
from bitlathe.backends.gpu.attention.plain import PlainTile
from bitlathe.backends.gpu.attention.tensor_cores import MmaTile
from bitlathe.backends.gpu.attention.tile import least_pages
from bitlathe.backends.gpu.attention.tiling import Tiling, choose_tiling
from bitlathe.backends.gpu.launch import MOST_BLOCKS, PARTIALS, TICKETS, Launch
from bitlathe.graph.attention import Attention
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, Size, ceil_div
from bitlathe.ir.stmt import Kernel
from bitlathe.targets.nvidia import Gpu

_BAND: Final = Size("band")  # The blocks of heads that run side by side.
_WIDEST_BAND: Final = 16  # Their keys and values should stay in the cache until their last tokens have read them.


@dataclass(frozen=True, slots=True)
class _Grid:
    """A kernel, and the extents that its grid follows from."""

    kernel: Kernel
    tiling: Tiling
    token_blocks: Expr
    head_blocks: Expr
    most_parts: Expr  # That the longest context is worth.
    node_floats: int


def attention_launch(attention: Attention, size: Callable[[Expr], int], gpu: Gpu) -> Launch:
    grid = _grid(attention, size(attention.shape[0]) > size(attention.sequences), gpu)
    tiling, head_blocks = grid.tiling, size(grid.head_blocks)
    tasks = size(grid.token_blocks) * head_blocks
    parts = max(min(gpu.multiprocessors * grid.kernel.resident // tasks, size(grid.most_parts)), 1)
    nodes = tasks * tree_nodes(parts) if parts > 1 else 0
    band = next(band for band in range(_WIDEST_BAND, 0, -1) if head_blocks % band == 0)
    tiles = {
        "block": {"token": tiling.tokens, "head": tiling.heads, "position": tiling.crews * tiling.slots},
        "blocks that share a sequence": {"page": parts},
    }
    sizes = {PARTS: parts, _BAND: band, TICKETS.shape[0]: nodes, PARTIALS.shape[0]: nodes * grid.node_floats}
    return Launch(grid.kernel, tiling.instruction.name, tiles, sizes)


@lru_cache(maxsize=64)
def _grid(attention: Attention, is_prompt: bool, gpu: Gpu) -> _Grid:
    k, heads, tiling = Builder(), attention.heads, choose_tiling(attention, is_prompt, gpu)
    blocks, across = attention.blocks(tiling.tokens), attention.shape[1] // tiling.heads
    tile = MmaTile if tiling.instruction.types else PlainTile
    for index, thread in k.grid(blocks * across * PARTS, tiling.threads):
        number, parts, band, count = (k.let("count", each, MOST_BLOCKS) for each in (index, PARTS, _BAND, blocks))
        task = k.let("task", number // parts, MOST_BLOCKS)
        row = k.let("row", task // band, MOST_BLOCKS)
        # The last tokens have the most to attend to, so they start first.
        for block in attention.block(k, k.let("block", count - 1 - row % count, MOST_BLOCKS), tiling.tokens):
            head = k.let("head", row // count * band + task % band, MOST_BLOCKS) * tiling.heads
            key_head = k.let("key_head", head // heads.group)
            tile(k, attention, block, key_head, tiling, head, thread).attend(task, k.let("part", number % parts))
    kernel = replace(k.kernel("attention"), resident=tiling.resident)
    most_parts = ceil_div(attention.longest_context, least_pages(tiling) * tiling.crews * tiling.slots)
    return _Grid(kernel, tiling, blocks, across, most_parts, tiling.rows * record_length(heads.value_size))
