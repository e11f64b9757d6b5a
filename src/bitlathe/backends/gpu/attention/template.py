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
from bitlathe.backends.gpu.attention.tile import LEAST_SHARE
from bitlathe.backends.gpu.attention.tiling import Tiling, choose_tiling
from bitlathe.backends.gpu.launch import MOST_BLOCKS, PARTIALS, TICKETS, Launch
from bitlathe.graph.attention import Attention
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, Size, ceil_div
from bitlathe.ir.stmt import Kernel
from bitlathe.targets.nvidia import Gpu

_BAND: Final = Size("band")  # The blocks of heads that run side by side.
_WIDEST_BAND: Final = 16  # Their keys and values should stay in the cache until their last tokens have read them.
_POSITIONS_PER_ROW: Final = 4  # The least for a block of its own, whose rows' states take a trip through memory.
_LONG_PART: Final = 4096  # Positions, beside which that trip costs nothing.
_MOST_WAVES: Final = 4  # Of the blocks of split tasks. It bounds the memory for their states.


@dataclass(frozen=True, slots=True)
class _Grid:
    """A kernel, and the extents that its grid follows from."""

    kernel: Kernel
    tiling: Tiling
    token_blocks: Expr
    head_blocks: Expr
    longest_context: Expr
    node_floats: int


def attention_launch(attention: Attention, size: Callable[[Expr], int], gpu: Gpu) -> Launch:
    grid = _grid(attention, size(attention.shape[0]) > size(attention.sequences), gpu)
    tiling, head_blocks = grid.tiling, size(grid.head_blocks)
    tasks = size(grid.token_blocks) * head_blocks
    parts, least = _split(tiling, size(grid.longest_context), tasks, gpu.multiprocessors * grid.kernel.resident)
    nodes = tasks * tree_nodes(parts) if parts > 1 else 0
    band = next(band for band in range(_WIDEST_BAND, 0, -1) if head_blocks % band == 0)
    tiles = {
        "block": {"token": tiling.tokens, "head": tiling.heads, "position": tiling.crews * tiling.slots},
        "blocks that share a sequence": {"page": parts},
    }
    sizes: dict[Expr, int] = {PARTS: parts, LEAST_SHARE: least, _BAND: band}
    lengths = {TICKETS.shape[0]: nodes, PARTIALS.shape[0]: nodes * grid.node_floats}
    return Launch(grid.kernel, tiling.instruction.name, tiles, sizes | lengths)


def _split(tiling: Tiling, context: int, tasks: int, wave: int) -> tuple[int, int]:
    """The most blocks for a task, and the fewest pages for a crew, if the machine holds a `wave` of blocks at once.

    A batch's contexts may be very uneven. So a long one is split even if there are tasks enough, and short ones stay
    whole.
    """
    step, filling = tiling.crews * tiling.slots, max(wave // tasks, 1)
    is_long = context > filling * _LONG_PART
    least = ceil_div(_LONG_PART if is_long else _POSITIONS_PER_ROW * tiling.rows, step)
    most = max(_MOST_WAVES * wave // tasks, 1) if is_long else filling
    return max(min(ceil_div(context, least * step), most), 1), least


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
    node_floats = tiling.rows * record_length(heads.value_size)
    return _Grid(kernel, tiling, blocks, across, attention.longest_context, node_floats)
