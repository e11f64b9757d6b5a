"""Make each product's constant factor a weight, which is packed once for the template, and maybe quantised."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

from bitlathe.decode.decoder import Decoder
from bitlathe.formats.format import BF16, F16, F32, Format
from bitlathe.graph.fusion.contractions import Match, match_contraction
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.constants import Stages, is_worth_storing
from bitlathe.graph.passes.cse import eliminate_common_subexpressions
from bitlathe.graph.passes.inline import inline
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Cast, Expr, Var, ceil_div, lift, minimum, round_up, select, static
from bitlathe.ir.loops import Loops
from bitlathe.ir.operation import Operation
from bitlathe.ir.types import DType, bf16, f16, f32, float_type
from bitlathe.ir.walk import loads, substitute, variables

_CHANNEL_UNIT: Final = 32  # A pixel's converted channels are whole trips of every instruction.


def match_layer(operation: Operation, stages: Stages) -> Match | None:
    """A product in f32 whose w is constant."""
    found = None if stages.constants.isdisjoint(operation.reads) else match_contraction(operation, stages.late)
    if found is None or found.x.dtype != f32 or any(a.buffer.format for a in loads(found.w)):
        return None
    for layer in (found, found.swapped()):
        own = layer.batch, layer.columns, layer.depth
        if stages.is_constant(layer.w) and all(loops.is_static for loops in own):
            sources = {load.buffer for load in loads(layer.w)}
            return layer if is_worth_storing([loops.size for loops in own], sources) else None
    return None


def pack_weights(
    stages: Stages, pack: Callable[["Packer", Match], Compute], weights: Format | None, activations: Format | None
) -> None:
    """`pack` is the back end's choice for each layer. Layers that have one input then share its conversion."""
    packer = Packer(stages, Graph([], set(stages.late.temporaries)), weights, activations or F32)
    for operation in stages.late.operations:
        layer = match_layer(operation, stages)
        packer.g.operations.append(pack(packer, channels_last(layer)) if layer else operation)
    has_grown = len(packer.g.operations) > len(stages.late.operations)
    stages.late = inline(eliminate_common_subexpressions(packer.g)) if has_grown else packer.g


def packing_kernel(source: Compute, decoder: Decoder) -> Compute:
    """What writes a weight of floats into its plane, a strip at a time. Rows past the last repeat it."""
    (plane,), packing = decoder.planes, decoder.packing
    (batch, row, *depth), (batches, rows, *extents) = source.axes, source.shape
    # A GPU's strip may be higher than the interval between batches, and one must not write the next one's rows.
    lanes = packing.lanes if batches is lift(1) else math.gcd(packing.lanes, packing.shape[0] // static(batches))
    strips = ceil_div(rows, lanes)
    strip, lane = loop_variable("strip", strips), loop_variable("lane", lanes)
    n, k = substitute(source.place.indices, {row: strip * lanes + lane})
    value = substitute(source.value, {row: minimum(strip * lanes + lane, rows - 1)})
    place = plane[n // packing.lanes, k // packing.span, 0, packing.tile.layout.offset((n, k))]
    stored = value.cast(float_type(packing.format.element)).bitcast(plane.dtype)
    return Compute((batch, strip, *depth, lane), (batches, strips, *extents, lift(lanes)), place, stored)


@dataclass(frozen=True, slots=True)
class Packer:
    """The ways to give a layer its weight. `g` is the late graph so far."""

    stages: Stages
    g: Graph
    weights: Format | None
    activations: Format

    def format_of(self, layer: Match) -> Format:
        """A convolution's rows span several pixels, which are rounded one by one. So it takes no rotation."""
        if self.weights and not layer.is_linear:
            return replace(self.weights, rotation=None)
        return self.weights or {f16: F16, bf16: BF16}.get(stored_type(layer.w), F32)

    def with_weight(self, layer: Match, source: Match) -> Match:
        """`layer` is `source`, but its sum may be padded."""
        rows, columns = map(static, layer.weight_shape)
        weight = nn.weight(loads(source.w)[0].buffer.name, (rows, columns), self.format_of(source))
        batch, row = loop_variable("batch", layer.batch.size), loop_variable("row", layer.columns.size)
        place = weight[batch * (rows // static(layer.batch.size)) + row, layer.depth.position]
        loops = source.depth.bound(layer.depth.variables)
        value = substitute(source.fixed(source.w), layer.batch.at(batch) | layer.columns.at(row) | loops)
        shape = layer.batch.size, layer.columns.size, *source.depth.extents
        self.stages.weights[weight] = Compute((batch, row, *layer.depth.variables), shape, place, value)
        return replace(layer, w=weight[layer.weight_indices])


def laid_out(layer: Match, stages: Stages) -> Match:
    """The layer with its constant as a plain array, with the result's axes last."""
    loops = layer.depth + layer.batch + layer.columns
    own = compute("weight", loops.extents, lambda *i: layer.fixed(substitute(layer.w, loops.bound(i))))
    return replace(layer, w=stages.hoist(own)[loops.variables])


def with_converted(g: Graph, layer: Match, activations: Format) -> Match | None:
    """With each pixel's channels as a row of activations, which every tap that falls on it reads."""
    x, (*taps, channel), channels = layer.fixed(layer.x), layer.depth.variables, static(layer.depth.extents[-1])
    width = round_up(channels, _CHANNEL_UNIT) if taps else channels
    subscripts = (pair for load in loads(x) for pair in zip(load.indices, load.buffer.shape, strict=True))
    sliding = {index: extent for index, extent in subscripts if not variables(index).isdisjoint(taps)}
    spans = Loops(tuple(loop_variable("pixel", extent) for extent in sliding.values()), (*sliding.values(),))
    pixel = substitute(x, dict(zip(sliding, spans.variables, strict=True)))
    if width > 2 * channels or channel in variables(*sliding) or not variables(pixel).isdisjoint(taps):
        return None
    rows = (layer.batch + layer.rows).among(variables(pixel)) + spans

    def element(row: Expr, column: Expr) -> Expr:
        if width == channels:
            return substitute(pixel, rows.at(row) | {channel: column})
        return select(column < channels, substitute(pixel, rows.at(row) | {channel: minimum(column, channels - 1)}), 0)

    matrix = nn.convert(g, g.compute("pixels", (rows.size, width), element), activations)
    row, column = substitute(rows.position, spans.bound([*sliding])), loop_variable(channel.name, width)
    depth = Loops((*taps, column), (*layer.depth.extents[:-1], lift(width)))
    return replace(layer, x=matrix[row, column], depth=depth)


def channels_last(layer: Match) -> Match:
    """The sum ends with its longest loop that does not slide along with a row's, as a convolution's taps do."""
    subscripts = [variables(index) for load in loads(layer.x) for index in load.indices]
    sliding = {var for some in subscripts if not some.isdisjoint(layer.rows.variables) for var in some}

    def merit(loop: tuple[Var, Expr]) -> tuple[bool, int]:
        return loop[0] not in sliding, static(loop[1])

    last, _ = max(reversed([*zip(layer.depth.variables, layer.depth.extents, strict=True)]), key=merit)
    return replace(layer, depth=layer.depth.ending_with(last))


def stored_type(factor: Expr) -> DType:
    """The type of a factor before it is widened."""
    return factor.source.dtype if isinstance(factor, Cast) else factor.dtype
