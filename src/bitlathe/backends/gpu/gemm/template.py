"""A contraction's launch: the solver's tiling, in the pipeline that it chose."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from bitlathe.backends.gpu.gemm.cost import Tiling, WorkPartition, solve
from bitlathe.backends.gpu.gemm.finish import partials_per_block
from bitlathe.backends.gpu.gemm.mma_pipeline import mma_pipeline
from bitlathe.backends.gpu.gemm.product import SHARE, Product, Work
from bitlathe.backends.gpu.gemm.wgmma_pipeline import ROWS_MAP, wgmma_pipeline
from bitlathe.backends.gpu.launch import MOST_BLOCKS, PARTIALS, TICKETS, Boxes, Launch
from bitlathe.decode.operands import EncodedOperand
from bitlathe.errors import ShapeError
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, ceil_div, round_up
from bitlathe.ir.stmt import Kernel


def product_launch(product: Product, size: Callable[[Expr], int]) -> Launch:
    """Unless it is grouped, a product has one launch for all numbers of rows that fill the same tiles."""
    rows = size(product.view.rows.size)
    if product.view.ragged:
        tiling, partition = solve(product.problem(size), product.gpu)
        partition = over_all_runs(partition, product, tiling, size(product.view.batch.size), rows)
        return contraction(product, rows, tiling, partition)
    power = 1 << (rows - 1).bit_length()
    return _dense_launch(product, min(round_up(rows, _dense_launch(product, power).tiles["step"]["m"]), power))


@lru_cache(maxsize=1024)
def _dense_launch(product: Product, rows: int) -> Launch:
    return contraction(product, rows, *solve(product.problem(lambda _: rows), product.gpu))


def over_all_runs(partition: WorkPartition, product: Product, tiling: Tiling, runs: int, rows: int) -> WorkPartition:
    """A grouped product's partition, with tiles for so many runs of so many rows.

    Most of a run's lower tiles are empty, so a block that takes whole tiles takes all those of its strips.
    """
    down = ceil_div(rows, tiling.rows)
    tiles = runs * ceil_div(product.strips, tiling.warps) * down
    return replace(partition, tiles=tiles, share=partition.share * (1 if partition.splits_tiles else down))


def contraction(product: Product, rows: int, tiling: Tiling, partition: WorkPartition) -> Launch:
    if max(partition.blocks * partition.share + partition.steps, rows + tiling.rows) >= MOST_BLOCKS:
        raise ShapeError("this product is too large for one launch. Take its rows in parts.")
    blocks, x, strip = partition.blocks * partition.splits_tiles, product.view.x, product.gpu.fma.rows
    partials = blocks * partials_per_block(tiling, product.gpu)
    sizes = {SHARE: partition.share, PARTIALS.shape[0]: partials, TICKETS.shape[0]: blocks}
    maps = (
        {ROWS_MAP: Boxes(x.activations.values, tiling.rows)}
        if isinstance(x, EncodedOperand) and tiling.by_warp_groups
        else {}
    )
    tiles = {
        "warp": {"m": tiling.rows, "n": strip},
        "step": {"m": tiling.rows, "n": tiling.warps * strip, "k": tiling.depth},
    }
    name = f"wg{product.instruction.name}" if tiling.by_warp_groups else product.instruction.name
    return Launch(_kernel(product, tiling), name, tiles, sizes, maps)


@lru_cache(maxsize=256)
def _kernel(product: Product, tiling: Tiling) -> Kernel:
    work = Work(Builder(), product, tiling)
    for block, thread in work.k.grid(work.blocks, tiling.threads):
        (wgmma_pipeline if tiling.by_warp_groups else mma_pipeline)(work, block, thread)
    return replace(work.k.kernel("contraction"), resident=tiling.resident)
