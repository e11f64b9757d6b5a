"""Operators that have no template, each written only as definitions, beside PyTorch's eager ones.

Every call makes a fresh result. Much of its cost is page faults, of which NumPy's huge pages take far fewer than
PyTorch's allocator does, so Bitlathe is timed with each.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from method import in_turn, rate_of
from torch.nn import functional

from bitlathe.backends.compiled import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.scans import running_sum
from bitlathe.ir.builder import array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, static
from bitlathe.ir.functions import erf, exp, gelu, gelu_tanh, rsqrt, tanh, where
from bitlathe.ir.types import f32
from bitlathe.targets.host import host

Define = Callable[[Graph, Buffer], Buffer]
MATRIX, IMAGES = (4096, 4096), (8, 112, 112, 64)


def elementwise(function: Callable[[Expr], Expr]) -> Define:
    return lambda g, x: g.compute("y", x.shape, lambda *i: function(x[i]))


def softmax(g: Graph, x: Buffer) -> Buffer:
    rows, n = x.shape
    peak = g.compute("peak", (rows,), lambda i: reduce(Op.NAN_MAX, n, lambda j: x[i, j]))
    weights = g.compute("weights", x.shape, lambda i, j: exp(x[i, j] - peak[i]))
    total = g.compute("total", (rows,), lambda i: reduce(Op.ADD, n, lambda j: weights[i, j]))
    return g.compute("y", x.shape, lambda i, j: weights[i, j] / total[i])


def softmax_in_one(g: Graph, x: Buffer) -> Buffer:
    def weight(i: Expr, j: Expr) -> Expr:
        return exp(x[i, j] - reduce(Op.NAN_MAX, x.shape[1], lambda k: x[i, k]))

    return g.compute("y", x.shape, lambda i, j: weight(i, j) / reduce(Op.ADD, x.shape[1], lambda k: weight(i, k)))


def layer_norm(g: Graph, x: Buffer) -> Buffer:
    n = static(x.shape[1])

    def centred(i: Expr, j: Expr) -> Expr:
        return x[i, j] - reduce(Op.ADD, n, lambda k: x[i, k]) / n

    def variance(i: Expr) -> Expr:
        return reduce(Op.ADD, n, lambda k: centred(i, k) * centred(i, k)) / n

    scale = g.compute("scale", x.shape[:1], lambda i: rsqrt(variance(i) + 1e-5))
    return g.compute("y", x.shape, lambda i, j: centred(i, j) * scale[i])


def total(g: Graph, x: Buffer) -> Buffer:
    return g.compute(
        "y", (), lambda: reduce(Op.ADD, x.shape[0], lambda i: reduce(Op.ADD, x.shape[1], lambda j: x[i, j]))
    )


def column_sums(g: Graph, x: Buffer) -> Buffer:
    return g.compute("y", x.shape[1:], lambda j: reduce(Op.ADD, x.shape[0], lambda i: x[i, j]))


def cumsum(axis: int) -> Define:
    return lambda g, x: running_sum(g, x.shape, axis, lambda *i: x[i], f32)


def pooling(op: Op, fill: float, scale: float) -> Define:
    """Of 3 x 3 pixels at a stride of 2, padded by 1, with the channels last."""

    def define(g: Graph, x: Buffer) -> Buffer:
        count, height, width, channels = x.extents

        def pixel(n: Expr, row: Expr, column: Expr, c: Expr) -> Expr:
            return where((row >= 0) & (row < height) & (column >= 0) & (column < width), x[n, row, column, c], fill)

        def element(n: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
            return reduce(op, 3, lambda r: reduce(op, 3, lambda s: pixel(n, 2 * i + r - 1, 2 * j + s - 1, c))) * scale

        return g.compute("y", (count, height // 2, width // 2, channels), element)

    return define


def channels_last(pool: Any) -> Callable[[Any], Any]:
    return lambda x: pool(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)


@dataclass(frozen=True)
class Case:
    define: Define
    eager: Callable[[Any], Any]
    shape: tuple[int, ...] = MATRIX


def approximate_gelu(x: Any) -> Any:
    return functional.gelu(x, approximate="tanh")


CASES = {
    "gelu": Case(elementwise(gelu), functional.gelu),
    "gelu, by erf": Case(elementwise(lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2)))), functional.gelu),
    "gelu_tanh": Case(elementwise(gelu_tanh), approximate_gelu),
    "gelu_tanh, by tanh": Case(
        elementwise(lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))),
        approximate_gelu,
    ),
    "softmax": Case(softmax, lambda x: x.softmax(1)),
    "softmax, in one definition": Case(softmax_in_one, lambda x: x.softmax(1)),
    "softmax, 1536 x 128": Case(softmax, lambda x: x.softmax(1), (1536, 128)),
    "layer norm": Case(layer_norm, lambda x: functional.layer_norm(x, x.shape[1:])),
    "layer norm, 128 x 768": Case(layer_norm, lambda x: functional.layer_norm(x, x.shape[1:]), (128, 768)),
    "sum": Case(total, torch.sum),
    "column sums": Case(column_sums, lambda x: x.sum(0)),
    "cumsum along rows": Case(cumsum(1), lambda x: x.cumsum(1)),
    "cumsum down columns": Case(cumsum(0), lambda x: x.cumsum(0)),
    "cumsum of one row": Case(cumsum(0), lambda x: x.cumsum(0), (math.prod(MATRIX),)),
    "max pooling": Case(pooling(Op.NAN_MAX, -math.inf, 1), channels_last(functional.max_pool2d), IMAGES),
    "average pooling": Case(pooling(Op.ADD, 0, 1 / 9), channels_last(functional.avg_pool2d), IMAGES),
}


def compiled(case: Case, threads: int, empty: Callable[[tuple[int, ...]], Any]) -> Callable[[Any], Any]:
    g, x = Graph(), array("x", f32, *case.shape)
    y = g.output(case.define(g, x))
    program, shape = compile_graph(g, "operator", host()).program, y.extents

    def run(values: Any) -> Any:
        result = empty(shape)
        program({x: values.numpy(), y: result}, threads)
        return result

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Only the cases whose names start so.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print("| Milliseconds | Into NumPy's array | Into PyTorch's | PyTorch eager |\n|---|---|---|---|")
    for name, case in CASES.items():
        if name.startswith(tuple(arguments.names or [""])):
            x = torch.randn(case.shape)
            sides = {
                "into NumPy's": compiled(case, arguments.threads, partial(np.empty, dtype=np.float32)),
                "into PyTorch's": compiled(case, arguments.threads, lambda shape: torch.empty(shape).numpy()),
                "eager": case.eager,
            }
            np.testing.assert_allclose(sides["into NumPy's"](x), case.eager(x.double()), rtol=1e-4, atol=1e-4)
            rates = in_turn({side: rate_of(partial(run, x), 1e9, 0.2) for side, run in sides.items()}, arguments.rounds)
            print(f"| {name} | {' | '.join(f'{1e3 / rate:.3g}' for rate in rates.values())} |", flush=True)


if __name__ == "__main__":
    main()
