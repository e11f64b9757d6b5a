"""A format's rotation on a CPU: the fast Walsh-Hadamard transform of each block, in registers."""

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.formats.rotation import signs
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, fma, iota, lift, pick
from bitlathe.ir.types import f32
from bitlathe.targets.cpu import Cpu


def rotate(k: Builder, values: Buffer, count: Expr, block: int, cpu: Cpu) -> None:
    """Rotate the first `count` values in place."""
    lanes = min(block, cpu.lanes)
    lane = np.arange(lanes)
    for number in k.serial(count // block, "block"):
        places = [values[number * block + start + iota(lanes)] for start in range(0, block, lanes)]
        vectors = [place * _signed(own) for place, own in zip(places, signs(block).reshape(-1, lanes), strict=True)]
        for stride in _strides(lanes):
            own = _signed(np.where(lane & stride, -1.0, 1.0))
            vectors = [k.let("mixed", fma(each, own, pick(each, lane ^ stride))) for each in vectors]
        for stride in _strides(len(vectors)):
            pairs = ((vectors[at & ~stride], vectors[at | stride], at & stride) for at in range(len(vectors)))
            vectors = [k.let("mixed", low - high if is_high else low + high) for low, high, is_high in pairs]
        for place, vector in zip(places, vectors, strict=True):
            k.store(place, vector)


def rotation_operations(block: int, cpu: Cpu) -> int:
    """The operations for one vector: its signs, an addition at each stage, and a shuffle at those within it."""
    return 1 + len(_strides(block)) + len(_strides(min(block, cpu.lanes)))


def _strides(length: int) -> list[int]:
    return [1 << stage for stage in range(length.bit_length() - 1)]


def _signed(values: Array) -> Expr:
    """A constant vector, whose lanes differ only in sign."""
    size = abs(float(values[0]))
    return pick([lift(size, f32), lift(-size, f32)], values < 0)
