"""`EmbeddingBag`: the sum, the mean or the maximum of each run of a table's rows."""

import math
from collections.abc import Callable
from typing import Any, Final

from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, lift, maximum, minimum, select
from bitlathe.ir.types import i64
from bitlathe.torch.operators.indexing import checked, read
from bitlathe.torch.operators.scalars import widened
from bitlathe.torch.operators.table import Site, aten, rule
from bitlathe.torch.values import Unsupported

_MEAN: Final = 1
_MAX: Final = 2  # Any other mode is the sum.


@rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    site: Site,
    table: Buffer,
    indices: Buffer,
    offsets: Buffer,
    _: Any,
    mode: int,
    __: Any,
    weights: Buffer | None,
    has_last_offset: bool,
    padding: int,
) -> list[Buffer | None]:
    if any(site.results[1:]):
        raise Unsupported("bags that are to be differentiated run as PyTorch's own pair of kernels")
    g, rows, (entries,), (count,) = site.g, checked(site, indices, table.shape[0]), indices.shape, offsets.shape
    if entries is lift(0):
        return [site.compute(lambda *_: lift(0)), *site.results[1:]]

    def offset(bag: Expr) -> Expr:
        return select(bag < count, offsets[minimum(bag, count - 1)].cast(i64), entries)

    def clamped(bag: Expr) -> Expr:
        return minimum(maximum(offset(bag), 0), entries)

    site.forbid([count], lambda bag: (offset(bag) > offset(bag + 1)) | offset(lift(0)).differs(0))
    if has_last_offset:  # PyTorch's kernels differ on what follows it.
        site.forbid((), lambda: offset(count - 1).differs(entries))
    starts = g.compute("starts", site.shape[:1], clamped)
    lengths = g.compute("lengths", site.shape[:1], lambda bag: maximum(clamped(bag + 1) - clamped(bag), 0))

    def over(op: Op, bag: Expr, term: Callable[[Expr], Expr], skipped: float) -> Expr:
        def unless_padding(at: Expr) -> Expr:
            value = term(entry := starts[bag] + at)
            return value if padding < 0 else select(rows[entry].equals(padding), skipped, value)

        return reduce(op, lengths[bag], unless_padding)

    def combined(bag: Expr, column: Expr) -> Expr:
        def term(entry: Expr) -> Expr:
            value = widened(read(table, (rows[entry], column)))
            return value * widened(weights[entry]) if weights else value

        return over(Op.NAN_MAX, bag, term, -math.inf) if mode == _MAX else over(Op.ADD, bag, term, 0)

    result = totals = g.compute("bags", site.shape, combined)
    sizes = (
        lengths if padding < 0 else g.compute("sizes", starts.shape, lambda b: over(Op.ADD, b, lambda _: lift(1), 0))
    )
    if mode == _MEAN:
        result = site.compute(lambda bag, j: totals[bag, j] / maximum(sizes[bag], 1).cast(totals.dtype))
    if mode == _MAX:
        result = site.compute(lambda bag, j: select(sizes[bag] > 0, totals[bag, j], 0))
    return [result, *site.results[1:]]
