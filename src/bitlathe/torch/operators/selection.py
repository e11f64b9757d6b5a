"""Sorting, and selecting the largest or smallest elements along an axis."""

import math
from collections.abc import Callable
from typing import Final

from bitlathe.graph.ops.arrays import permute, replaced, reshape, without
from bitlathe.graph.ops.sorting import sorting_order, top_k
from bitlathe.ir.expr import Buffer, Const, Expr, Index, flatten, lift
from bitlathe.ir.types import bf16, f16, f32
from bitlathe.torch.operators.indexing import with_an_axis
from bitlathe.torch.operators.table import Site, aten, axis_of, rule
from bitlathe.torch.values import Unsupported

_MOST_CHOSEN: Final = 64  # Candidates are compared in pairs.
_LONGEST_ROW: Final = (1 << 31) - 1
_MOST_SORTED: Final = 8  # Elements sorted for each one kept. Beyond it, PyTorch's partial sort is faster.


def _picked(site: Site, x: Buffer, axis: int, count: Index, pick: Callable[[Buffer], Buffer]) -> tuple[Buffer, Buffer]:
    """The first `count` values and indices of those that `pick` gives for each row of a matrix."""
    others = without(x.shape, [axis])
    moved = permute(site.g, x, [*(at for at in range(len(x.shape)) if at != axis), axis])
    chosen = pick(reshape(site.g, moved, (math.prod(others, start=lift(1)), x.shape[axis])))

    def index(*point: Expr) -> Expr:
        return chosen[flatten(without(point, [axis]), others), point[axis]]

    shape = replaced(x.shape, axis, count)
    values = site.g.compute(site.name, shape, lambda *i: x[replaced(i, axis, index(*i))])
    return values, site.g.compute("indices", shape, index)


def _sorted(site: Site, x: Buffer, axis: int, count: Index, is_falling: bool) -> tuple[Buffer, Buffer]:
    if site.on_gpu:
        raise Unsupported("on a GPU, whole rows are sorted by PyTorch")
    return _picked(site, x, axis, count, lambda rows: sorting_order(site.g, rows, is_falling))


@rule(aten.sort.default)
def _sort(site: Site, x: Buffer, dim: int, is_falling: bool) -> tuple[Buffer, Buffer]:
    x, axis = with_an_axis(site, x), axis_of(dim, x)
    return _sorted(site, x, axis, x.shape[axis], is_falling)


rule(aten.sort.stable)(lambda site, x, _, dim, is_falling: _sort(site, x, dim, is_falling))


@rule(aten.topk.default)
def _top_k(site: Site, x: Buffer, count: Index, dim: int, largest: bool, _: bool) -> tuple[Buffer, Buffer]:
    x, axis = with_an_axis(site, x), axis_of(dim, x)
    if not x.dtype.is_float:
        raise Unsupported("integers often tie, and PyTorch breaks ties in an order of its own")
    if not (isinstance(width := x.shape[axis], Const) and isinstance(count, int) and width.value <= _LONGEST_ROW):
        raise Unsupported(f"it selects a fixed number from rows of a fixed length, up to {_LONGEST_ROW}")
    if largest and count <= _MOST_CHOSEN and x.dtype in (f32, f16, bf16):
        return _picked(site, x, axis, count, lambda rows: top_k(site.g, rows, count))
    if width.value > count * _MOST_SORTED:
        raise Unsupported(f"it selects up to {_MOST_CHOSEN} of the largest, or else 1 in {_MOST_SORTED} or more")
    return _sorted(site, x, axis, count, largest)
