"""Each factor of a `dot` as a *tile*: a matrix in shared memory that only that product reads, and that is swizzled."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Final

from bitlathe.backends.gpu.dot.match import Dot, dots_in
from bitlathe.ir.affine import run_start
from bitlathe.ir.builder import array, twin
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Binary, Buffer, Expr, Load, Memory, Op, Reduce, iota, lift, round_up
from bitlathe.ir.stmt import Allocate, Block, For, LoopKind, Stmt, Store
from bitlathe.ir.walk import loads, relocated, substitute, walk, written
from bitlathe.schedule.sweeps import definition_of, outermost, sweep_of, with_blocks, with_sweeps
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu

_BANK_BYTES: Final = max(ptx.SWIZZLES)


class Uses:
    """The statements that read each buffer, and the stores that write it."""

    def __init__(self, body: Block) -> None:
        self.readers, self.writers = defaultdict[Buffer, list[Stmt]](list), defaultdict[Buffer, list[Store]](list)
        self._sweeps = {buffer: sweep for sweep in outermost(body, LoopKind.BLOCK) for buffer in written(sweep)}
        for stmt in (node for node in walk(*body) if isinstance(node, Stmt)):
            read = [child for child in stmt.children if isinstance(child, Expr)]
            if isinstance(stmt, Store):
                self.writers[stmt.place.buffer].append(stmt)
                read = read if stmt.combine else [stmt.value, *stmt.place.children]
            for load in loads(*read):
                self.readers[load.buffer].append(stmt)

    def fill_of(self, buffer: Buffer) -> For | None:
        """The store to a block that alone writes a buffer, if there is one."""
        return self._sweeps.get(buffer) if len(self.writers[buffer]) == 1 else None

    def is_own_tile(self, factor: Expr, axis: Expr, extents: Collection[Expr], k: Expr) -> bool:
        """Whether a factor is the whole of a block that nothing else reads."""
        if not isinstance(factor, Load) or factor.mask is not None or factor.buffer.memory is not Memory.SCRATCH:
            return False
        is_whole = [*zip(factor.indices, factor.buffer.shape, strict=True)] in (
            [*zip((axis, k), extents, strict=True)][::step] for step in (1, -1)
        )
        return is_whole and len(self.readers[factor.buffer]) == 1


def accumulate_in_place(body: Block, gpu: Gpu) -> Block:
    """`product = dot(a, b)` and `total = start + product` as one store, so that the sums take their registers once."""
    dots, uses = dots_in(body, gpu), Uses(body)

    def merged(first: For, second: Stmt) -> For | None:
        if not (isinstance(second, For) and second.kind is LoopKind.BLOCK):
            return None
        product, user = definition_of(first), definition_of(second)
        is_private = product.output.memory is Memory.SCRATCH and len(uses.readers[product.output]) == 1
        if not (is_private and isinstance(product.value, Reduce) and product.shape == user.shape) or user.reduces:
            return None
        place, total = product.at(*user.axes)
        terms = user.value.children if isinstance(user.value, Binary) and user.value.op is Op.ADD else ()
        others = [term for term in terms if place not in loads(term)]
        if place not in terms or len(others) != 1 or place.mask is not None:
            return None
        return sweep_of(replace(user, value=others[0] + total), first.source)

    def in_block(block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            last = next((each for each in reversed(result) if not isinstance(each, Allocate)), None)
            if isinstance(last, For) and last in dots and (both := merged(last, stmt)):
                result.remove(last)
                stmt = both
            result.append(stmt)
        return tuple(result)

    return with_blocks(body, in_block)


def factors_as_tiles(body: Block, gpu: Gpu) -> Block:
    """A tile's last axis is the one along which its source is contiguous. Of 8-bit factors, it is always the sum's."""
    dots, uses = dots_in(body, gpu), Uses(body)
    body = with_sweeps(body, lambda sweep: _with_copies(sweep, dots[sweep], uses) if sweep in dots else (sweep,))
    uses, tiles, turned = Uses(body), dict[Buffer, Buffer](), set[Buffer]()
    for dot in dots_in(body, gpu).values():
        for factor in dot.factors:
            assert isinstance(factor, Load)
            tile, fill = factor.buffer, uses.fill_of(factor.buffer)
            if (factor.indices[0] is dot.k) if tile.dtype.bits == 8 else (fill and _reads_down(definition_of(fill))):
                turned.add(tile)
            tiles[tile] = replace(tile, shape=tile.shape[:: -1 if tile in turned else 1], memory=Memory.SHARED)

    def along_rows(sweep: For) -> Block:
        fill = definition_of(sweep)
        return (sweep_of(transposed(fill), sweep.source) if fill.output in turned and _reads_down(fill) else sweep,)

    return relocated(with_sweeps(body, along_rows), tiles, lambda at: at.indices[:: -1 if at.buffer in turned else 1])


def transposed(fill: Compute) -> Compute:
    """The same stores, with the two loops in the other order."""
    return replace(fill, axes=fill.axes[::-1], shape=fill.shape[::-1])


def _with_copies(sweep: For, dot: Dot, uses: Uses) -> Block:
    definition, before = definition_of(sweep), list[Stmt]()
    for factor, axis, extent in zip(dot.factors, dot.axes, definition.shape, strict=True):
        if not uses.is_own_tile(factor, axis, shape := (extent, lift(dot.depth)), dot.k):
            tile, axes = array("factor", factor.dtype, *shape, memory=Memory.SCRATCH), (twin(axis), twin(dot.k))
            copy = Compute(axes, shape, tile[axes], substitute(factor, {axis: axes[0], dot.k: axes[1]}))
            before += Allocate(tile, sweep.source), sweep_of(copy, sweep.source)
            definition = replace(definition, value=substitute(definition.value, {factor: tile[axis, dot.k]}))
    return *before, sweep_of(definition, sweep.source)


def _reads_down(fill: Compute) -> bool:
    """Whether a tile is filled from global memory that is contiguous along its first axis."""
    sources = [load for load in loads(fill.value) if load.indices]
    if fill.place.indices != fill.axes or any(load.buffer.memory is not Memory.GLOBAL for load in sources):
        return False
    offsets = (substitute(load.buffer.offset(load.indices), {fill.axes[0]: iota(2)}) for load in sources[:1])
    return any(offset.lanes > 1 and run_start(offset) is not None for offset in offsets)


def swizzle_bytes(tile: Buffer) -> int:
    """The width of the slabs that a tile is cut into. Each holds that part of every row, in turn."""
    return math.gcd(tile.extents[-1] * tile.dtype.nbytes, _BANK_BYTES)


def swizzled(body: Block, tiles: Collection[Buffer]) -> Block:
    """With each tile laid out as `wgmma` reads it, in which any 8 rows of 16 bytes lie in different banks."""

    def flat(tile: Buffer) -> Buffer:
        length = round_up(math.prod(tile.extents[-2:]), ptx.TILE_ALIGNMENT // tile.dtype.nbytes)
        return replace(tile, shape=(*tile.shape[:-2], lift(length)))

    def place(access: Load) -> tuple[Expr, ...]:
        (*stage, row, column), nbytes = access.indices, swizzle_bytes(tile := access.buffer)
        width, piece = nbytes // tile.dtype.nbytes, ptx.COPY_BYTES // tile.dtype.nbytes
        moved = column % width // piece ^ row // (_BANK_BYTES // nbytes) % (width // piece)
        return *stage, (column // width * tile.shape[-2] + row) * width + moved * piece + column % piece

    return relocated(body, {tile: flat(tile) for tile in tiles}, place)
