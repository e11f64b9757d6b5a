"""`compute` says what each element is. These three become one kernel, which reads x once and writes the result once."""

import math
import sys

import numpy as np
from scipy.special import erf

from bitlathe import lang


@lang.function
def gelu(x):
    scaled = lang.compute(x.shape, lambda *i: x[i] * math.sqrt(0.5))
    share = lang.compute(x.shape, lambda *i: 0.5 + 0.5 * lang.erf(scaled[i]))
    return lang.compute(x.shape, lambda *i: x[i] * share[i], name="y")


def main(target=None):
    x = np.random.default_rng(0).standard_normal((37, 101), np.float32)
    np.testing.assert_allclose(gelu(x, target=target), x * (1 + erf(x / math.sqrt(2))) / 2, atol=1e-6)
    print(gelu.procedure(x))


if __name__ == "__main__":
    main(*sys.argv[1:])
