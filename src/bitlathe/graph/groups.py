"""Give each operation to a template or to the rules, with its epilogue fused in and its operands' storage chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final, TypeAlias

from bitlathe.decode.activations import Activations, Feed, derive_feed
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.packing import derive_packing
from bitlathe.decode.warp_feeds import allocate_for_warps, derive_warp_feed
from bitlathe.dsl.compute import Compute
from bitlathe.errors import InvalidIRError
from bitlathe.formats.format import F32
from bitlathe.formats.names import parse_format
from bitlathe.graph.contractions import Match, as_epilogue, match_contraction, plain_epilogue
from bitlathe.graph.graph import Graph, Operation, reads
from bitlathe.graph.share_tiles import Blocked, share_tiles
from bitlathe.ir.expr import Buffer, Cast, Expr, Load, static
from bitlathe.ir.types import bf16, f16
from bitlathe.ir.walk import Tree, rewrite
from bitlathe.kernels.attention import Attention
from bitlathe.kernels.contraction import Contraction
from bitlathe.kernels.encode import Encode
from bitlathe.kernels.fused import Fused
from bitlathe.kernels.product import Epilogue, View
from bitlathe.kernels.rules import ByRule
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

Group: TypeAlias = ByRule | Encode | Contraction | Attention | Fused

_WIDEST_FUSED_GROUP: Final = 128  # Tasks any wider would be too few to share out evenly.


@dataclass(frozen=True, slots=True)
class Grouped:
    groups: list[Group]  # In program order. Each becomes one kernel.
    temporaries: set[Buffer]
    weights: dict[Buffer, Decoder]


def form_groups(graph: Graph, target: Cpu | Gpu) -> Grouped:
    return _Grouper(graph, target, {}).run(share_tiles(graph, target) if isinstance(target, Cpu) else ())


class _Grouper:
    def __init__(self, graph: Graph, target: Cpu | Gpu, weights: dict[Buffer, Decoder]) -> None:
        self.graph, self.target = graph, target
        self.result = Grouped([], set(graph.temporaries), weights)
        self.readers: dict[Buffer, list[Operation]] = {}
        for operation in graph.operations:
            for buffer in reads(operation):
                self.readers.setdefault(buffer, []).append(operation)
        casts = ((op.output, op.value.source.dtype) for op in graph.operations if isinstance(op.value, Cast))
        self.widened = {buffer: dtype for buffer, dtype in casts if dtype in (f16, bf16)}
        self.feeds: dict[tuple[Buffer, Feed], Activations] = {}

    def run(self, blocks: Sequence[Blocked] = ()) -> Grouped:
        blocked = {id(operation): block for block in blocks for operation in block.operations}
        alone = (operation for operation in self.graph.operations if id(operation) not in blocked)
        products = {op.output: found for op in alone if (found := match_contraction(op, self.graph))}
        hosts: dict[Load, tuple[Buffer, Epilogue]] = {}  # An operation's place, and the product that it finishes.
        for product, found in products.items():
            match self.readers.get(product):
                case [Compute() as reader] if product in self.graph.temporaries and self.can_host(
                    found, reader, products
                ):
                    if id(reader) not in blocked and (epilogue := as_epilogue(reader, found.definition)):
                        hosts[reader.place] = product, epilogue  # Of two products, the later one takes it.
        deferred = {product for product, _ in hosts.values()}

        for operation in self.graph.operations:
            if block := blocked.get(id(operation)):
                if operation is block.operations[-1]:
                    self.result.groups.append(self.fused(block))
            elif isinstance(operation, Attention):
                self.result.groups.append(replace(operation, value=self.decoded(operation.value)))
            elif operation.place in hosts:
                product, epilogue = hosts[operation.place]
                if operation.output.format is not None:
                    (encoded,) = self.allocate_for_readers(operation.output, products)
                    epilogue = replace(epilogue, place=encoded.values[epilogue.place.indices], encoded=encoded)
                self.add_contraction(products[product], epilogue)
            elif operation.output.format is not None:
                columns, value = static(operation.shape[1]), self.decoded(operation.value)
                for encoded in self.allocate_for_readers(operation.output, products):
                    self.result.groups.append(Encode(operation.axes, columns, value, encoded))
            elif operation.output in products and operation.output not in deferred:
                self.add_contraction(products[operation.output], plain_epilogue(operation))
            elif operation.output not in deferred:
                self.result.groups.append(ByRule(replace(operation, value=self.decoded(operation.value))))
        return self.result

    def fused(self, block: Blocked) -> Fused:
        groups = _Grouper(block.body, self.target, self.result.weights).run().groups
        members = tuple(group for group in groups if not isinstance(group, Attention | Fused))
        return Fused(block.rows, block.block, block.start, members)

    def can_host(self, found: Match, reader: Compute, products: dict[Buffer, Match]) -> bool:
        """A conversion is an epilogue if a task can hold whole groups of it, and its readers all want one layout."""
        if (format := reader.output.format) is None:
            return True
        if isinstance(self.target, Gpu):
            return False
        is_local = not format.is_scaled or (isinstance(format.group, int) and format.group <= _WIDEST_FUSED_GROUP)
        return bool(found.stored) and is_local and len(self.wanted_feeds(reader.output, products)) == 1

    def wanted_feeds(self, x: Buffer, products: dict[Buffer, Match]) -> list[Feed]:
        """Each distinct way in which the readers of converted activations want them stored."""
        feeds: dict[Feed, None] = {}
        for reader in self.readers[x]:
            if reader.output not in products or not (stored_operands := products[reader.output].stored):
                raise InvalidIRError(f"{reader.output.name} reads converted activations, but is not a contraction")
            feeds[self.feed(*stored_operands)] = None
        return list(feeds)

    def allocate_for_readers(self, x: Buffer, products: dict[Buffer, Match]) -> list[Activations]:
        allocated = [
            allocate_for_warps(x, feed) if isinstance(self.target, Gpu) else Activations.allocate(x, feed, self.target)
            for feed in self.wanted_feeds(x, products)
        ]
        for each in allocated:
            self.feeds[x, each.feed] = each
            self.result.temporaries.update(each.planes)
        return allocated

    def add_contraction(self, found: Match, epilogue: Epilogue) -> None:
        place, value = found.fixed((epilogue.place, self.decoded(epilogue.value)))
        epilogue = replace(epilogue, place=place, value=value)
        if found.stored:
            x, w = found.stored
            view = View(*found.loops, self.feeds[x, self.feed(x, w)], self.decoder(w), epilogue)
        else:
            view = View(*found.loops, *found.fixed(self.decoded(found.factors)), epilogue)
        self.result.groups.append(Contraction(view))

    def feed(self, x: Buffer, w: Buffer) -> Feed:
        """Activations that are 16-bit floats already stay so, if the target can multiply them as they are."""
        target, packing, format = self.target, self.decoder(w).packing, x.format
        assert format is not None
        is_native = isinstance(target, Gpu) or self.widened.get(x) == packing.recipe.instruction.activations.element
        if format == F32 and x in self.widened and is_native:
            format = parse_format(str(self.widened[x]))
        return (
            derive_warp_feed(packing, format, target)
            if isinstance(target, Gpu)
            else derive_feed(packing, format, target)
        )

    def decoder(self, w: Buffer) -> Decoder:
        if w not in self.result.weights:
            assert w.format is not None
            rows, columns = w.extents
            self.result.weights[w] = Decoder.for_weight(w.name, derive_packing((rows, columns), w.format, self.target))
        return self.result.weights[w]

    def decoded(self, tree: Tree) -> Tree:
        """Reads of a weight outside a contraction, such as an embedding's, go to the same packed planes."""

        def decode(expr: Expr) -> Expr:
            if isinstance(expr, Load) and expr.buffer.format is not None:
                return self.decoder(expr.buffer).element(*expr.indices)
            return expr

        return rewrite(tree, decode)
