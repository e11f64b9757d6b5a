"""The few largest elements of each row, as a router takes them."""

import math
from typing import Final

from bitlathe.graph.ops.arrays import reshape
from bitlathe.graph.ops.sorting import top_k
from bitlathe.ir.expr import Buffer, Const
from bitlathe.ir.types import bf16, f16, f32
from bitlathe.torch.operators.table import Site, aten, axis_of, rule
from bitlathe.torch.values import Unsupported

_MOST_CHOSEN: Final = 64  # Candidates are compared in pairs.
_LONGEST_ROW: Final = (1 << 31) - 1


@rule(aten.topk.default)
def _top_k(site: Site, x: Buffer, count: int, dim: int, largest: bool, _: bool) -> tuple[Buffer, Buffer]:
    if x.dtype not in (f32, f16, bf16) or not largest or not x.shape or axis_of(dim, x) < len(x.shape) - 1:
        raise Unsupported("only the largest floats along the last axis are selected")
    *leading, width = x.shape
    if not (isinstance(width, Const) and isinstance(count, int) and 0 < count <= _MOST_CHOSEN):
        raise Unsupported(f"it selects up to {_MOST_CHOSEN} from rows of a fixed length")
    if width.value > _LONGEST_ROW:
        raise Unsupported(f"its rows are longer than {_LONGEST_ROW}")
    rows = reshape(site.g, x, (math.prod(leading), width))
    chosen = top_k(site.g, rows, count)
    return site.g.compute("largest", chosen.shape, lambda row, at: rows[row, chosen[row, at]]), chosen
