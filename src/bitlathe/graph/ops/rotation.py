"""A format's rotation as operations of a graph."""

from functools import partial
from typing import Final

import numpy as np

from bitlathe.formats.rotation import signs
from bitlathe.graph.graph import Graph
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, lookup
from bitlathe.ir.types import u32

_RADIX: Final = 16  # Each stage mixes so many elements. With fewer there would be more kernels.
_PARITY_SIGNS: Final = np.where(np.bitwise_count(np.arange(_RADIX)) % 2, -1, 1).astype(np.float32)


def rotated(g: Graph, x: Buffer, block: int, inverse: bool = False) -> Buffer:
    """`formats.rotation.rotated`, along the last axis."""

    def signed(y: Buffer, *at: Expr) -> Expr:
        return y[at] * lookup(signs(block), (at[-1] % block).cast(u32))

    def mixed(y: Buffer, stride: int, radix: int, *at: Expr) -> Expr:
        digit, first = at[-1] // stride % radix, at[-1] // (stride * radix) * (stride * radix) + at[-1] % stride

        def term(other: Expr) -> Expr:
            return y[*at[:-1], first + other * stride] * lookup(_PARITY_SIGNS, (digit & other).cast(u32))

        return reduce(Op.ADD, radix, term)

    if block == 1:
        return x
    y, stride = x if inverse else g.compute("signed", x.shape, partial(signed, x)), 1
    while stride < block:
        radix = min(block // stride, _RADIX)
        y, stride = g.compute("mixed", x.shape, partial(mixed, y, stride, radix)), stride * radix
    return g.compute("signed", x.shape, partial(signed, y)) if inverse else y
