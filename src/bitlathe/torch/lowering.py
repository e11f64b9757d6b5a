"""Lowering the nodes of an ATen graph to a Bitlathe `Graph`."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import arrays
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.ir.compute import scatter
from bitlathe.ir.expr import Buffer, Const, lift, static
from bitlathe.torch.in_place import NotInPlace, Writes, write_in_place, writes_between
from bitlathe.torch.operators import RULES, Site
from bitlathe.torch.operators.scalars import converted
from bitlathe.torch.operators.table import Draw, any_of
from bitlathe.torch.values import Symbols, Unsupported


@dataclass(frozen=True, slots=True)
class Lowered:
    graph: Graph
    inputs: dict[Node, Buffer]  # Those that it reads. One with a format stands for a tensor of packed bytes.
    outputs: dict[Node, Buffer]
    fault: Buffer | None  # One truth value: an index was out of range, or a divisor zero.
    draws: dict[Buffer, Draw]  # More inputs, in the order in which they are drawn. It may not read them all.


def lower_nodes(
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    views: Collection[Node],
    symbols: Symbols,
    updated: Mapping[Node, Node],
) -> Lowered:
    """Lower `nodes`. Each of `views` is lowered wherever it is read, and any other node that they read is an input.

    `updated` has the input that each of some outputs is copied to afterwards. Such an output may be that input itself.
    """
    own, wanted = {*nodes}, {*outputs}
    chains = {result: writes_between(base, result, own) for result, base in updated.items() if result in own}
    lowering = _Lowering(symbols, views, {node: writes for chain in chains.values() for node, writes in chain.items()})
    try:
        for node in nodes:
            lowering.define(node)
            if node in wanted:
                lowering.keep_if_channels_last(node)
    except NotInPlace as refused:
        others = {result: updated[result] for result, chain in chains.items() if refused.args[0] not in chain}
        return lower_nodes(nodes, outputs, views, symbols, others)
    results = {node: lowering.output(node) for node in outputs}
    fault = lowering.fault()
    graph = eliminate_dead_code(lowering.g)
    read = {buffer for operation in graph.operations for buffer in (*operation.reads, *operation.writes)}
    if lowering.weights.keys() - (set(lowering.inputs.values()) - read):
        raise Unsupported("the bytes of a quantised weight are computed, or are read as bytes")
    inputs = {node: lowering.weights.get(buffer, buffer) for node, buffer in lowering.inputs.items()}
    return Lowered(
        graph, {node: buffer for node, buffer in inputs.items() if buffer in read}, results, fault, lowering.draws
    )


def refusal(node: Node, symbols: Symbols) -> str | None:
    """Why a node cannot be lowered, if it cannot."""
    try:
        _Lowering(symbols, (), {}).define(node)
    except Unsupported as reason:
        return str(reason)
    except Exception as error:  # A fault of ours must not fail the user's compile.
        return f"its rule failed with {error!r}"
    return None


def device_of(node: Node) -> torch.device:
    value = node.meta["val"]
    return (value if isinstance(value, torch.Tensor) else next(part for part in value if part is not None)).device


class _Lowering:
    def __init__(self, symbols: Symbols, views: Collection[Node], in_place: Writes) -> None:
        self.g, self.inputs, self.weights = Graph(), dict[Node, Buffer](), dict[Buffer, Buffer]()
        self.draws: dict[Buffer, Draw] = {}
        self._symbols, self._views, self._in_place = symbols, views, in_place
        self._values: dict[Node, Any] = {}
        self._faults: list[Buffer] = []
        self._kept: set[Node] = set()
        self._rounded: dict[Buffer, Buffer] = {}
        # An update in place, and the faults that it heeds. After any other, PyTorch would run it a second time.
        self._unrepeatable: tuple[Node, list[Buffer]] | None = None

    def define(self, node: Node) -> None:
        self._define(node)
        if self._unrepeatable and self._faults != self._unrepeatable[1]:
            raise NotInPlace(self._unrepeatable[0])

    def _define(self, node: Node) -> None:
        if node.target is operator.getitem:
            self._values[node] = self._value(node.args[0])[node.args[1]]
            return
        if not (rule := RULES.get(node.target) or RULES.get(getattr(node.target, "_name", ""))):
            raise Unsupported("it has no rule")
        _check_devices(node)
        results = self._results(node)
        site = Site(
            self.g,
            node,
            results,
            self._faults,
            device_of(node).type == "cuda",
            self.weights,
            self.draws,
            self._symbols,
            self._rounded,
        )
        arguments = torch.fx.map_arg(_arguments(node), self._value)
        if node in self._in_place:
            if any(map(_is_empty, (each for each in tree_leaves(arguments) if isinstance(each, Buffer)))):
                raise NotInPlace(node)
            if self._in_place[node] and write_in_place(site, *arguments):
                self._unrepeatable = self._unrepeatable or (node, [*self._faults])
            self._values[node] = arguments[0]
            return
        made: Any = [None] * len(results)
        if not all(map(_is_empty, filter(None, results))):
            made = rule(site, *arguments)
        pairs = zip(made if isinstance(made, Sequence) else [made], results, strict=True)
        values = [wanted and self._conformed(buffer, wanted) for buffer, wanted in pairs]
        self._values[node] = values[0] if isinstance(node.meta["val"], torch.Tensor) else values

    def keep_if_channels_last(self, node: Node) -> None:
        """Write an output of that layout at once, a pixel at a time, and have its readers take it from there."""
        example, value = node.meta["val"], self._values[node]
        if not isinstance(example, torch.Tensor) or example.dim() != 4 or node in self._in_place:
            return
        kept = self._symbols.buffer(node.name, example)
        if kept.strides and kept.strides[1] is lift(1) and not _is_empty(kept):
            batch, channels, *image = kept.shape
            self.g.update(
                scatter(
                    (batch, *image, channels), lambda b, y, x, c: kept[b, c, y, x], lambda b, y, x, c: value[b, c, y, x]
                )
            )
            self._values[node] = kept
            self._kept.add(node)

    def output(self, node: Node) -> Buffer:
        """Make a node's value an output of the graph, in memory of its own and with PyTorch's strides."""
        value, wanted = self._values[node], self._symbols.buffer(node.name, node.meta["val"])
        if node in self._in_place or node in self._kept:
            return self._values[node]  # type: ignore[no-any-return]
        if _is_empty(wanted):
            return wanted
        if wanted.strides is None and value in self.g.temporaries:
            return self.g.output(value)
        self.g.update(scatter(wanted.shape, lambda *i: wanted[i], lambda *i: value[i]))
        return wanted

    def fault(self) -> Buffer | None:
        fault = any_of(self.g, self._faults)
        return fault and self.g.output(fault)

    def _value(self, node: Node) -> Any:
        if node in self._views and node not in self._values:
            self.define(node)
        if node not in self._values:
            match node.meta.get("val"):
                case torch.Tensor() as tensor:
                    self._values[node] = self.inputs[node] = self._symbols.buffer(node.name, tensor)
                case int() | torch.SymInt() as size:
                    index = self._symbols.index(size)
                    return static(index) if isinstance(index, Const) else index
                case torch.SymFloat() as number:
                    return self._symbols.real(number)
                case other:
                    raise Unsupported(f"an argument is a {type(other).__name__} that only a call can tell")
        return self._values[node]

    def _results(self, node: Node) -> list[Buffer | None]:
        if isinstance(value := node.meta["val"], torch.Tensor):
            return [self._symbols.buffer(node.name, value)]
        given = [at for at, part in enumerate(value) if part is not None]  # A gradient that is not asked for is None.
        used = {given[0], *(user.args[1] for user in node.users if user.target is operator.getitem)} & {*given}
        return [self._symbols.buffer(node.name, part) if at in used else None for at, part in enumerate(value)]

    def _conformed(self, made: Buffer | None, wanted: Buffer) -> Buffer:
        if _is_empty(wanted):
            return self.g.compute(wanted.name, wanted.shape, lambda *_: lift(0, wanted.dtype))
        if made is None:
            raise Unsupported("a result is used that its rule does not give")
        if made.dtype != wanted.dtype:
            source = made
            made = self.g.compute(source.name, source.shape, lambda *i: converted(source[i], wanted.dtype))
        return arrays.reshape(self.g, made, wanted.shape)


def _arguments(node: Node) -> list[Any]:
    """All of a node's arguments, with defaults filled in, in the order of its schema."""
    others = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in others)]


def _check_devices(node: Node) -> None:
    examples = (argument.meta.get("val") for argument in node.all_input_nodes)
    devices = {device_of(node), *(value.device for value in examples if isinstance(value, torch.Tensor))}
    if len(devices) > 1 or node.kwargs.get("pin_memory"):
        raise Unsupported("its tensors are in different kinds of memory")
    if (kind := devices.pop().type) not in ("cpu", "cuda"):
        raise Unsupported(f"there is no target for the device {kind}")


def _is_empty(buffer: Buffer) -> bool:
    return lift(0) in buffer.shape
