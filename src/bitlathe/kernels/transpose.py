"""The transpose of a square block of vectors, in registers."""

from functools import cache

import numpy as np

from bitlathe.dsl.builder import Builder
from bitlathe.ir.expr import Buffer, Intrinsic
from bitlathe.ir.types import f32


def transpose(k: Builder, block: Buffer) -> None:
    """Each round swaps one bit of the vector's number with that bit of the lane's."""
    lanes = block.dtype.lanes
    for distance in (lanes >> shift for shift in range(1, lanes.bit_length())):
        for pair in k.unrolled(lanes // 2, "pair"):
            first = pair // distance * 2 * distance + pair % distance
            a, b = k.let("a", block[first]), k.let("b", block[first + distance])
            k.store(block[first], _interleave(lanes, distance, 0)(a, b))
            k.store(block[first + distance], _interleave(lanes, distance, distance)(a, b))


@cache
def _interleave(lanes: int, run: int, start: int) -> Intrinsic:
    """Runs of lanes from two vectors in turn: every other run of each, from lane `start`."""
    picks = [(lanes if lane & run else 0) + (lane & ~run) + start for lane in range(lanes)]
    vector, type = f32.vector(lanes), f"<{lanes} x float>"
    llvm = (
        f"{{out}} = shufflevector {type} {{0}}, {type} {{1}}, <{lanes} x i32> <{', '.join(f'i32 {p}' for p in picks)}>"
    )
    return Intrinsic(f"interleave_{run}_{start}", (vector, vector), vector, llvm, lambda a, b: np.append(a, b)[picks])
