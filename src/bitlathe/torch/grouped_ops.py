"""The operator of quantised experts: each token's rows times the matrices that it has chosen from a stack."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.library import custom_op

from bitlathe.errors import ShapeError
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import experts, nn
from bitlathe.graph.ops.sorting import sort_into_runs
from bitlathe.graph.runs import MOST_KEYS
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Size, lift, maximum, minimum, select
from bitlathe.ir.types import DType, i64
from bitlathe.torch.alone import Alone
from bitlathe.torch.operators.products import check_factors
from bitlathe.torch.operators.table import Site, rule
from bitlathe.torch.packed import Spec
from bitlathe.torch.quantized_ops import Tensor, check_operands, dequantize, narrow, weight_at
from bitlathe.torch.values import dtype_of


@custom_op("bitlathe::grouped_linear", mutates_args=())  # type: ignore[untyped-decorator]
def grouped_linear(x: Tensor, chosen: Tensor, packed: Tensor, spec: str, count: int, outputs: int) -> Tensor:
    """From [tokens, 1 or choices, inputs] and [tokens, choices] to [tokens, choices, outputs].

    A choice of none of the `count` matrices gives zeros, as transformers wants for an expert on another device.
    """
    y = narrow(x).new_empty(_shape(x, chosen, packed, spec, count, outputs))
    if y.numel():
        alone = _multiplying(spec, dtype_of(y.dtype), x.shape[1], chosen.shape[1], count, outputs, x.device)
        alone.run(packed, narrow(x), chosen.long(), y)
    return y.to(x.dtype)


@custom_op("bitlathe::grouped_linear_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _backward(gradient: Tensor, chosen: Tensor, packed: Tensor, spec: str, count: int) -> Tensor:
    matrices = dequantize(packed, spec, gradient.dtype).unflatten(0, (count, -1))[:, : gradient.shape[2]]
    result = gradient.new_zeros(*chosen.shape, matrices.shape[2])
    for expert, matrix in enumerate(matrices):
        result[chosen == expert] = gradient[chosen == expert] @ matrix
    return result


def _shape(x: Tensor, chosen: Tensor, packed: Tensor, spec: str, count: int, outputs: int) -> tuple[int, ...]:
    check_operands(x, packed, chosen)
    columns = Spec.of(spec).matrix[1]
    if chosen.dim() != 2 or x.shape not in ((chosen.shape[0], 1, columns), (*chosen.shape, columns)):
        raise ShapeError(
            f"the experts got an input of {tuple(x.shape)} and choices of {tuple(chosen.shape)}. They take "
            f"[tokens, {columns}] and [tokens, choices]."
        )
    if count > MOST_KEYS:
        raise ShapeError(f"this layer has {count:,} experts, and can have at most {MOST_KEYS:,}. Name it in skip.")
    return *chosen.shape, outputs


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, chosen, packed, ctx.spec, ctx.count, _ = inputs
    ctx.shape = x.shape
    ctx.save_for_backward(chosen, packed)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(gradient, *ctx.saved_tensors, ctx.spec, ctx.count).sum_to_size(ctx.shape), *[None] * 5


grouped_linear.register_fake(lambda x, *others: x.new_empty(_shape(x, *others)))
grouped_linear.register_autograd(_gradients, setup_context=_remember)
_backward.register_fake(
    lambda gradient, chosen, _, spec, count: gradient.new_empty(*chosen.shape, Spec.of(spec).matrix[1])
)


def _multiply(g: Graph, spec: Spec, weight: Buffer, x: Buffer, chosen: Buffer, count: int, outputs: int) -> Buffer:
    keys = nn.elementwise(g, "keys", lambda key: maximum(minimum(key.cast(i64), count - 1), 0), chosen)
    runs, choices, is_sorted = sort_into_runs(g, keys, count), x.shape[1], x.shape[1] is not lift(1)

    def row(i: Expr, column: Expr) -> Expr:
        entry = runs.order[i].cast(i64) if is_sorted else i
        return x[entry // choices, entry % choices, column]

    def element(token: Expr, choice: Expr, n: Expr) -> Expr:
        total = y[runs.places[token, choice].cast(i64), n]
        return select(chosen[token, choice].cast(i64).equals(keys[token, choice]), total, 0).cast(x.dtype)

    rows = nn.convert(g, g.compute("rows", (x.shape[0] * choices, x.shape[2]), row), spec.activations)
    y = experts.grouped_linear(g, rows, weight, outputs, runs, is_sorted)
    return g.compute("y", (*chosen.shape, outputs), element)


@rule(torch.ops.bitlathe.grouped_linear.default)
def _rule(site: Site, x: Buffer, chosen: Buffer, packed: Buffer, text: str, count: int, outputs: int) -> Buffer:
    check_factors(x)
    return _multiply(site.g, spec := Spec.of(text), weight_at(site, packed, spec), x, chosen, count, outputs)


@lru_cache(maxsize=256)
def _multiplying(
    text: str, dtype: DType, rows: int, choices: int, count: int, outputs: int, device: torch.device
) -> Alone:
    g, spec, tokens = Graph(), Spec.of(text), Size("tokens")
    x, chosen = array("x", dtype, tokens, rows, spec.matrix[1]), array("chosen", i64, tokens, choices)
    y = _multiply(g, spec, weight := spec.buffer(), x, chosen, count, outputs)
    return Alone(g, [weight, x, chosen], [y], device)
