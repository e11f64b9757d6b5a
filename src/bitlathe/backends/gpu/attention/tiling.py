"""How a thread block divides its rows, columns and pages among its warps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final

from bitlathe.backends.cpu.cost import divisors
from bitlathe.backends.gpu.activations import tensor_cores_for
from bitlathe.backends.gpu.attention.stages import Staging
from bitlathe.formats.names import parse_format
from bitlathe.graph.attention import Attention, QueryBlock
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Var, ceil_div, round_up
from bitlathe.ir.types import f32
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import RESERVED_SHARED_BYTES, Gpu, WarpInstruction

_WARPS: Final = 4  # Of a block.
_RESIDENT: Final = 2  # Blocks on a multiprocessor. Each thread may then have all the registers that it can name.
_MMA_ACCUMULATORS: Final = 128  # In a thread's registers.
_FMA_ACCUMULATORS: Final = 64
_MOST_MMA_ROWS: Final = 32  # Of a warp. They share each key and value that it reads from shared memory.
_MOST_FMA_ROWS: Final = 16


@dataclass(frozen=True, slots=True)
class Tiling:
    """A block's rows are some query heads of one key head, for some tokens.

    A *crew* is the warps that share each page, and divide the rows and the values' columns. If one warp can hold them
    all, as in decoding, a block has several crews of one warp, and those divide the pages.
    """

    gpu: Gpu
    instruction: WarpInstruction
    heads: int
    tokens: int
    slots: int  # Of a page, as the crews take them.
    crews: int
    row_warps: int
    column_warps: int
    warp_rows: int
    warp_columns: int
    queries: Staging
    keys: Staging
    values: Staging | None  # None if they are read from the keys' stage. There are then two of those.

    @property
    def rows(self) -> int:
        return self.heads * self.tokens

    @property
    def crew_threads(self) -> int:
        return self.row_warps * self.column_warps * self.gpu.warp

    @property
    def threads(self) -> int:
        return self.crews * self.crew_threads

    @property
    def shared_record(self) -> int:
        """The length of a row of a crew's accumulators in shared memory. Neighbours start in different banks."""
        return round_up(self.warp_columns, self.gpu.bank_row // f32.nbytes) + 8

    @property
    def resident(self) -> int:
        """The blocks that a multiprocessor holds at once."""
        arrays = [
            self.rows * self.queries.row_bytes,
            *(self.crews * self.slots * staging.row_bytes for staging in (self.keys, self.values or self.keys)),
            (self.crews > 1) * self.crews * self.rows * (self.shared_record + 2) * f32.nbytes,
            (not self.instruction.types) * _WARPS * self.warp_rows * self.slots * f32.nbytes,  # The weights.
            1,  # The ticket.
        ]
        nbytes = sum(round_up(each, ptx.TILE_ALIGNMENT) for each in arrays) + RESERVED_SHARED_BYTES
        return min(self.gpu.capacity(0) // nbytes, _RESIDENT)


def choose_tiling(attention: Attention, is_prompt: bool, gpu: Gpu) -> Tiling:
    """The largest tiling among those that let a multiprocessor hold the most blocks."""
    heads, dtype = attention.heads, attention.operand_type
    is_whole = dtype and not any(size * dtype.nbytes % ptx.COPY_BYTES for size in (heads.size, heads.value_size))
    mma = tensor_cores_for(parse_format(str(dtype)).element, gpu) if is_whole else None
    tilings = (tiling for each in filter(None, (mma, gpu.fma)) for tiling in _tilings(attention, each, is_prompt, gpu))
    fitting = [tiling for tiling in tilings if tiling.resident]
    return max(fitting, key=lambda t: (t.instruction is mma, t.threads, t.resident))


def _tilings(attention: Attention, instruction: WarpInstruction, is_prompt: bool, gpu: Gpu) -> Iterator[Tiling]:
    """From the largest to the smallest."""
    heads, is_mma = attention.heads, bool(instruction.types)
    if is_mma:
        unit, depth, least_slots, most_slots = instruction.rows, instruction.depth, instruction.depth, heads.page_size
        accumulators, most_rows = _MMA_ACCUMULATORS * gpu.warp, _MOST_MMA_ROWS
    else:  # A thread takes one slot, and shared memory serves so many threads together.
        unit, depth, least_slots, most_slots = 1, 1, gpu.bank_row // ptx.COPY_BYTES, min(heads.page_size, gpu.warp)
        accumulators, most_rows = _FMA_ACCUMULATORS * gpu.warp, _MOST_FMA_ROWS
    column_warps = min(n for n in divisors(_WARPS) if heads.value_size * unit <= n * accumulators or n == _WARPS)
    columns = round_up(ceil_div(heads.value_size, column_warps), depth)
    stagings = _stagings(attention, instruction, round_up(heads.size, depth), columns * column_warps)
    most_rows = max(min(accumulators // columns, most_rows) // unit, 1) * unit
    for limit in (n for n in range(most_rows, 0, -unit) if n == most_rows or n.bit_count() == 1):
        row_warps = _WARPS // column_warps
        together = max(divisor for divisor in divisors(heads.group) if divisor <= row_warps * limit)
        tokens = row_warps * limit // together if is_prompt else 1
        row_warps = min(n for n in divisors(row_warps) if together * tokens <= n * limit)
        rows = round_up(ceil_div(together * tokens, row_warps), unit)
        whole = Tiling(gpu, instruction, together, tokens, 0, 1, row_warps, column_warps, rows, columns, *stagings)
        for crews in divisors(_WARPS if whole.threads == gpu.warp else 1)[::-1]:
            for slots in divisors(most_slots // least_slots)[::-1]:
                yield replace(whole, crews=crews, slots=slots * least_slots)


def _stagings(
    attention: Attention, instruction: WarpInstruction, depth: int, columns: int
) -> tuple[Staging, Staging, Staging | None]:
    """Of the queries, the keys and the values. Any page has the form of all."""
    heads, dtype, anywhere = attention.heads, instruction.weights.element, Var("anywhere")
    page = attention.page(Builder(), QueryBlock(anywhere, anywhere, anywhere, None, anywhere), anywhere, Var("index"))
    slots, decodes = heads.page_size, not instruction.types
    width = max(depth, columns) if heads.is_latent else depth
    return (
        Staging.of(lambda token, i: attention.query(token, anywhere, i), slots, heads.size, depth, dtype),
        Staging.of(lambda slot, i: page.keys(i, slot), slots, heads.size, width, dtype, decodes),
        None if heads.is_latent else Staging.of(page.values, slots, heads.value_size, columns, dtype, decodes),
    )
