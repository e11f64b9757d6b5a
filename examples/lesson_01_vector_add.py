"""A kernel is a grid of programs, each of which takes a block. A mask keeps the last one inside the arrays."""

import sys

import numpy as np

from bitlathe import lang

BLOCK = 1024
n = lang.size("n")  # One compiled kernel then serves every length.


@lang.kernel
def add(x: lang.f32[n], y: lang.f32[n], out: lang.f32[n]):
    offsets = lang.program_id(0) * BLOCK + lang.arange(BLOCK)
    mask = offsets < n
    total = lang.load(x[offsets], mask) + lang.load(y[offsets], mask)
    lang.store(out[offsets], total, mask)


def main(target=None):
    for length in (3000, 70):
        x, y = np.random.default_rng(0).standard_normal((2, length), np.float32)
        out = np.empty_like(x)
        add[lang.ceil_div(length, BLOCK)](x, y, out, target=target)
        np.testing.assert_array_equal(out, x + y)
    print(add[1].procedure())


if __name__ == "__main__":
    main(*sys.argv[1:])
