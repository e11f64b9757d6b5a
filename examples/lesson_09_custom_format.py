"""A weight in any format reads as f32. The compiler derives its decoder, at each height of the language."""

import sys

import numpy as np

import bitlathe as bl
from bitlathe import lang

THREE_BITS = bl.Format(bl.Table([-1, -0.55, -0.27, 0, 0.2, 0.42, 0.68, 1]), group=32)


@lang.function
def said(x, w):
    """A sum of products takes the same template as `bl.linear`, which decodes in registers."""
    (rows, depth), columns = x.shape, w.shape[0]
    return lang.compute((rows, columns), lambda i, j: lang.sum(depth, lambda k: x[i, k] * w[j, k]))


@lang.kernel
def by_blocks(x, w, y):
    for left in lang.parallel(0, w.shape[0], 32):
        total = lang.zeros((x.shape[0], 32))
        for start in range(0, w.shape[1], 32):
            total += lang.dot(x[:, start : start + 32].pad(), w[left : left + 32, start : start + 32].pad().T)
        lang.store(y[:, left : left + 32].pad(), total)


@lang.function
def written(x, w, bias):
    """The doubling moves into the kernel's loads, and the bias and the ReLU into its stores."""
    y = lang.empty((x.shape[0], w.shape[0]))
    by_blocks(2 * x, w, y)
    return np.maximum(y + bias, 0)


def main(target=None):
    random = np.random.default_rng(0)
    x, bias = random.standard_normal((5, 96), np.float32), random.standard_normal(40, np.float32)
    w = bl.quantize(random.standard_normal((40, 96), np.float32), THREE_BITS)
    product = x @ w.dequantize().T
    np.testing.assert_allclose(said(x, w, target=target), product, atol=1e-4)
    np.testing.assert_allclose(written(x, w, bias, target=target), np.maximum(2 * product + bias, 0), atol=1e-4)
    print(said.procedure(x, w))


if __name__ == "__main__":
    main(*sys.argv[1:])
