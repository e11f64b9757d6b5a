"""A pooling layer is a reduction over a window. `pad` says what lies past the image's edges, and copies nothing."""

import math
import sys

import numpy as np

from bitlathe import lang


@lang.function
def max_pool(image, window=3, stride=2, margin=1):
    height, width, channels = image.shape

    def element(y, x, c):
        top, left = y * stride - margin, x * stride - margin
        return lang.max((window, window), lambda r, s: image[top + r, left + s, c].pad(fill=-math.inf))

    rows, columns = ((extent + 2 * margin - window) // stride + 1 for extent in (height, width))
    return lang.compute((rows, columns, channels), element)


def main(target=None):
    image = np.random.default_rng(0).standard_normal((15, 14, 20), np.float32)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(0, 1))[::2, ::2]
    np.testing.assert_array_equal(max_pool(image, target=target), windows.max(axis=(3, 4)))
    print(max_pool.procedure(image))


if __name__ == "__main__":
    main(*sys.argv[1:])
