"""The transpose of a square block of vectors, in registers."""

from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, pick


def transpose(k: Builder, block: Buffer) -> None:
    """Each round swaps one bit of the vector's number with that bit of the lane's."""
    lanes = block.dtype.lanes
    for distance in (lanes >> shift for shift in range(1, lanes.bit_length())):
        # Runs of lanes from two vectors in turn: every other run of each.
        runs = [(lanes if lane & distance else 0) + (lane & ~distance) for lane in range(lanes)]
        for pair in k.unrolled(lanes // 2, "pair"):
            first = pair // distance * 2 * distance + pair % distance
            both = k.let("a", block[first]), k.let("b", block[first + distance])
            k.store(block[first], pick(both, runs))
            k.store(block[first + distance], pick(both, (lane + distance for lane in runs)))
