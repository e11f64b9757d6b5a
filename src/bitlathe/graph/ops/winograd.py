"""Convolution by 3 x 3, and its weight's gradient, by Winograd's F(2 x 2, 3 x 3): 16 multiplications in place of 36.

    y = Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A        for each tile of 2 x 2 results

A task transforms a block of tiles into its cache, and takes a product there for each of the 16 points. Each result
still depends on its own window alone. Images have their channels last, and x is padded already.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce as fold
from itertools import product
from typing import Final

from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Index, Op, ceil_div, lift, maximum, minimum, select, static, unflatten
from bitlathe.ir.functions import where
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import LoopKind
from bitlathe.ir.types import f32

_B: Final = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)  # Transposed, as is the next.
_A: Final = (1, 1, 1, 0), (0, 1, -1, -1)
_BLOCK: Final = 36  # Tiles, which are a product's rows.
_SUMMED_BLOCK: Final = 96  # Tiles, which are the steps of its sum.
_BLOCKS_PER_PART: Final = 8  # So many repay a task for keeping sums of its own.
_MOST_PARTS: Final = 16  # Each part has a copy of the sums.


class _Tiles:
    """The tiles of a padded input, in a kernel that is being written."""

    def __init__(self, x: Buffer) -> None:
        self.k, self.x = Builder(), x
        self.height, self.width = simplify((x.shape[1] - 2, x.shape[2] - 2))
        self.shape = x.shape[0], ceil_div(self.height, 2), ceil_div(self.width, 2)
        self.count = simplify(self.shape[0] * self.shape[1] * self.shape[2])

    def corner(self, tile: Expr) -> tuple[Expr, Expr, Expr]:
        """A tile's image, top row and left column. A tile past the last repeats the last."""
        item, row, column = (self.k.let("tile", at) for at in unflatten(minimum(tile, self.count - 1), self.shape))
        return item, 2 * row, 2 * column

    def along(self, *extents: Index) -> Iterator[tuple[Expr, ...]]:
        return self.k.box([*map(lift, extents)], LoopKind.BLOCK)

    def transform(self, into: Buffer, slot: Expr, corner: Sequence[Expr], rows: Sequence[int]) -> None:
        """Some rows of Bᵀ x B. Past the edge of an odd image, a pixel meets only results that do not exist."""
        (item, top, left), k = corner, self.k
        downs = [k.let("row", minimum(top + at, self.height + 1)) for at in range(4)]
        acrosses = [k.let("column", minimum(left + at, self.width + 1)) for at in range(4)]
        for point, (i, j) in enumerate(product(rows, range(4))):
            for (c,) in self.along(self.x.shape[3]):
                k.store(
                    into[point, slot, c],
                    _mixed(_B[i], _B[j], [[self.x[item, r, s, c] for s in acrosses] for r in downs]),
                )


def convolution(g: Graph, x: Buffer, w: Buffer) -> Buffer:
    """`w` is [filters, channels, 3, 3]."""
    tiles, (filters, channels, _, _) = _Tiles(x), w.extents
    k, y = tiles.k, array("convolved", f32, x.shape[0], tiles.height, tiles.width, filters)

    def spread(at: Expr, tap: Callable[[int], Expr]) -> Expr:
        """A row of G times three taps."""
        middle = (tap(0) + tap(2) + select(at.equals(1), tap(1), -tap(1))) * 0.5
        return select(at.equals(0), tap(0), select(at.equals(3), tap(2), middle))

    def multiply(point: Expr, tile: Expr, f: Expr) -> Expr:
        return reduce(Op.ADD, channels, lambda c: inputs[point, tile, c] * weights[point // 4, point % 4, c, f])

    wide = g.compute(w.name, (3, 4, channels, filters), lambda r, j, c, f: spread(j, lambda s: w[f, c, r, s]))
    weights = g.compute(w.name, (4, 4, channels, filters), lambda i, j, c, f: spread(i, lambda r: wide[r, j, c, f]))
    for task in k.parallel(ceil_div(tiles.count, _BLOCK)):
        inputs = k.scratch("inputs", f32, 16, _BLOCK + 1, channels)  # A spare row keeps the 16 in different sets.
        products = k.scratch("products", f32, 16, _BLOCK + 1, filters)
        for tile in k.serial(_BLOCK, "tile"):
            tiles.transform(inputs, tile, tiles.corner(task * _BLOCK + tile), range(4))
        for point in k.serial(16, "point"):
            for at in tiles.along(_BLOCK, filters):
                k.store(products[point, *at], multiply(point, *at))
        for tile in k.serial(minimum(tiles.count - task * _BLOCK, _BLOCK), "tile"):
            item, top, left = tiles.corner(task * _BLOCK + tile)
            for i, j in product(range(2), repeat=2):
                with k.when((top + i < tiles.height) & (left + j < tiles.width)):
                    for (f,) in tiles.along(filters):
                        own = [[products[4 * r + s, tile, f] for s in range(4)] for r in range(4)]
                        k.store(y[item, top + i, left + j, f], _mixed(_A[i], _A[j], own))
    return g.create(KernelCall("winograd", k.block(), is_laid_out=True))


def filter_gradient(g: Graph, x: Buffer, slopes: Buffer, margin: int) -> Buffer:
    """Gᵀ [the sum over tiles of (Bᵀ x B) ⊙ (A slopes Aᵀ)] G, as [3, 3, channels, filters].

    `slopes` has a `margin` to skip. A task takes one row of the points, for a part of the tiles that does not depend on
    the threads.
    """
    tiles, channels, filters = _Tiles(x), static(x.shape[3]), static(slopes.shape[3])
    k, blocks, a = tiles.k, ceil_div(tiles.count, _SUMMED_BLOCK), [*zip(*_A, strict=True)]
    parts = simplify(minimum(maximum(blocks // _BLOCKS_PER_PART, 1), _MOST_PARTS))
    sums = array("sums", f32, parts, 4, 4, channels, filters)

    def transform(slot: Expr, tile: Expr, i: int) -> None:
        item, top, left = corner = tiles.corner(tile)
        tiles.transform(inputs, slot, corner, [i])

        def slope(r: int, s: int, f: Expr) -> Expr:
            exists = simplify((tile < tiles.count) & (top + r < tiles.height) & (left + s < tiles.width))
            return where(exists, slopes[item, top + r + margin, left + s + margin, f])

        for j in range(4):
            for (f,) in tiles.along(filters):
                k.store(outputs[j, slot, f], _mixed(a[i], a[j], [[slope(r, s, f) for s in range(2)] for r in range(2)]))

    def multiply(j: Expr, c: Expr, f: Expr) -> Expr:
        return reduce(Op.ADD, _SUMMED_BLOCK, lambda tile: inputs[j, tile, c] * outputs[j, tile, f])

    def gathered(at: Expr, point: Callable[[int], Expr]) -> Expr:
        """A column of G times four points."""
        ends = select(at.equals(0), point(0), select(at.equals(2), point(3), 0))
        return (point(1) + select(at.equals(1), -point(2), point(2))) * 0.5 + ends

    for task in k.parallel(parts * 4):
        part, row = k.let("part", task // 4), k.let("row", task % 4)
        inputs = k.scratch("inputs", f32, 4, _SUMMED_BLOCK, channels + 16)  # So that its rows fall in different sets.
        outputs, first = (
            k.scratch("outputs", f32, 4, _SUMMED_BLOCK, filters + 16),
            k.let("first", part * blocks // parts),
        )
        for at in tiles.along(4, channels, filters):
            k.store(sums[part, row, *at], 0)
        for block in k.serial((part + 1) * blocks // parts - first, "block"):
            for i in range(4):
                with k.when(row.equals(i)):
                    for slot in k.serial(_SUMMED_BLOCK, "tile"):
                        transform(slot, k.let("tile", (first + block) * _SUMMED_BLOCK + slot), i)
            for j in k.serial(4, "point"):
                for at in tiles.along(channels, filters):
                    k.store(sums[part, row, j, *at], multiply(j, *at), Op.ADD)
    g.create(KernelCall("winograd", k.block(), is_laid_out=True))
    total = g.compute("sums", sums.shape[1:], lambda *at: reduce(Op.ADD, parts, lambda part: sums[part, *at]))
    wide = g.compute("sums", (3, 4, channels, filters), lambda r, j, c, f: gathered(r, lambda i: total[i, j, c, f]))
    return g.compute("sums", (3, 3, channels, filters), lambda r, s, c, f: gathered(s, lambda j: wide[r, j, c, f]))


def _mixed(down: Sequence[int], across: Sequence[int], matrix: Sequence[Sequence[Expr]]) -> Expr:
    """The product of a row of signs, a matrix and a column of signs."""

    def signed(signs: Sequence[int], terms: Sequence[Expr]) -> Expr:
        added, taken = ([term for own, term in zip(signs, terms, strict=True) if own == sign] for sign in (1, -1))
        return fold(operator.sub, taken, fold(operator.add, added)) if added else -fold(operator.add, taken)

    return signed(down, [signed(across, row) for row in matrix])
