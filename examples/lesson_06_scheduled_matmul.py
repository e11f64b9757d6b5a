"""From three plain loops to full speed, one primitive at a time. Each step is checked, and prints as a procedure."""

import sys

import numpy as np

from bitlathe import lang


@lang.kernel
def matmul(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]


def scheduled(p, lanes=8):
    p = p.split("i", 6, names=("tile", "row"))  # 6 rows by 2 vectors of sums fill 12 of 16 registers.
    p = p.split("j", 2 * lanes, names=("panel", "column"))
    p = p.split("panel", 8, names=("task", "panel"))
    p = p.split("k", 512, names=("block", "k"))
    p = p.reorder("task", "block", "tile", "panel", "k", "row", "column")
    p = p.stage("b", at="block", name="panels", order=("panel", "k", "column"))  # In the order in which it is read.
    p = p.reorder("panels_in1", "panels_in0").vectorize("panels_in2")
    p = p.stage("c", at="panel", name="sums", memory="register")
    for rows, columns in (("sums_in0", "sums_in1"), ("row", "column"), ("sums_out0", "sums_out1")):
        p = p.vectorize(columns, lanes).unroll(rows, columns)
    p = p.split("k", 4, names=("k", "step")).unroll("step")
    return p.parallel("task")


def for_a_gpu(p):
    p = p.tile({"i": 16, "j": 16, "k": 16}, order=("io", "jo", "ko", "ii", "ji", "ki"))
    p = p.stage("a", at="ko", memory="shared").stage("b", at="ko", memory="shared")
    for loop in ("a_tile_in0", "a_tile_in1", "b_tile_in0", "b_tile_in1", "ii", "ji"):
        p = p.bind(loop, "thread")
    return p.stage("c", at="ji", memory="register").pipeline("ko").bind("io", "block").bind("jo", "block")


def main(target=None):
    a, b = (np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32) for shape in ((20, 35), (35, 40)))
    c = np.zeros((20, 40), np.float32)
    schedule = for_a_gpu if target and ("sm_" in target or "cuda" in target) else scheduled
    schedule(matmul.procedure(a, b, c))(a, b, c, target=target)
    np.testing.assert_array_equal(c, a @ b)
    print(scheduled(matmul.procedure(*[lang.f32[1536, 1536]] * 3)))
    print(scheduled(lang.Schedule()).to_json())  # The same calls on a Schedule record them.


if __name__ == "__main__":
    main(*sys.argv[1:])
