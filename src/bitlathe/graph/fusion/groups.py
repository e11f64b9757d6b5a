"""Give each operation to a template or to the rules, with its epilogue fused in and its operands' storage chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Final, TypeAlias

from bitlathe.backends.cpu.attention.merge import Merge
from bitlathe.backends.cpu.attention.template import Attention
from bitlathe.backends.cpu.custom import Custom
from bitlathe.backends.cpu.encode import Encode
from bitlathe.backends.cpu.fused import Fused
from bitlathe.backends.cpu.gemm.template import Contraction
from bitlathe.backends.cpu.gemm.view import Epilogue, View
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.backends.cpu.passes.share_tiles import Blocked, share_tiles
from bitlathe.decode.activations import ActivationLayout, Activations, derive_feed
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.warp_feeds import allocate_for_warps, derive_warp_feed
from bitlathe.errors import InvalidIRError
from bitlathe.formats.format import F32
from bitlathe.formats.names import parse_format
from bitlathe.graph.fusion.contractions import (
    Match,
    as_epilogue,
    match_contraction,
    plain_epilogue,
    runs_along_batch,
    with_lanes,
)
from bitlathe.graph.graph import Graph, Operation, readers_of, reads, writers_of
from bitlathe.graph.passes.halos import match_padding
from bitlathe.graph.weights import Weights
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Cast, Expr, Load, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Parameter
from bitlathe.ir.types import bf16, f16, f32
from bitlathe.ir.walk import substitute
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

Group: TypeAlias = ByRule | Encode | Contraction | Attention | Merge | Fused | Custom

_WIDEST_FUSED_GROUP: Final = 128  # Tasks any wider would be too few to share out evenly.


@dataclass(frozen=True, slots=True)
class Grouped:
    groups: list[Group]  # In program order. Each becomes one kernel.
    temporaries: set[Buffer]
    weights: dict[Buffer, Decoder]
    arguments: dict[Parameter, Buffer | Expr] = field(default_factory=dict)  # For parameters that only stand for them.


@dataclass(frozen=True, slots=True)
class _Host:
    """A product that does the work of its one reader."""

    product: Match
    reader: Compute
    epilogue: Epilogue
    border: Compute | None  # What is left of a reader that pads.


def form_groups(graph: Graph, target: Cpu | Gpu, weights: dict[Buffer, Decoder] | None = None) -> Grouped:
    """It adds to `weights`, which other parts of the graph may have begun."""
    return _Grouper(graph, target, {} if weights is None else weights).run(
        share_tiles(graph, target) if isinstance(target, Cpu) else ()
    )


class _Grouper:
    def __init__(self, graph: Graph, target: Cpu | Gpu, weights: dict[Buffer, Decoder]) -> None:
        self.graph, self.target, self.readers = graph, target, readers_of(graph)
        self.writers, self.positions = writers_of(graph), {id(op): at for at, op in enumerate(graph.operations)}
        self.result = Grouped([], set(graph.temporaries), weights)
        self.weights = Weights(weights, target)
        computes = [operation for operation in graph.operations if isinstance(operation, Compute)]
        casts = ((op.output, op.value.source.dtype) for op in computes if isinstance(op.value, Cast))
        self.widened = {buffer: dtype for buffer, dtype in casts if dtype in (f16, bf16)}
        self.feeds: dict[tuple[Buffer, ActivationLayout], Activations] = {}
        self.products: dict[int, Match] = {}  # By the identity of the operation.

    def run(self, blocks: Sequence[Blocked] = ()) -> Grouped:
        blocked = {id(operation): block for block in blocks for operation in block.operations}
        alone = (operation for operation in self.graph.operations if id(operation) not in blocked)
        self.products = {id(op): found for op in alone if (found := self.match(op))}
        read_by_blocks = {buffer for block in blocks for operation in block.operations for buffer in reads(operation)}
        free = (found for found in self.products.values() if found.definition.output not in read_by_blocks)
        hosts = {id(h.reader): h for h in map(self.host, free) if h}  # Of two products with one reader, the later wins.
        deferred = {id(host.product.definition) for host in hosts.values()}

        for operation in self.graph.operations:
            if block := blocked.get(id(operation)):
                if operation is block.operations[-1]:
                    self.result.groups.append(self.fused(block))
            elif isinstance(operation, Attention):
                self.result.groups.append(replace(operation, value=self.weights.decoded(operation.value)))
            elif host := hosts.get(id(operation)):
                self.add_host(host)
            elif operation.output.format is not None:
                columns, value = static(operation.shape[1]), self.weights.decoded(operation.value)
                for encoded in self.allocate_for_readers(operation.output):
                    self.result.groups.append(Encode(operation.axes, columns, value, encoded))
            elif id(operation) in self.products and id(operation) not in deferred:
                self.add_contraction(self.products[id(operation)], plain_epilogue(operation))
            elif id(operation) not in deferred:
                self.result.groups.append(ByRule(replace(operation, value=self.weights.decoded(operation.value))))
        return self.result

    def fused(self, block: Blocked) -> Fused:
        groups = _Grouper(block.body, self.target, self.result.weights).run().groups
        members = tuple(group for group in groups if isinstance(group, ByRule | Encode | Contraction))
        return Fused(block.rows, block.block, block.start, members)

    def match(self, operation: Operation) -> Match | None:
        """A GPU's template sums in f32, with only its rows symbolic. Only a converted matrix meets a packed weight."""
        found = match_contraction(operation, self.graph)
        if not found or isinstance(self.target, Cpu):
            return found
        if found.converted is not None:
            return found if found.converted.indices == (found.rows + found.depth).variables else None
        is_static = found.batch.is_static and found.columns.is_static and found.depth.is_static
        return replace(found, weight=None) if is_static and found.x.dtype == f32 else None

    def host(self, found: Match) -> _Host | None:
        product = found.definition
        match self.readers[product.output]:
            case [Compute() as reader] if reader.place.indices and self.can_wait(product, reader):
                padding = match_padding(reader) if reader.output.format is None else None
                epilogue = as_epilogue(padding.interior, product) if padding else None
                border = padding.border() if padding and epilogue else None
                if (epilogue := epilogue or as_epilogue(reader, product)) and self.can_convert(found, epilogue.place):
                    return _Host(found, reader, with_lanes(epilogue, found), border)
        return None

    def can_wait(self, product: Compute, reader: Compute) -> bool:
        """Whether nothing else writes its result, and nothing overwrites its operands until the reader has ended."""
        start, end = self.positions[id(product)], self.positions[id(reader)]
        is_private = product.output in self.graph.temporaries and self.writers[product.output] == [start]
        return is_private and not any(start < at <= end for buffer in reads(product) for at in self.writers[buffer])

    def can_convert(self, found: Match, place: Load) -> bool:
        """A conversion is an epilogue if a task can hold whole groups of it, and its readers all want one layout."""
        if (format := place.buffer.format) is None:
            return True
        if isinstance(self.target, Gpu) or found.weight is None or found.batch.variables:
            return False
        is_local = not format.is_scaled or (isinstance(format.group, int) and format.group <= _WIDEST_FUSED_GROUP)
        in_order = simplify(found.fixed(place.indices)) == simplify((found.rows.position, found.columns.position))
        return is_local and in_order and len(self.wanted_feeds(place.buffer)) == 1

    def wanted_feeds(self, x: Buffer) -> list[ActivationLayout]:
        """Each distinct way in which the readers of converted activations want them stored."""
        feeds: dict[ActivationLayout, None] = {}
        for reader in self.readers[x]:
            if (found := self.products.get(id(reader))) is None or found.converted is None:
                raise InvalidIRError(f"{reader.output.name} reads converted activations, but is not a contraction")
            feeds[self.feed(found)] = None
        return list(feeds)

    def allocate_for_readers(self, x: Buffer) -> list[Activations]:
        allocated = [
            allocate_for_warps(x, feed) if isinstance(self.target, Gpu) else Activations.allocate(x, feed, self.target)
            for feed in self.wanted_feeds(x)
        ]
        for each in allocated:
            self.feeds[x, each.feed] = each
            self.result.temporaries.update(each.planes)
        return allocated

    def add_host(self, host: _Host) -> None:
        epilogue = host.epilogue
        if host.reader.output.format is not None:
            (encoded,) = self.allocate_for_readers(host.reader.output)
            epilogue = replace(epilogue, place=encoded.values[epilogue.place.indices], encoded=encoded)
        self.add_contraction(host.product, epilogue)
        if host.border:
            self.result.groups.append(ByRule(host.border))

    def add_contraction(self, found: Match, epilogue: Epilogue) -> None:
        if isinstance(self.target, Cpu) and runs_along_batch(found, self.target):
            value = self.weights.decoded(substitute(epilogue.value, {epilogue.total: found.unrolled()}))
            self.result.groups.append(ByRule(replace(found.definition, place=epilogue.place, value=value)))
            return
        place, value, x, w = found.fixed((epilogue.place, self.weights.decoded(epilogue.value), found.x, found.w))
        epilogue = replace(epilogue, place=place, value=value)
        if found.weight and found.converted is not None:
            stored, row = self.feeds[found.converted.buffer, self.feed(found)], found.fixed(found.converted.indices[0])
            view = View(*found.loops, stored, self.weights.decoder(found.weight), epilogue, row)
        else:
            w_operand = self.weights.decoder(found.weight) if found.weight else self.weights.decoded(w)
            view = View(*found.loops, self.weights.decoded(x), w_operand, epilogue)
        self.result.groups.append(Contraction(view))

    def feed(self, found: Match) -> ActivationLayout:
        """Activations that are 16-bit floats already stay so, if the target can multiply them as they are."""
        assert found.weight and found.converted is not None
        target, packing, x = self.target, self.weights.decoder(found.weight).packing, found.converted.buffer
        is_native = isinstance(target, Gpu) or self.widened.get(x) == packing.recipe.instruction.activations.element
        format = parse_format(str(self.widened[x])) if x.format == F32 and x in self.widened and is_native else x.format
        assert format is not None
        if isinstance(target, Gpu):
            return derive_warp_feed(packing, format, target)
        return derive_feed(packing, format, target, static(x.shape[1]) if len(found.depth.variables) > 1 else None)
