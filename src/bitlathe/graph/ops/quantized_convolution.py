"""A convolution whose weight is quantised already."""

from collections.abc import Sequence
from dataclasses import replace

from bitlathe.formats.format import F32, Format
from bitlathe.graph.fusion.contractions import match_contraction
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.convolution import convolution
from bitlathe.graph.passes.pack_weights import with_converted
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Buffer, Load, flatten, lift
from bitlathe.ir.simplify import simplify


def quantized_convolution(
    g: Graph,
    x: Buffer,
    weight: Buffer,
    shape: Sequence[int],
    activations: Format,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Buffer:
    """The `weight` is a matrix of the `shape` [filters, taps..., channels / groups]. `x` is f32.

    Where the template cannot take it as it is packed, as in a depthwise convolution, it is decoded first. Activations
    are rounded only where a pixel's channels need no padding to be read as they are converted.
    """
    filters, *taps, channels = map(lift, shape)
    decoded = compute(
        "decoded", (filters, channels, *taps), lambda f, c, *tap: weight[f, flatten((*tap, c), (*taps, channels))]
    )
    inner = Graph()
    y = convolution(inner, x, inner.create(decoded), strides, padding, dilation, groups)
    for operation in inner.operations:
        assert isinstance(operation, Compute)
        g.create(_as_packed(g, operation, decoded, activations) if decoded.output in operation.reads else operation)
    return y


def _as_packed(g: Graph, product: Compute, decoded: Compute, activations: Format) -> Compute:
    if (layer := match_contraction(product, g)) is None or not layer.columns.variables:
        return product
    assert isinstance(layer.w, Load)
    w, has_channels = simplify(layer.fixed(decoded.at(*layer.w.indices)[1])), decoded.shape[1] is not lift(1)
    layer = replace(
        layer, w=w, depth=layer.depth.ending_with(layer.depth.variables[0]) if has_channels else layer.depth
    )
    if not (isinstance(w, Load) and layer.is_in_order(w)):
        return product
    converted = with_converted(g, layer, activations) if activations != F32 and has_channels else None
    layer = converted if converted and converted.depth.size is layer.depth.size else layer
    return replace(layer, w=w.buffer[layer.weight_indices]).rebuilt()
