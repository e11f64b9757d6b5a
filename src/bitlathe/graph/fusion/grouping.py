"""Give each operation to a template or to the rules, with its epilogue fused in and its operands' storage chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Final

from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.operands import ArrayOperand, EncodedOperand, Operand, PackedOperand
from bitlathe.errors import InvalidIRError
from bitlathe.formats.format import F32
from bitlathe.graph.backend import Backend
from bitlathe.graph.contraction import Contraction, Epilogue
from bitlathe.graph.fusion.contractions import (
    Match,
    as_epilogue,
    as_section,
    match_contraction,
    plain_epilogue,
    with_lanes,
)
from bitlathe.graph.graph import Graph, readers_of, writers_of
from bitlathe.graph.groups import Encode, Fused, Grouped, RowBlock
from bitlathe.graph.kernel_call import launches_of, spelled
from bitlathe.graph.paged_attention import PagedAttention
from bitlathe.graph.passes.halos import match_padding
from bitlathe.graph.passes.merge_products import MergedWeight
from bitlathe.graph.weights import Weights
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Cast, Expr, Load, static
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import bf16, f16
from bitlathe.ir.walk import substitute

_WIDEST_FUSED_GROUP: Final = 128  # Tasks any wider would be too few to share out evenly.


@dataclass(frozen=True, slots=True)
class _Host:
    """A product that does the work of its one reader."""

    product: Match
    reader: Compute
    epilogue: Epilogue
    border: Compute | None  # What is left of a reader that pads.


def form_groups(graph: Graph, backend: Backend, decoders: Mapping[Buffer, Decoder] | None = None) -> Grouped:
    """Group the operations into kernels. Weights that have `decoders` already keep them."""
    return _Grouper(graph, backend, dict(decoders or {})).run(backend.row_blocks(graph))


class _Grouper:
    def __init__(self, graph: Graph, backend: Backend, decoders: dict[Buffer, Decoder]) -> None:
        self.backend, self.weights = backend, Weights(decoders, backend)
        self.result = Grouped(graph, [], set(graph.temporaries), decoders)
        self.take(graph)
        casts = ((op.output, op.value.source.dtype) for op in graph.computes if isinstance(op.value, Cast))
        self.widened = {buffer: dtype for buffer, dtype in casts if dtype in (f16, bf16)}
        self.encoded: dict[tuple[Buffer, ActivationLayout], Activations] = {}
        self.products: dict[int, Match] = {}  # By the identity of the operation.

    def take(self, graph: Graph) -> None:
        self.graph, self.readers, self.writers = graph, readers_of(graph), writers_of(graph)
        self.positions = {id(operation): at for at, operation in enumerate(graph.operations)}

    def run(self, blocks: Sequence[RowBlock] = ()) -> Grouped:
        blocked = {id(operation): block for block in blocks for operation in block.operations}
        matches = (match_contraction(op, self.graph) for op in self.graph.operations if id(op) not in blocked)
        self.products = {id(each.definition): each for each in map(self.backend.accept, filter(None, matches)) if each}
        read_by_blocks = {buffer for block in blocks for operation in block.operations for buffer in operation.reads}
        self.expand_conversions()
        sections = {key: each for key, found in self.products.items() if (each := self.sections(found))}
        taken = {id(reader) for key in sections for reader in self.readers[self.products[key].definition.output]}
        free = (found for found in self.products.values() if found.definition.output not in read_by_blocks)
        # Of two products with one reader, the later wins.
        hosts = {id(host.reader): host for host in map(self.host, free) if host and id(host.reader) not in taken}
        deferred = taken | {id(host.product.definition) for host in hosts.values()}
        for operation in self.graph.operations:
            if block := blocked.get(id(operation)):
                if operation is block.operations[-1]:
                    members = _Grouper(block.body, self.backend, self.result.weights).run().groups
                    self.result.groups.append(Fused(block.rows, block.block, block.start, tuple(members)))
            elif host := hosts.get(id(operation)):
                self.add_host(host)
            elif id(operation) in sections:
                self.add_contraction(self.products[id(operation)], *sections[id(operation)])
            elif id(operation) not in deferred:
                self.add(operation)
        return replace(self.result, graph=self.graph)

    def expand_conversions(self) -> None:
        """Where the back end encodes by index expressions, those replace each conversion, and fuse as any others do."""
        if encoding_steps := self.backend.encoding_steps:
            conversions = (op for op in self.graph.computes if op.output.format is not None)
            steps = {id(op): [*chain(*map(encoding_steps, self.encodings(op, op.value)))] for op in conversions}
            # No operation names the planes that a product reads, so they must not seem to be private to their writers.
            between = {step.output for step in chain(*steps.values())} - self.result.temporaries
            self.result.temporaries.update(between)
            self.take(Graph(self.graph.with_changes(steps).operations, self.graph.temporaries | between))
            self.finish_attention()

    def finish_attention(self) -> None:
        """Give attention over a cache its one elementwise reader as an epilogue, as the rounding of its result is."""
        changes = dict[int, list[Operation]]()
        for each in (each for each in self.graph.operations if isinstance(each, PagedAttention)):
            match self.readers[each.output]:
                case [Compute() as reader] if id(reader) not in changes and self.can_wait(each, reader):
                    own = Compute((*each.axes[:2], each.column), each.shape, each.epilogue.place, each.epilogue.total)
                    if each.epilogue.value is own.value and (epilogue := as_epilogue(reader, own)):
                        finished = replace(each, epilogue=epilogue.mapped(self.weights.decoded))
                        changes |= {id(each): [], id(reader): [finished]}
        self.take(self.graph.with_changes(changes))

    def encodings(self, conversion: Compute, value: Expr) -> list[Encode]:
        allocated = self.allocate_for_readers(conversion.output)
        return [Encode(conversion.axes, static(conversion.shape[1]), value, encoded) for encoded in allocated]

    def sections(self, found: Match) -> list[Epilogue] | None:
        """An epilogue for each reader of a merged product. Those follow it, and do not depend on each other."""
        if not isinstance(found.weight, MergedWeight):
            return None
        product, lanes, readers = found.definition, self.backend.section_lanes, self.readers[found.definition.output]
        sections = [as_section(each, product, lanes) if isinstance(each, Compute) else None for each in readers]
        return [*filter(None, sections)] if all(sections) else None

    def add(self, operation: Operation) -> None:
        if found := self.products.get(id(operation)):
            self.add_contraction(found, plain_epilogue(found.definition))
        elif (body := operation.loops()) is not None:
            launches, between = launches_of(operation.name, spelled(body, self.backend.target))
            for launch in launches:
                body = self.backend.decode_tiles(launch.body, self.weights.decoder)
                self.result.groups.append(replace(launch, body=self.weights.decoded(body)))
            self.result.temporaries.update(between)
        elif isinstance(operation, Compute) and operation.output.format is not None:
            self.result.groups.extend(self.encodings(operation, self.weights.decoded(operation.value)))
        else:
            self.result.groups.append(operation.with_expressions(self.weights.decoded(operation.expressions)))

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

    def can_wait(self, product: Compute | PagedAttention, reader: Compute) -> bool:
        """Whether nothing else writes its result, and nothing overwrites its operands until the reader has ended."""
        start, end = self.positions[id(product)], self.positions[id(reader)]
        is_private = product.output in self.graph.temporaries and self.writers[product.output] == [start]
        return is_private and not any(start < at <= end for buffer in product.reads for at in self.writers[buffer])

    def can_convert(self, found: Match, place: Load) -> bool:
        """A conversion is an epilogue if a task can hold whole groups of it, and its readers all want one layout."""
        if (format := place.buffer.format) is None:
            return True
        if found.weight is None or found.batch.variables:
            return False
        is_local = not format.is_scaled or (isinstance(format.group, int) and format.group <= _WIDEST_FUSED_GROUP)
        in_order = simplify(found.fixed(place.indices)) == simplify((found.rows.position, found.columns.position))
        if not is_local or format.has_outer_scale or not in_order:
            return False
        layouts = self.wanted_layouts(place.buffer)
        return len(layouts) == 1 and layouts[0].granule <= _WIDEST_FUSED_GROUP

    def wanted_layouts(self, x: Buffer) -> list[ActivationLayout]:
        """Each distinct way in which the readers of converted activations want them stored."""
        layouts: dict[ActivationLayout, None] = {}
        for reader in self.readers[x]:
            if (found := self.products.get(id(reader))) is None or found.converted is None:
                raise InvalidIRError(f"{reader.name} reads converted activations, but is not a contraction")
            layouts[self.layout(found)] = None
        return list(layouts)

    def allocate_for_readers(self, x: Buffer) -> list[Activations]:
        allocated = [self.backend.allocate(x, layout) for layout in self.wanted_layouts(x)]
        for each in allocated:
            self.encoded[x, each.layout] = each
            self.result.temporaries.update(each.planes)
        return allocated

    def add_host(self, host: _Host) -> None:
        epilogue = host.epilogue
        if host.reader.output.format is not None:
            (encoded,) = self.allocate_for_readers(host.reader.output)
            epilogue = replace(epilogue, place=encoded.values[epilogue.place.indices], encoded=encoded)
        self.add_contraction(host.product, epilogue)
        if host.border:
            self.result.groups.append(host.border)

    def add_contraction(self, found: Match, epilogue: Epilogue, *more: Epilogue) -> None:
        decoded = self.weights.decoded
        if not epilogue.encoded and self.backend.prefers_loops(found):
            value = decoded(substitute(epilogue.value, {epilogue.total: found.unrolled()}))
            self.result.groups.append(replace(found.definition, place=epilogue.place, value=value))
            return
        first, *others = (replace(each, value=decoded(each.value)).mapped(found.fixed) for each in (epilogue, *more))
        contraction = Contraction(*found.loops, self.x_of(found), self.w_of(found), first, more_epilogues=(*others,))
        self.result.groups.append(contraction.in_runs(found.runs) if found.runs else contraction)

    def x_of(self, found: Match) -> Operand:
        if found.weight is None or (x := found.converted) is None:
            return ArrayOperand(self.weights.decoded(found.fixed(found.x)))
        return EncodedOperand(self.encoded[x.buffer, self.layout(found)], found.fixed(x.indices[0]))

    def w_of(self, found: Match) -> Operand:
        if found.weight is None:
            return ArrayOperand(self.weights.decoded(found.fixed(found.w)))
        decoder = self.weights.decoder(found.weight)
        first_strip = found.first_strip(decoder.packing.lanes)
        assert first_strip is not None, "a back end accepts only weights that start at one of its strips"
        return PackedOperand(decoder, first_strip)

    def layout(self, found: Match) -> ActivationLayout:
        """How a product wants its converted activations stored."""
        assert found.weight and found.converted is not None
        packing, x = self.weights.decoder(found.weight).packing, found.converted.buffer
        assert x.format is not None
        was_narrow = self.widened.get(x) if x.format == F32 else None
        columns = static(x.shape[1]) if len(found.depth.variables) > 1 else None
        layout = self.backend.activation_layout(packing, x.format, was_narrow, columns)
        return replace(layout, rotation=packing.format.rotation_block(packing.shape[1]))
