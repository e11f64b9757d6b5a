"""An instruction is its meaning and its spellings. `replace` finds the operands in any loops that compute the same."""

import sys

import numpy as np

from bitlathe import lang
from bitlathe.lang import i8, i32


@lang.instruction(
    ptx="dp4a.s32.s32 {result}, {a}, {b}, {total};",
    llvm="""
        {result}.a = sext <4 x i8> {a} to <4 x i32>
        {result}.b = sext <4 x i8> {b} to <4 x i32>
        {result}.products = mul <4 x i32> {result}.a, {result}.b
        {result}.sum = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> {result}.products)
        {result} = add i32 {total}, {result}.sum
    """,
)
def dot4(a: i8[4], b: i8[4], total: i32[()]):
    for k in range(4):
        total += i32(a[k]) * i32(b[k])


@lang.kernel
def matvec(w, x, y):
    for i in range(w.shape[0]):
        for k in range(w.shape[1]):
            y[i] += i32(w[i, k]) * i32(x[k])


def main(target=None):
    w, x = (np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in ((6, 30), 30))
    y = np.zeros(6, np.int32)
    p = matvec.procedure(w, x, y).split("k", 4, tail="cut").replace("ki", dot4).bind("i", "thread")
    p(w, x, y, target=target)
    np.testing.assert_array_equal(y, w.astype(np.int32) @ x)
    print(p)


if __name__ == "__main__":
    main(*sys.argv[1:])
