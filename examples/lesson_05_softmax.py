"""Four computes, two of them reductions. They fuse into one kernel, which takes a row at a time through them all."""

import sys

import numpy as np
from scipy.special import softmax as expected

from bitlathe import lang


@lang.function
def softmax(x):
    rows, columns = x.shape
    peak = lang.compute(rows, lambda i: lang.max(columns, lambda j: x[i, j]), name="peak")
    weights = lang.compute(x.shape, lambda i, j: lang.exp(x[i, j] - peak[i]), name="weights")
    share = lang.compute(rows, lambda i: 1 / lang.sum(columns, lambda j: weights[i, j]), name="share")
    return lang.compute(x.shape, lambda i, j: weights[i, j] * share[i], name="y")


def main(target=None):
    x = 10 * np.random.default_rng(0).standard_normal((9, 333), np.float32)
    np.testing.assert_allclose(softmax(x, target=target), expected(x, axis=1), rtol=1e-5, atol=1e-12)

    # The plain loops, and what the solver would do with each. It is a value, so it can be edited and saved.
    loops = softmax.procedure(x)
    schedule = lang.Schedule.automatic(loops, target)
    print(loops, schedule, sep="\n")
    np.testing.assert_allclose(loops.apply(schedule)(x, target=target), expected(x, axis=1), rtol=1e-5, atol=1e-12)


if __name__ == "__main__":
    main(*sys.argv[1:])
