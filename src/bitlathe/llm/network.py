"""What every architecture builds its graph from: a step's inputs, a checkpoint's tensors and the shared layers."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitlathe.backends.registry import backend_for
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Int
from bitlathe.formats.format import BF16, F16, F32, Format
from bitlathe.formats.names import activation_format
from bitlathe.formats.stacked import stacked
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.rounding import nearest_level
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Size, static
from bitlathe.ir.types import f32, i64
from bitlathe.llm.caches import Caches
from bitlathe.llm.precision import Precision, Role, default_activations
from bitlathe.llm.ranges import (
    Bound,
    fits_f16,
    norm_bound,
    projection_bound,
    rotated_bound,
    sum_bound,
    table_bound,
)
from bitlathe.llm.rope import Rope, short_context
from bitlathe.llm.stacks import Rearranged, Stack
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

WIDEST_HEAD: Final = 1024


@dataclass(frozen=True, slots=True)
class Geometry:
    """What the engine must know of any architecture."""

    vocabulary: int
    context: int
    ropes: tuple[Rope, ...]

    @property
    def short_context(self) -> int:
        return short_context(self.ropes)

    @property
    def frequencies(self) -> NDArray[np.float32]:
        """The frequencies of every RoPE. There are none if positions are learned."""
        return np.concatenate([np.zeros(0, np.float32), *(rope.frequencies for rope in self.ropes)])


class Attended(NamedTuple):
    """What one layer's attention takes for each position that it sees."""

    window: int | None
    nbytes: float  # Of its cache.
    products: int  # For each token.


class Network:
    """The graph of one step, while it is built. A step is any number of tokens from any number of sequences."""

    def __init__(self, geometry: Geometry, tensors: Tensors, precision: Precision, target: Cpu | Gpu) -> None:
        self.graph, self.geometry, self.tensors, self.precision = Graph(), geometry, tensors, precision
        self.target, self.backend = target, backend_for(target)
        tokens = Size("tokens")
        self.tokens = array("tokens", i64, tokens)
        self.positions = array("positions", i64, tokens)  # Those of a long sequence count from `short_context`.
        self.picks = array("picks", i64, Size("picked"))  # The tokens whose logits are wanted.
        self.turns = array("turns", f32, geometry.short_context + geometry.context, 2 * len(geometry.frequencies))
        self.page_size = self.backend.page_size
        self.caches = Caches(tokens, geometry.context, self.page_size)
        self.matrices: dict[Buffer, Stored] = {}  # These and the vectors are named as in the checkpoint.
        self.roles: dict[Buffer, Role] = {}  # Of the matrices that do not stay as they are stored by default.
        self.vectors: dict[Buffer, Stored] = {}
        self.derived: dict[Buffer, Callable[[], Array]] = {}  # Constants that are worked out from the checkpoint.
        self.inputs: dict[Buffer, Buffer] = {}  # What each matrix multiplies.
        self.residuals: dict[Buffer, Buffer] = {}  # What a matrix's product is added to, if it is.
        self.gathered: set[Buffer] = set()  # The matrices whose rows are looked up.
        self.stacks: dict[Buffer, Stack] = {}  # The weights that stand in the graph for experts' matrices.
        self.rearranged: dict[Buffer, Rearranged] = {}  # Those that stand for parts of another matrix.
        self.kept: dict[str, object] = {}  # What blocks leave for those of later layers.
        self.keeps_hidden = False  # Whether a multi-token head needs every token's last hidden state.
        self.hidden: Buffer | None = None  # Those states.
        self.attended: list[Attended] = []
        self.cache_format = precision.of_cache(tensors.main_format(), self.backend)
        self.rounds_attention = precision.rounds_attention(tensors.main_format(), self.backend)
        self.bounds: dict[Buffer, Bound] = {}  # Of those results for which one can be proved.
        self._normed: set[Buffer] = set()  # Their bounds also limit their lengths, as a `norm_bound` does.
        self._exact_inputs: set[Buffer] = set()  # The matrices whose inputs are not rounded by default.
        self._converted: dict[tuple[Buffer, Format], Buffer] = {}
        self._scaled: dict[tuple[Buffer, bytes], Buffer] = {}
        self._made_by: dict[Buffer, Buffer] = {}  # The matrix of each projection's result.

    @property
    def active_matrices(self) -> list[Buffer]:
        """The matrices that one token multiplies by. A layer's first experts stand for the chosen ones."""
        routed = (member for stack in self.stacks.values() for member in stack.members[: stack.choices])
        return [*self.inputs, *self.rearranged, *routed]

    @property
    def products(self) -> int:
        """The multiplications that one token takes."""
        return sum(math.prod(matrix.extents) for matrix in self.active_matrices)

    def matrix(self, name: str, rows: int, columns: int, role: Role = Role.LAYER) -> Buffer:
        stored = self.tensors.find(name, (rows, columns))
        matrix = nn.weight(name, (rows, columns), self.precision.of_weight(name, stored.format, role))
        self.matrices[matrix], self.roles[matrix] = stored, role
        return matrix

    def embeddings(
        self, name: str, head_name: str, width: int, is_tied: bool, role: Role = Role.HEAD
    ) -> tuple[Buffer, Buffer]:
        """The embedding and the output head. As in transformers, they are tied only if the checkpoint lacks one."""
        stored = [candidate for candidate in (name, head_name) if candidate in self.tensors]
        names = stored if is_tied and len(stored) == 1 else [name, head_name]
        matrices = [self.matrix(each, self.geometry.vocabulary, width, role) for each in names]
        if role is Role.FRAGILE_HEAD:
            self._exact_inputs.add(matrices[-1])
        return self._gathered(matrices[0]), matrices[-1]

    def table(self, name: str, rows: int, columns: int, role: Role | None = None) -> Buffer:
        """A token reads one row, so fewer bits gain no speed. With no `role`, it stays as stored unless it is named."""
        return self._gathered(self.matrix(name, rows, columns, role) if role else self._as_stored(name, rows, columns))

    def _as_stored(self, name: str, rows: int, columns: int) -> Buffer:
        stored = self.tensors.find(name, (rows, columns))
        matrix = nn.weight(name, (rows, columns), self.precision.named(name) or stored.format)
        self.matrices[matrix] = stored
        return matrix

    def _gathered(self, matrix: Buffer) -> Buffer:
        if self.matrices[matrix].order:
            raise ModelError(
                f"{matrix.name} is an embedding in act-order, which is not implemented. Leave it unquantised."
            )
        self.gathered.add(matrix)
        return matrix

    def vector(self, name: str, length: int) -> Buffer:
        vector = array(name, f32, length)
        self.vectors[vector] = self.tensors.find(name, (length,))
        return vector

    def filters(self, name: str, channels: int, taps: int) -> Buffer:
        """A depthwise convolution's weights, as [taps, channels]. Like a vector, they are never quantised."""
        filters = array(name, f32, taps, channels)
        self.vectors[filters] = self.tensors.find(name, (channels, taps))
        return filters

    def project(self, x: Buffer, weight: Buffer, bias: Buffer | None = None) -> Buffer:
        stored, ordered = self.matrices[weight], x
        if stored.order:
            columns = array(f"the order of {weight.name}", i64, weight.shape[1])
            self.derived[columns] = partial(checked_order, stored.order, columns.name)
            ordered = nn.take_columns(self.graph, x, columns)
        self.inputs[weight] = ordered
        scaled, format = self._by_channels(ordered, weight), self._activations(ordered, weight)
        if stored.input_scale and format == stored.activations:
            y = self._at_fixed_scale(scaled, weight, format, stored.input_scale)
            y = nn.add(self.graph, y, bias) if bias else y
        else:
            y = nn.linear(self.graph, self.rounded(scaled, weight), weight, bias)
        self._made_by[y] = weight
        if x in self._normed:
            self.bounds[y] = projection_bound(self.bounds[x], stored, self.vectors[bias] if bias else None)
        return y

    def _by_channels(self, x: Buffer, matrix: Buffer) -> Buffer:
        """`x` times any scales that a matrix has for its columns. Matrices whose scales are equal share the result."""
        stored = self.matrices[matrix]
        if not stored.channels or matrix.format != stored.format:
            return x
        if (key := (x, stored.channels().tobytes())) not in self._scaled:
            self.derived[scales := array(f"the channels of {matrix.name}", f32, matrix.shape[1])] = stored.channels
            self._scaled[key] = nn.elementwise(self.graph, x.name, operator.mul, x, scales)
        return self._scaled[key]

    def _at_fixed_scale(self, x: Buffer, weight: Buffer, format: Format, scale: float) -> Buffer:
        """A product whose inputs are rounded at a given scale. A format of the kernels' holds their levels exactly."""
        g, factor = self.graph, array(f"the scale of the inputs of {weight.name}", f32, 1)
        self.derived[factor] = partial(np.full, 1, scale)
        levels = nn.elementwise(g, "levels", lambda value: nearest_level(value / factor[0], format.element), x)
        held = nn.convert(g, levels, activation_format("mxint8") if format.element == Int(8) else BF16)
        return nn.elementwise(g, "product", lambda total: total * factor[0], nn.linear(g, held, weight))

    def rounded(self, x: Buffer, weight: Buffer) -> Buffer:
        """The input of a matrix, in the format that it takes. Projections of one input share this."""
        if (format := self._activations(x, weight)).group == "tensor":
            raise ModelError(
                f"{weight.name} cannot take activations in {format}: a scale that a step's tokens shared would let one "
                "sequence change another. Use a scale per token or per group, as with --activations int8_g32."
            )
        if (x, format) not in self._converted:
            self._converted[x, format] = nn.convert(self.graph, x, format)
        return self._converted[x, format]

    def _activations(self, x: Buffer, weight: Buffer) -> Format:
        assert weight.format is not None
        default = default_activations(
            weight.format, self.backend, lambda: x in self._normed and fits_f16(self.bounds[x])
        )
        default = F32 if weight in self._exact_inputs else default
        return self.precision.of_activations(weight.name, weight.format, self.matrices[weight], default)

    def linear(self, name: str, x: Buffer, outputs: int, has_bias: bool) -> Buffer:
        weight = self.matrix(f"{name}.weight", outputs, static(x.shape[1]))
        return self.project(x, weight, self.vector(f"{name}.bias", outputs) if has_bias else None)

    def project_heads(
        self, name: str, x: Buffer, outputs: int, source: Buffer, arrange: Callable[[Array], Array]
    ) -> Buffer:
        """Multiply each of [tokens, heads, size] by its own matrix, of the [heads, outputs, size] that `arrange` makes.

        That takes the values of the matrix `source`, whose groups may lie across them. So they are held as floats.
        """
        g, (heads, size) = self.graph, map(static, x.shape[1:])
        format, interval = stacked(source.format if source.format in (F32, BF16) else F16, (outputs, size))
        weight = nn.weight(f"{name}.weight", (heads * interval, size), format)
        self.rearranged[weight] = Rearranged(source, arrange)
        rounding = default_activations(format, self.backend, lambda: False)
        return nn.linear_by_head(g, x, weight, outputs, F32 if self.precision.activations == F32 else rounding)

    def scores(self, name: str, x: Buffer, count: int, has_bias: bool = False) -> Buffer:
        """A router's projection. It is small and its errors change the route, so by default it is not rounded."""
        self._exact_inputs.add(weight := self._as_stored(f"{name}.weight", count, static(x.shape[1])))
        return self.project(x, weight, self.vector(f"{name}.bias", count) if has_bias else None)

    def look_up(self, table: Buffer, rows: Buffer) -> Buffer:
        taken = self._by_channels(nn.take_rows(self.graph, table, rows), table)
        return self._as_normed(taken, table_bound(self.matrices[table]))

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        total = nn.add(self.graph, x, y)
        if y in self._made_by:
            self.residuals[self._made_by[y]] = x
        if self._normed.issuperset((x, y)):
            self._as_normed(total, sum_bound(self.bounds[x], self.bounds[y]))
        return total

    def rms_norm(self, name: str | None, x: Buffer, epsilon: float, offset: float = 0) -> Buffer:
        """Along the last axis. The gain is the named module's weight plus `offset`, or else 1."""
        width = static(x.shape[-1])
        gain = self.vector(f"{name}.weight", width) if name else None
        bound = norm_bound(width, self.vectors[gain], None, offset) if gain else norm_bound(width, None, None, 1)
        return self._as_normed(nn.rms_norm(self.graph, x, gain, epsilon, offset), bound)

    def layer_norm(self, name: str, x: Buffer, epsilon: float) -> Buffer:
        width = static(x.shape[-1])
        gain, bias = (self.vector(f"{name}.{part}", width) for part in ("weight", "bias"))
        bound = norm_bound(width, self.vectors[gain], self.vectors[bias])
        return self._as_normed(nn.layer_norm(self.graph, x, gain, bias, epsilon), bound)

    def _as_normed(self, y: Buffer, bound: Bound) -> Buffer:
        self._normed.add(y)
        self.bounds[y] = bound
        return y

    def bounded(self, y: Buffer, change: Callable[..., Array], *sources: Buffer) -> Buffer:
        """Return `y`, whose bound is a `change` of those of its `sources`, if they have any."""
        if all(x in self.bounds for x in sources):
            bounds = [(self.bounds[x], tuple(map(static, x.shape[1:]))) for x in sources]
            self.bounds[y] = lambda: change(*(np.broadcast_to(bound(), shape) for bound, shape in bounds))
        return y

    def is_picked(self, x: Buffer) -> bool:
        """Whether it has rows only for the picked tokens."""
        return x.shape[0] is self.picks.shape[0]

    def split(self, x: Buffer, *widths: int) -> list[Buffer]:
        """Cut the last axis into parts of these widths."""

        def part(start: int, width: int) -> Buffer:
            y = self.graph.compute(x.name, (*x.shape[:-1], width), lambda *i: x[*i[:-1], start + i[-1]])
            return self.bounded(y, lambda bound: bound[..., start : start + width], x)

        return [x] if len(widths) == 1 else list(map(part, accumulate(widths, initial=0), widths))

    def heads(self, x: Buffer, size: int) -> Buffer:
        """From [tokens, heads * size] to [tokens, heads, size]."""
        shape = x.shape[0], static(x.shape[1]) // size, size
        y = self.graph.compute(x.name, shape, lambda t, h, i: x[t, h * size + i])
        return self.bounded(y, lambda bound: bound.reshape(-1, size), x)

    def merge_heads(self, x: Buffer) -> Buffer:
        return nn.reshape_rows(self.graph, x, static(x.shape[1]) * static(x.shape[2]))

    def rotate(self, x: Buffer, rope: Rope | None) -> Buffer:
        if rope is None:
            return x
        ropes, pairs = self.geometry.ropes, len(rope.frequencies)
        first = sum(2 * len(each.frequencies) for each in ropes[: ropes.index(rope)])
        positions = self.positions
        if self.is_picked(x):
            positions = self.graph.compute("positions", self.picks.shape, lambda row: self.positions[self.picks[row]])
        y = nn.rotate(self.graph, x, positions, self.turns, first, pairs)
        return self.bounded(y, partial(rotated_bound, pairs, rope.amplitude), x)


def checked_order(order: Callable[[], Array], name: str) -> Array:
    if not np.array_equal(np.sort(columns := order()), np.arange(len(columns))):  # They become addresses.
        raise ModelError(f"{name} does not name each column once. Download the model again.")
    return columns
