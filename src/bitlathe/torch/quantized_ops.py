"""The operators of quantised layers. Each is one piece of graph: run alone in eager mode, and as a rule when compiled.

They take a weight as its packed bytes and the text of its `Spec`. Gradients pass straight through any rounding.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final, TypeAlias

import torch
from torch.library import custom_op

from bitlathe.errors import BitlatheError, DeviceError, ShapeError
from bitlathe.frontends.autograd import may_skip_dispatch
from bitlathe.frontends.linear import add_layer, check_shapes, run_linear
from bitlathe.frontends.torch_threads import pytorch_threads
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.arrays import reshape
from bitlathe.graph.ops.convolution import padded
from bitlathe.graph.ops.quantized_convolution import quantized_convolution
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Index, Size
from bitlathe.ir.types import DType, f32, i64
from bitlathe.torch.alone import Alone
from bitlathe.torch.operators.indexing import checked
from bitlathe.torch.operators.products import check_factors
from bitlathe.torch.operators.table import Site, rule
from bitlathe.torch.packed import Spec, weight_in
from bitlathe.torch.values import dtype_of

Tensor: TypeAlias = torch.Tensor

_FIXED_SHAPES: Final = 4  # An eager convolution has faster code for so many shapes. Any later ones share one program.


def linear(x: Tensor, packed: Tensor, bias: Tensor | None, spec: str) -> Tensor:
    is_recorded = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    return (_linear if not is_recorded and may_skip_dispatch(x, packed, bias) else _linear_op)(x, packed, bias, spec)


def _linear(x: Tensor, packed: Tensor, bias: Tensor | None, spec: str) -> Tensor:
    check_operands(x, packed, bias)
    if (own := Spec.of(spec)).fixed_point:
        y, inputs = (
            narrow(x).new_empty(_linear_shape(x, packed, bias, spec)),
            [narrow(x).reshape(-1, x.shape[-1]), narrow(bias)],
        )
        _multiplying(spec, tuple(dtype_of(each.dtype) for each in inputs), x.device).run(
            packed, *inputs, y.view(-1, y.shape[-1])
        )
        return y.to(x.dtype)
    with pytorch_threads() as threads:
        y = run_linear(narrow(x), weight_in(packed, own.packing), bias, own.activations, None, threads)
    return y if y.dtype == x.dtype else y.to(x.dtype)


_linear_op: Final = custom_op("bitlathe::linear", _linear, mutates_args=())


@custom_op("bitlathe::convolution", mutates_args=())  # type: ignore[untyped-decorator]
def convolution(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    spec: str,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    settings = tuple(strides), tuple(padding), tuple(dilation), groups
    y = narrow(x).new_empty(_convolution_shape(x, packed, bias, spec, *settings))
    inputs = [narrow(x)] if bias is None else [narrow(x), narrow(bias)]
    if not y.numel():
        return y.to(x.dtype)
    dtypes, shapes = tuple(dtype_of(each.dtype) for each in inputs), _shapes_met(spec, settings)
    if len(shapes) < _FIXED_SHAPES:
        shapes.add(tuple(x.shape))
    alone = _convolving(spec, dtypes, settings, tuple(x.shape) if x.shape in shapes else None, x.device)
    alone.run(packed, *inputs, y)
    return y.to(x.dtype)


@custom_op("bitlathe::dequantize", mutates_args=())  # type: ignore[untyped-decorator]
def dequantize(packed: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    """The decoded weight, in the shape of `Spec.matrix`."""
    matrix = packed.new_empty(Spec.of(spec).matrix, dtype=torch.float32)
    _decoding(spec, packed.device).run(packed, matrix)
    return matrix.to(dtype)


@custom_op("bitlathe::take_rows", mutates_args=())  # type: ignore[untyped-decorator]
def take_rows(packed: Tensor, spec: str, rows: Tensor) -> Tensor:
    """Some rows of the matrix, in f32."""
    count, width = Spec.of(spec).matrix
    check_operands(taken := packed.new_empty(len(rows), width, dtype=torch.float32), packed, rows)
    if len(rows) and not 0 <= rows.min() <= rows.max() < count:
        raise IndexError(f"an index is out of range for a table of {count:,} rows")
    _taking_rows(spec, packed.device).run(packed, rows.long(), taken)
    return taken


def narrow(x: Tensor) -> Tensor:
    """f64 as f32, which is the widest type that the kernels take."""
    return x.float() if x.dtype == torch.float64 else x


def check_operands(x: Tensor, packed: Tensor, bias: Tensor | None) -> None:
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        raise BitlatheError(f"the input of a quantised layer is of {x.dtype}. Cast it to a float of 16 bits or more.")
    if packed.device != x.device or (bias is not None and bias.device != x.device):
        raise DeviceError(
            f"the input is on {x.device}, but not all of its quantised layer is. Move them to one device."
        )


def _linear_shape(x: Tensor, packed: Tensor, bias: Tensor | None, spec: str) -> tuple[int, ...]:
    check_operands(x, packed, bias)
    check_shapes(tuple(x.shape), matrix := Spec.of(spec).matrix, None if bias is None else tuple(bias.shape))
    return *x.shape[:-1], matrix[0]


def _convolution_shape(x: Tensor, packed: Tensor, bias: Tensor | None, spec: str, *settings: Any) -> tuple[int, ...]:
    check_operands(x, packed, bias)
    (filters, *taps, channels), (strides, padding, dilation, groups) = Spec.of(spec).shape, settings
    spans = zip(x.shape[2:], taps, strides, padding, dilation, strict=False)
    image = [(size + 2 * margin - (count - 1) * apart - 1) // step + 1 for size, count, step, margin, apart in spans]
    if x.dim() != len(taps) + 2 or x.shape[1] != channels * groups or any(size < 1 for size in image):
        raise ShapeError(
            f"the input has shape {tuple(x.shape)}, but this convolution takes [batch, {channels * groups} channels, "
            f"{len(taps)} more axes], with room for a window of {tuple(taps)}."
        )
    if bias is not None and bias.shape != (filters,):
        raise ShapeError(f"bias has shape {tuple(bias.shape)}, but this convolution needs ({filters},).")
    return x.shape[0], filters, *image


_linear_op.register_fake(lambda x, *others: x.new_empty(_linear_shape(x, *others)))
convolution.register_fake(lambda x, *others: x.new_empty(_convolution_shape(x, *others)))
take_rows.register_fake(lambda x, spec, rows: x.new_empty(rows.shape[0], Spec.of(spec).matrix[1], dtype=torch.float32))
dequantize.register_fake(lambda packed, spec, dtype: packed.new_empty(Spec.of(spec).matrix, dtype=dtype))


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, packed, _, ctx.spec, *ctx.settings = inputs
    ctx.shape = x.shape
    ctx.save_for_backward(packed)


def _linear_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (packed,), (wants_x, _, wants_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
    of_x = gradient @ dequantize(packed, ctx.spec, gradient.dtype) if wants_x else None
    return of_x, None, gradient.reshape(-1, gradient.shape[-1]).sum(0) if wants_bias else None, None


def _convolution_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (packed,), (wants_x, _, wants_bias, *others), of_x = ctx.saved_tensors, ctx.needs_input_grad, None
    if wants_x:
        weight = dequantize(packed, ctx.spec, gradient.dtype).view(Spec.of(ctx.spec).shape).movedim(-1, 1)
        transposed = torch.nn.grad.conv1d_input if weight.dim() == 3 else torch.nn.grad.conv2d_input
        of_x = transposed(ctx.shape, weight.contiguous(), gradient, *ctx.settings)
    return of_x, None, gradient.sum([0, *range(2, gradient.dim())]) if wants_bias else None, *[None] * len(others)


_linear_op.register_autograd(_linear_gradients, setup_context=_remember)
convolution.register_autograd(_convolution_gradients, setup_context=_remember)


def _convolve(g: Graph, spec: Spec, weight: Buffer, x: Buffer, bias: Buffer | None, *settings: Any) -> Buffer:
    strides, padding, *others = settings
    if fixed := spec.fixed_point:
        source, padding = padded(g, fixed.encoded(g, x), padding, fixed.zero), [0] * len(padding)
    else:
        source = x
    wide = source if source.dtype == f32 else nn.elementwise(g, x.name, lambda value: value.cast(f32), source)
    y = quantized_convolution(g, wide, weight, spec.shape, spec.activations, strides, padding, *others)
    return _finished(g, spec, y, bias, x.dtype)


def _multiply(g: Graph, spec: Spec, weight: Buffer, x: Buffer, bias: Buffer | None) -> Buffer:
    if not spec.fixed_point:
        return add_layer(g, x, weight, bias, spec.activations)
    wide = nn.elementwise(g, x.name, lambda byte: byte.cast(f32), spec.fixed_point.encoded(g, x))
    return _finished(g, spec, nn.linear(g, wide, weight), bias, x.dtype)


def _finished(g: Graph, spec: Spec, y: Buffer, bias: Buffer | None, dtype: DType) -> Buffer:
    """Apply any input scale, add the bias and cast. A calibrated layer's bias already corrects for the zero point."""

    def element(*point: Expr) -> Expr:
        value = y[point] * spec.fixed_point.scale if spec.fixed_point else y[point]
        return (value + bias[point[1]].cast(f32) if bias else value).cast(dtype)

    return g.compute("y", y.shape, element)


def _decode(g: Graph, weight: Buffer) -> Buffer:
    return g.compute("decoded", weight.shape, lambda *i: weight[i])


def weight_at(site: Site, packed: Buffer, spec: Spec) -> Buffer:
    return site.weights.setdefault(packed, spec.buffer(packed.name))


@rule(torch.ops.bitlathe.linear.default)
def _linear_rule(site: Site, x: Buffer, packed: Buffer, bias: Buffer | None, text: str) -> Buffer:
    check_factors(x)
    spec, rows = Spec.of(text), reshape(site.g, x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return _multiply(site.g, spec, weight_at(site, packed, spec), rows, bias)


@rule(torch.ops.bitlathe.convolution.default)
def _convolution_rule(site: Site, x: Buffer, packed: Buffer, bias: Buffer | None, text: str, *settings: Any) -> Buffer:
    check_factors(x)
    if (fixed := (spec := Spec.of(text)).fixed_point) and x in site.g.temporaries:
        site.rounded[x] = nn.elementwise(
            site.g, x.name, lambda byte: fixed.value(byte).cast(x.dtype), fixed.encoded(site.g, x)
        )
    return _convolve(site.g, spec, weight_at(site, packed, spec), x, bias, *settings)


@rule(torch.ops.bitlathe.dequantize.default)
def _dequantize_rule(site: Site, packed: Buffer, text: str, _: Any) -> Buffer:
    return _decode(site.g, weight_at(site, packed, Spec.of(text)))


@rule(torch.ops.bitlathe.take_rows.default)
def _rows_rule(site: Site, packed: Buffer, text: str, rows: Buffer) -> Buffer:
    table = weight_at(site, packed, Spec.of(text))
    return nn.take_rows(site.g, table, checked(site, rows, table.shape[0]))


@lru_cache(maxsize=256)
def _multiplying(text: str, dtypes: tuple[DType, ...], device: torch.device) -> Alone:
    g, spec = Graph(), Spec.of(text)
    x, bias = array("x", dtypes[0], Size("rows"), spec.matrix[1]), array("bias", dtypes[1], spec.matrix[0])
    return Alone(g, [weight := spec.buffer(), x, bias], [_multiply(g, spec, weight, x, bias)], device)


@lru_cache(maxsize=256)
def _taking_rows(text: str, device: torch.device) -> Alone:
    g, table, rows = Graph(), Spec.of(text).buffer(), array("rows", i64, Size("rows"))
    return Alone(g, [table, rows], [nn.take_rows(g, table, rows)], device)


@lru_cache(maxsize=256)
def _shapes_met(text: str, settings: tuple[Any, ...]) -> set[tuple[int, ...]]:
    return set()


@lru_cache(maxsize=256)
def _convolving(
    text: str, dtypes: tuple[DType, ...], settings: tuple[Any, ...], shape: tuple[int, ...] | None, device: torch.device
) -> Alone:
    """With no `shape`, for any number of images of any size."""
    g, spec = Graph(), Spec.of(text)
    (filters, *taps, channels), groups = spec.shape, settings[-1]
    any_shape: tuple[Index, ...] = (Size("batch"), channels * groups, *(Size("length") for _ in taps))
    x = array("x", dtypes[0], *(any_shape if shape is None else shape))
    bias = array("bias", dtypes[1], filters) if dtypes[1:] else None
    y = _convolve(g, spec, weight := spec.buffer(), x, bias, *settings)
    return Alone(g, [weight, x, bias] if bias else [weight, x], [y], device)


@lru_cache(maxsize=256)
def _decoding(text: str, device: torch.device) -> Alone:
    g, weight = Graph(), Spec.of(text).buffer()
    return Alone(g, [weight], [_decode(g, weight)], device)
