"""The large products of calibration, as compiled contractions that add to a matrix in place."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from typing import Final

import numpy as np
from threadpoolctl import ThreadpoolController

from bitlathe.backends.compiled import compile_graph
from bitlathe.decode.decoder import Decoder
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.format import F32
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.compute import scatter
from bitlathe.ir.expr import Buffer, Size, lift
from bitlathe.ir.types import f32
from bitlathe.quantisers.packer import pack
from bitlathe.runtime.memory import allocate
from bitlathe.runtime.program import Program
from bitlathe.targets.host import host

# The sides of the two kernels that serve every product, so that no shape costs a compilation.
_WIDTH: Final = 192
_DEEP: Final = 512
_SHALLOW: Final = 128
_BAND: Final = 64  # Columns that are transposed together. More would not stay in the cache.


def add_product(total: Array, a: Array, b: Array, threads: int, is_symmetric: bool = False) -> None:
    """`total += a @ b`, in f32. If that `is_symmetric`, only its lower triangle is sure to be right."""
    step = 0
    while step < len(b):
        depth = _DEEP if len(b) - step > _DEEP - _SHALLOW else _SHALLOW
        program, buffers, weight = _compiled(depth)
        left, (plane,) = _padded(a[:, step : step + depth], len(a), depth), weight.planes
        packed = allocate(plane.extents, plane.dtype.numpy)
        for first in range(0, b.shape[1], _WIDTH):
            rows, columns = slice(first if is_symmetric else 0, None), slice(first, first + _WIDTH)
            pack((packed,), Encoded(F32, b[step : step + depth, columns].T), weight.packing)
            whole = _padded(own := total[rows, columns], len(own), _WIDTH)
            program({plane: packed, **dict(zip(buffers, (whole, left[rows]), strict=True))}, threads)
            if whole is not own:
                own[...] = whole[:, : own.shape[1]]
        step += depth


def product(a: Array, b: Array, threads: int) -> Array:
    add_product(total := np.zeros((len(a), b.shape[1]), np.float32), a, b, threads)
    return total


def blas_threads(count: int) -> AbstractContextManager[object]:
    """Limits NumPy's and SciPy's threads. They spin for long after each call, which would starve our own."""
    limit: AbstractContextManager[object] = _libraries().limit(limits=count, user_api="blas")
    return limit


@cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # It has a BLAS of its own, which must be loaded to be found.

    return ThreadpoolController()


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    """The matrix padded with zeros to that shape, and with contiguous rows."""
    if matrix.shape == (rows, columns) and matrix.strides[1] == matrix.itemsize:
        return matrix
    copy = np.zeros((rows, columns), np.float32)
    for start in range(0, matrix.shape[1], _BAND):
        copy[: len(matrix), : matrix.shape[1]][:, start : start + _BAND] = matrix[:, start : start + _BAND]
    return copy


@cache
def _compiled(depth: int) -> tuple[Program, list[Buffer], Decoder]:
    g, rows, b = Graph(), Size("rows"), nn.weight("b", (_WIDTH, depth), F32)
    total, a = buffers = [
        replace(array(name, f32, rows, columns), strides=(Size(f"{name}_stride"), lift(1)))
        for name, columns in (("total", _WIDTH), ("a", depth))
    ]
    terms = nn.linear(g, a, b)
    g.update(scatter(total.shape, lambda m, n: total[m, n], lambda m, n: total[m, n] + terms[m, n]))
    compiled = compile_graph(g, "calibration", host())
    return compiled.program, buffers, compiled.weights[b]
