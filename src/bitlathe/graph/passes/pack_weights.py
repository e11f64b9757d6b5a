"""Make each product's constant factor a weight, which is packed once for the template, and maybe quantised."""

from dataclasses import dataclass, replace
from typing import Final

from bitlathe.backends.cpu.gemm.view import Loops, is_computed
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.recipe import derive_recipe
from bitlathe.formats.format import BF16, F16, F32, Format
from bitlathe.graph.fusion.contractions import Match, match_contraction
from bitlathe.graph.graph import Graph, Operation
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.constants import Stages, is_worth_storing
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Cast, Expr, Load, Var, ceil_div, lift, minimum, round_up, select, static
from bitlathe.ir.types import DType, bf16, f16, f32, float_type
from bitlathe.ir.walk import loads, substitute, variables
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

_CHANNEL_UNIT: Final = 32  # A pixel's converted channels are whole trips of every instruction.


def match_layer(operation: Operation, stages: Stages) -> Match | None:
    """A product in f32 whose w is constant."""
    found = match_contraction(operation, stages.late)
    if found is None or found.x.dtype != f32 or any(a.buffer.format for a in loads(found.w)):
        return None
    for layer in (found, found.swapped()):
        own = layer.batch, layer.columns, layer.depth
        if stages.is_constant(layer.w) and all(loops.is_static for loops in own):
            sources = {load.buffer for load in loads(layer.w)}
            return layer if is_worth_storing([loops.size for loops in own], sources) else None
    return None


def pack_weights(stages: Stages, target: Cpu | Gpu, weights: Format | None, activations: Format | None) -> None:
    packer = _Packer(stages, Graph([], set(stages.late.temporaries)), target, weights, activations or F32)
    for operation in stages.late.operations:
        layer = match_layer(operation, stages)
        packer.g.operations.append(packer.packed(channels_last(layer)) if layer else operation)
    stages.late = packer.g


def packing_kernel(source: Compute, decoder: Decoder) -> Compute:
    """What writes a weight of floats into its plane, a strip at a time. Rows past the last repeat it."""
    (plane,), packing = decoder.planes, decoder.packing
    (batch, row, *depth), (batches, rows, *extents) = source.axes, source.shape
    strips, lanes = ceil_div(rows, packing.lanes), packing.lanes
    strip, lane = loop_variable("strip", strips), loop_variable("lane", lanes)
    n, k = substitute(source.place.indices, {row: strip * lanes + lane})
    value = substitute(source.value, {row: minimum(strip * lanes + lane, rows - 1)})
    place = plane[n // lanes, k // packing.span, 0, packing.tile.layout.offset((n, k))]
    stored = value.cast(float_type(packing.format.element)).bitcast(plane.dtype)
    return Compute((batch, strip, *depth, lane), (batches, strips, *extents, lift(lanes)), place, stored)


@dataclass(frozen=True, slots=True)
class _Packer:
    stages: Stages
    g: Graph
    target: Cpu | Gpu
    weights: Format | None
    activations: Format

    def packed(self, layer: Match) -> Compute:
        is_linear = len(layer.depth.variables) == 1 and not layer.batch.variables
        if not layer.columns.variables or (isinstance(self.target, Gpu) and not is_linear and not self.weights):
            return laid_out(layer, self.stages).rebuilt()
        format = self.weights or {f16: F16, bf16: BF16}.get(_stored_type(layer.w), F32)
        if isinstance(self.target, Gpu):
            return self.as_linear(layer, format) if is_linear else self.with_weight(layer, layer, format).rebuilt()
        operand = derive_recipe(format, self.target).instruction.activations.element
        is_native = isinstance(layer.x, Cast) and _stored_type(layer.x) == operand
        # A convolution reads each pixel many times, so what it computes of one is stored.
        converts = self.activations != F32 or is_native or (not is_linear and is_computed(layer.x))
        converted = with_converted(self.g, layer, self.activations) if converts else None
        return self.with_weight(converted or layer, layer, format).rebuilt()

    def with_weight(self, layer: Match, source: Match, format: Format) -> Match:
        """`layer` is `source`, but its sum may be padded."""
        rows, columns = map(static, layer.weight_shape)
        weight = nn.weight(loads(source.w)[0].buffer.name, (rows, columns), format)
        batch, row = loop_variable("batch", layer.batch.size), loop_variable("row", layer.columns.size)
        place = weight[batch * (rows // static(layer.batch.size)) + row, layer.depth.position]
        loops = source.depth.bound(layer.depth.variables)
        value = substitute(source.fixed(source.w), layer.batch.at(batch) | layer.columns.at(row) | loops)
        shape = layer.batch.size, layer.columns.size, *source.depth.extents
        self.stages.weights[weight] = Compute((batch, row, *layer.depth.variables), shape, place, value)
        return replace(layer, w=weight[layer.weight_indices])

    def as_linear(self, layer: Match, format: Format) -> Compute:
        """A product of two matrices, which is what a GPU's template takes, and a view of it."""
        weight, converted = self.with_weight(layer, layer, format).w, with_converted(self.g, layer, self.activations)
        assert isinstance(weight, Load) and converted and isinstance(converted.x, Load)
        y = nn.linear(self.g, converted.x.buffer, weight.buffer)
        return replace(layer.definition, value=y[converted.x.indices[0], weight.indices[0]])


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


def _stored_type(factor: Expr) -> DType:
    return factor.source.dtype if isinstance(factor, Cast) else factor.dtype
