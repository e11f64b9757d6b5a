"""Assembling a partitioned graph into one Python function: PyTorch's own nodes, and a call for each subgraph."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from bitlathe.ir.expr import Expr
from bitlathe.runtime.sizes import evaluate
from bitlathe.torch.partition import Partition, Subgraph

Sizes = Mapping[Expr, int]
Runner = Callable[..., Sequence[torch.Tensor]]  # Of the sizes and a subgraph's inputs.


def assemble(parts: Partition, runner: Callable[[Subgraph], Runner]) -> Callable[[list[Any]], Any]:
    """The function that runs a partition. It empties its list of arguments, so each is freed after its last use."""
    source, sources = parts.module.graph, parts.symbols.sources

    def read_sizes(*values: Any) -> Sizes:
        return {size: place.read(value) for (size, place), value in zip(sources.items(), values, strict=True)}

    writer = _Writer(parts, source.find_nodes(op="placeholder"))
    writer.sizes = writer.graph.call_function(read_sizes, tuple(writer.copy(place.node) for place in sources.values()))
    for step in parts.steps:
        if isinstance(step, Node):
            writer.copy(step)
            continue
        results = writer.graph.call_function(runner(step), (writer.sizes, *map(writer.copy, step.inputs)))
        for position, node in enumerate(step.outputs):
            writer.copies[node] = writer.graph.call_function(operator.getitem, (results, position))
    writer.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    return boxed(writer.finish(source.output_node().args[0]))


def boxed(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Mark a function for AOTAutograd's boxed calling convention, in which it takes one list of arguments."""
    marked = partial(run)
    marked._boxed_call = True  # type: ignore[attr-defined]
    return marked


def in_pytorch(parts: Partition, subgraph: Subgraph) -> Runner:
    writer = _Writer(parts, ())
    writer.sizes = writer.graph.placeholder("sizes")
    writer.copies |= {node: writer.graph.placeholder(node.name) for node in subgraph.inputs}
    for node in subgraph.nodes:
        writer.copy(node)
    return writer.finish(tuple(subgraph.outputs))


class _Writer:
    def __init__(self, parts: Partition, arguments: Sequence[Node]) -> None:
        self.graph, self._parts = torch.fx.Graph(), parts
        self.copies = {node: self.graph.placeholder(node.name) for node in arguments}
        self.sizes: Node | None = None

    def copy(self, node: Node) -> Node:
        """Copy a node into the new graph, with the views and sizes that it needs."""
        if node not in self.copies:
            if (size := self._parts.sizes.get(node)) is not None:
                self.copies[node] = self.graph.call_function(_evaluator(size), (self.sizes,))
            else:
                self.copies[node] = self.graph.node_copy(node, self.copy)
        return self.copies[node]

    def finish(self, results: Any) -> Callable[..., Any]:
        self.graph.output(torch.fx.map_arg(results, self.copy))
        run: Callable[..., Any] = torch.fx.GraphModule(self._parts.module, self.graph).forward
        return run


def _evaluator(size: Expr) -> Callable[[Sizes], int]:
    def size_from(sizes: Sizes) -> int:
        return evaluate(size, sizes)

    return size_from
