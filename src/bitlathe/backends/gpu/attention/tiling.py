"""How a thread block divides its rows, columns and pages among its warps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final

from bitlathe.backends.attention import divisors
from bitlathe.backends.gpu.activations import tensor_cores_for
from bitlathe.backends.gpu.attention.stages import Staging
from bitlathe.errors import ShapeError
from bitlathe.formats.names import parse_format
from bitlathe.graph.attention import Attention, QueryBlock
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Interval, Var, ceil_div, round_up
from bitlathe.ir.types import f32, i64
from bitlathe.ir.walk import loads
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import RESERVED_SHARED_BYTES, Gpu, WarpInstruction

_WARPS: Final = 4  # Of a block.
_RESIDENT: Final = 2  # Blocks on a multiprocessor. Each thread may then have all the registers that it can name.
_ACCUMULATORS: Final = 64  # In a thread's registers.
_MOST_SCORES: Final = 32  # Beside them.
_MOST_MMA_ROWS: Final = 32  # Of a warp. They share each key and value that it reads from shared memory.
_MOST_FMA_ROWS: Final = 8
_ANY: Final = Var("any", i64, Interval(0))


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
    if not fitting:
        raise ShapeError(
            f"attention with keys of {heads.size} elements and values of {heads.value_size} does not fit the shared "
            f"memory of {gpu.architecture}. Use a narrower format for the cache, or a CPU."
        )
    return max(fitting, key=lambda t: (t.instruction is mma, t.threads, t.resident))


def _tilings(attention: Attention, instruction: WarpInstruction, is_prompt: bool, gpu: Gpu) -> Iterator[Tiling]:
    """An instruction's tilings, from the largest to the smallest."""
    heads, accumulators = attention.heads, _ACCUMULATORS * gpu.warp
    queries, keys, values = _stagings(attention, instruction)
    if instruction.types:
        unit, depth, least_slots, most_slots = instruction.rows, instruction.depth, instruction.depth, heads.page_size
        has_bias = loads(attention.score(Var("product", f32), _ANY, _ANY, _ANY))
        if keys.source and values.source and not has_bias:  # Nothing else passes through the registers.
            accumulators *= 2
    else:  # A thread takes one slot, and the banks serve so many threads together.
        unit, depth, least_slots, most_slots = 1, 1, gpu.bank_row // ptx.COPY_BYTES, min(heads.page_size, gpu.warp)
    column_warps = min(n for n in divisors(_WARPS) if heads.value_size * unit <= n * accumulators or n == _WARPS)
    columns, length = round_up(ceil_div(heads.value_size, column_warps), depth), round_up(heads.size, depth)
    queries, values = replace(queries, width=length), replace(values, width=columns * column_warps)
    keys = replace(keys, width=max(length, values.width) if heads.is_latent else length)
    stagings = queries, keys, None if heads.is_latent else values
    most_rows = min(accumulators // columns, _MOST_MMA_ROWS if instruction.types else _MOST_FMA_ROWS)
    for limit in (unit << doublings for doublings in reversed(range(max(most_rows // unit, 1).bit_length()))):
        together = max(divisor for divisor in divisors(heads.group) if divisor <= _WARPS // column_warps * limit)
        tokens = _WARPS // column_warps * limit // together if is_prompt else 1
        row_warps = min(n for n in divisors(_WARPS) if together * tokens <= n * limit)
        rows = round_up(ceil_div(together * tokens, row_warps), unit)
        whole = Tiling(gpu, instruction, together, tokens, 0, 1, row_warps, column_warps, rows, columns, *stagings)
        for crews in reversed(divisors(_WARPS if whole.threads == gpu.warp else 1)):
            for slots in reversed(divisors(most_slots)):
                if slots >= least_slots and rows * slots <= _MOST_SCORES * gpu.warp:
                    yield replace(whole, crews=crews, slots=slots)


def _stagings(attention: Attention, instruction: WarpInstruction) -> tuple[Staging, Staging, Staging]:
    """How the queries, the keys and the values are staged. One page stands for all, since they have one form."""
    heads, dtype, decodes = attention.heads, instruction.weights.element, not instruction.types
    page = attention.page(Builder(), QueryBlock(_ANY, _ANY, _ANY, None, _ANY), _ANY, _ANY)
    return (
        Staging.of(lambda token, element: attention.query(token, _ANY, element), heads.size, dtype),
        Staging.of(page.key_rows, heads.size, dtype, decodes),
        Staging.of(page.values, heads.value_size, dtype, decodes),
    )
