"""Threads add up a row through shared memory, halving it at each level. Take a barrier out, and it is refused."""

import sys

import numpy as np

from bitlathe import lang

THREADS = 64


@lang.kernel
def row_sums(x, out):
    rows, columns = x.shape
    for row in lang.parallel(rows):
        partial = lang.shared(THREADS)
        for thread in lang.threads(THREADS):
            total = 0.0
            for column in range(thread, columns, THREADS):
                total += x[row, column]
            partial[thread] = total
            for half in (32, 16, 8, 4, 2, 1):  # A loop over Python's own values is written out.
                lang.barrier()
                if thread < half:
                    partial[thread] += partial[thread + half]
        print("row", row, "sums to", partial[0])  # Only the interpreter prints.
        out[row] = partial[0]


def main(target=None):
    x = np.random.default_rng(0).integers(-9, 10, (3, 1000)).astype(np.float32)
    out = np.empty(3, np.float32)
    row_sums(x, out, target=target)
    np.testing.assert_array_equal(out, x.sum(axis=1))
    row_sums.interpret(x, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
