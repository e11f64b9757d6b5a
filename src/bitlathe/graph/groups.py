"""Give each operation to a template or to the rules, with its epilogue fused in and its operands' storage chosen."""

from dataclasses import dataclass, replace
from typing import TypeAlias

from bitlathe.decode.activations import Activations, Feed, derive_feed
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.packing import derive_packing
from bitlathe.dsl.builder import loop_variable
from bitlathe.dsl.compute import Compute
from bitlathe.errors import InvalidIRError
from bitlathe.graph.graph import Graph, Operation, reads
from bitlathe.ir.expr import Binary, Buffer, Expr, Load, Op, Reduce, Var, flatten, lift, static, unflatten
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32
from bitlathe.ir.walk import Tree, loads, rewrite, substitute
from bitlathe.kernels.attention import Attention
from bitlathe.kernels.contraction import Contraction, Epilogue
from bitlathe.kernels.encode import Encode
from bitlathe.kernels.rules import ByRule
from bitlathe.targets.target import Target

Group: TypeAlias = ByRule | Encode | Contraction | Attention


@dataclass(frozen=True, slots=True)
class Grouped:
    groups: list[Group]  # In program order. Each becomes one kernel.
    temporaries: set[Buffer]
    weights: dict[Buffer, Decoder]


def form_groups(graph: Graph, target: Target) -> Grouped:
    return _Grouper(graph, target).run()


class _Grouper:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.result = Grouped([], set(graph.temporaries), {})
        self.readers: dict[Buffer, list[Operation]] = {}
        for operation in graph.operations:
            for buffer in reads(operation):
                self.readers.setdefault(buffer, []).append(operation)
        self.feeds: dict[tuple[Buffer, Feed], Activations] = {}

    def run(self) -> Grouped:
        products = {op.output: operands for op in self.graph.operations if (operands := self.match_contraction(op))}
        hosts: dict[Load, tuple[Buffer, Epilogue]] = {}  # An operation's place, and the product that it finishes.
        for product in products:
            match self.readers.get(product):
                case [Compute() as reader] if product in self.graph.temporaries and reader.output.format is None:
                    if epilogue := _as_epilogue(reader, product):
                        hosts[reader.place] = product, epilogue  # Of two products, the later one takes it.
        deferred = {product for product, _ in hosts.values()}

        for operation in self.graph.operations:
            if isinstance(operation, Attention):
                self.result.groups.append(replace(operation, value=self.decoded(operation.value)))
            elif operation.output.format is not None:
                self.encode_for_readers(operation, products)
            elif operation.place in hosts:
                product, epilogue = hosts[operation.place]
                self.add_contraction(*products[product], epilogue)
            elif operation.output in products and operation.output not in deferred:
                self.add_contraction(*products[operation.output], _plain_epilogue(operation.output))
            elif operation.output not in deferred:
                self.result.groups.append(ByRule(replace(operation, value=self.decoded(operation.value))))
        return self.result

    def match_contraction(self, operation: Operation) -> tuple[Buffer, Buffer] | None:
        match operation:
            case Compute((m, n), _, place, Reduce(Op.ADD, k, extent, Binary(Op.MUL, Load(x) as a, Load(w) as b))) if (
                (a.indices, b.indices, place.indices) == ((m, k), (n, k), (m, n))
                and operation.shape == place.buffer.shape == (x.shape[0], w.shape[0])
                and extent is x.shape[1] is w.shape[1]
                and x.format
                and x in self.graph.temporaries
                and w.format
                and w not in self.graph.temporaries
            ):
                return x, w
        return None

    def encode_for_readers(self, conversion: Compute, products: dict[Buffer, tuple[Buffer, Buffer]]) -> None:
        """One kernel for each distinct way in which the readers want the values stored."""
        x = conversion.output
        for reader in self.readers[x]:
            if reader.output not in products:
                raise InvalidIRError(f"{reader.output.name} reads converted activations, but is not a contraction")
            feed = self.feed(*products[reader.output])
            if (x, feed) not in self.feeds:
                stored = self.feeds[x, feed] = Activations.allocate(x.name, x.shape[0], feed, self.target)
                self.result.temporaries.update(stored.planes)
                self.result.groups.append(
                    Encode(conversion.axes, static(x.shape[1]), self.decoded(conversion.value), stored)
                )

    def add_contraction(self, x: Buffer, w: Buffer, epilogue: Epilogue) -> None:
        epilogue = replace(epilogue, value=self.decoded(epilogue.value))
        self.result.groups.append(Contraction(self.feeds[x, self.feed(x, w)], self.decoder(w), epilogue))

    def feed(self, x: Buffer, w: Buffer) -> Feed:
        assert x.format is not None
        return derive_feed(self.decoder(w).packing, x.format, self.target)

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


def _epilogue_variables(product: Buffer) -> tuple[Var, Var, Var]:
    return loop_variable("m", product.shape[0]), loop_variable("n", product.shape[1]), Var("total", f32)


def _plain_epilogue(product: Buffer) -> Epilogue:
    row, column, total = _epilogue_variables(product)
    return Epilogue(row, column, total, product[row, column], total)


def _as_epilogue(reader: Compute, product: Buffer) -> Epilogue | None:
    """`reader` as a function of one element of `product`, if it takes each exactly once and in order."""
    accesses = [access for access in loads(reader.value) if access.buffer is product]
    if reader.reduces or len(accesses) != 1 or len(reader.axes) < 2:
        return None
    row_shape = reader.shape[1:]
    in_order = (reader.axes[0], flatten(reader.axes[1:], row_shape))
    width = flatten(tuple(extent - 1 for extent in row_shape), row_shape) + 1
    if (reader.shape[0], width) != product.shape or any(
        simplify(index - wanted) is not lift(0) for index, wanted in zip(accesses[0].indices, in_order, strict=True)
    ):
        return None
    row, column, total = _epilogue_variables(product)
    reader = replace(reader, value=substitute(reader.value, {accesses[0]: total}))
    return Epilogue(row, column, total, *reader.at(row, *unflatten(column, row_shape)))
