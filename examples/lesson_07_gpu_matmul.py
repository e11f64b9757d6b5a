"""A matmul as a GPU runs it. Layouts deal each tile to the threads, which fetch a step as they multiply another."""

import sys

import numpy as np

from bitlathe import lang
from bitlathe.lang import repeat

SIDE, DEPTH = 64, 8
COPY_A = repeat(4, 1).spatial(16, 8)  # 64 x 8, for 128 workers.
COPY_B = repeat(4, 1).spatial(2, 64)
SUMS = repeat(2, 1).spatial(8, 16).repeat(4, 4)  # Each takes two squares of 4 x 4.


@lang.kernel
def matmul(a, b, c):
    top, left = lang.program_id(0) * SIDE, lang.program_id(1) * SIDE

    a_tiles = lang.shared((2, SIDE, DEPTH))
    b_tiles = lang.shared((2, DEPTH, SIDE))
    for thread in lang.threads(128):
        sums = lang.registers((SIDE, SIDE), layout=SUMS)
        sums[:] = 0
        a_tiles[0], b_tiles[0] = fetch(a, b, top, left, 0)
        for step in range(lang.ceil_div(a.shape[1], DEPTH)):
            lang.barrier()
            a_next, b_next = fetch(a, b, top, left, (step + 1) * DEPTH)
            for k in lang.unrolled(DEPTH):
                for i, j in SUMS.on(thread):
                    sums[i, j] += a_tiles[step % 2, i, k] * b_tiles[step % 2, k, j]
            a_tiles[(step + 1) % 2], b_tiles[(step + 1) % 2] = a_next, b_next
        lang.store(c[top : top + SIDE, left : left + SIDE].pad(), sums)


@lang.kernel
def fetch(a, b, top, left, start):
    """Slice, pad with zeros past the edges, convert from f16, and map to the threads' registers."""
    a_tile = a[top : top + SIDE, start : start + DEPTH].pad().convert(lang.f32).map(COPY_A)
    b_tile = b[start : start + DEPTH, left : left + SIDE].pad().convert(lang.f32).map(COPY_B)
    return a_tile, b_tile


def main(target=None):
    a, b = (np.random.default_rng(0).integers(-4, 5, shape).astype(np.float16) for shape in ((70, 20), (20, 50)))
    c = np.empty((70, 50), np.float32)
    matmul[lang.ceil_div(70, SIDE), lang.ceil_div(50, SIDE)](a, b, c, target=target)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b)
    print(repeat(2, 1).spatial(2, 4).repeat(1, 2))


if __name__ == "__main__":
    main(*sys.argv[1:])
