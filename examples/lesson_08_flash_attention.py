"""Causal attention with an online softmax, on whole blocks. The compiler picks their layouts, and the tensor cores."""

import math
import sys

import numpy as np
from scipy.special import softmax

from bitlathe import lang


@lang.kernel
def attention(q, k, v, out, block=32):
    heads, length, size = q.shape
    for head in lang.parallel(heads):
        for top in lang.parallel(0, length, block):
            queries = q[head, top : top + block].pad()
            peak, norm, total = lang.full((block, 1), -math.inf), lang.zeros((block, 1)), lang.zeros((block, size))
            for left in range(0, top + block, block):
                scores = lang.dot(queries, k[head, left : left + block].pad().T) * size**-0.5
                is_seen = left + lang.arange(block) <= top + lang.arange(block)[:, None]
                scores = lang.where(is_seen, scores, -math.inf)
                higher = lang.maximum(peak, scores.max(axis=1, keepdims=True))
                weights, decay = lang.exp(scores - higher), lang.exp(peak - higher)
                norm = norm * decay + weights.sum(axis=1, keepdims=True)
                total = total * decay + lang.dot(weights.convert(v.dtype), v[head, left : left + block].pad())
                peak = higher
            lang.store(out[head, top : top + block].pad(), total / norm)


def main(target=None):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 50, 16)).astype(np.float16)
    out = np.empty(q.shape, np.float32)
    attention(q, k, v, out, target=target)
    scores = q.astype(np.float32) @ k.astype(np.float32).swapaxes(1, 2) / 4
    np.testing.assert_allclose(out, softmax(np.where(np.tri(50), scores, -np.inf), axis=2) @ v, atol=2e-3)
    print("tensor cores:", "mma.sync" in attention.procedure(q, k, v, out).emit(target="sm_80"))


if __name__ == "__main__":
    main(*sys.argv[1:])
