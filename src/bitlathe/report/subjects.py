"""What can be explained: an index expression, or one step of a model."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from numbers import Integral
from typing import Final

from bitlathe.analysis.access_patterns import Sizes, nest_of
from bitlathe.analysis.fusion import Chain
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import identity
from bitlathe.backends.cpu.passes.share_tiles import chain_of
from bitlathe.checkpoints.locate import locate
from bitlathe.errors import BitlatheError
from bitlathe.formats.format import Format
from bitlathe.frontends.expressions.graph import expression_graph
from bitlathe.frontends.expressions.statements import Statements
from bitlathe.graph.attention import Attention, attention_nest
from bitlathe.graph.graph import Graph
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.graph.passes.inline import inline
from bitlathe.graph.pipeline import PLAIN, Lowering
from bitlathe.graph.scan import Scan
from bitlathe.ir.compute import Compute
from bitlathe.ir.operation import Operation
from bitlathe.llm.models import build_network, read_architecture
from bitlathe.llm.precision import Precision
from bitlathe.llm.weights import OF_MODEL
from bitlathe.progress import Progress
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

_USUAL_TOKENS: Final = 256


@dataclass(frozen=True, slots=True)
class Subject:
    sizes: dict[str, int]
    graph: Callable[[], Graph]  # For a CPU or a GPU.
    nests: list[tuple[str, Nest, Nest]]  # For any other machine: a name, a nest, and the nest that is bounded.
    chain: Chain
    chain_names: list[str]
    lowering: Lowering = PLAIN


def of_expression(text: str, sizes: Sizes, formats: Mapping[str, str | Format]) -> Subject:
    program = Statements.parse(text, sizes, formats)
    names, nests = [s.output.array for s in program.statements], [*map(program.nest, program.statements)]
    return Subject(
        dict(program.sizes),
        lambda: expression_graph(program)[0],
        [*zip(names, nests, nests, strict=True)],
        Chain(nests, program.results),
        names,
    )


def of_model(
    model: str | os.PathLike[str], given: Sizes, precision: Precision, target: Cpu | Gpu, progress: Progress
) -> Subject:
    """One sequence takes a step of some tokens, and the logits of the last are wanted. No weight is read."""
    for name, size in given.items():
        if name not in ("tokens", "context") or isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
            raise BitlatheError(f"{name!s:.40}={size!r:.40} is no size of a model. Give tokens or context, 1 or more.")
    checkpoint = locate(model, read_architecture, progress)
    architecture = read_architecture(checkpoint)
    limit = architecture.geometry.context
    tokens = int(given.get("tokens", min(_USUAL_TOKENS, given.get("context", limit))))
    sizes = {"tokens": tokens, "context": int(given.get("context", tokens))}
    if not tokens <= sizes["context"] <= limit:
        raise BitlatheError(
            f"tokens={tokens} and context={sizes['context']} do not fit. The context includes the tokens, "
            f"and this model's is at most {limit}."
        )
    net, logits = build_network(architecture, checkpoint.tensors, precision, target)
    net.graph.output(logits)
    graph = inline(eliminate_dead_code(net.graph))

    # Attention and scans mix tokens, so a chain is what lies between two of them: one layer's worth.
    runs = groupby(graph.operations, lambda operation: isinstance(operation, Attention | Scan))
    layer = max(([op for op in run if isinstance(op, Compute)] for _, run in runs), key=len)
    names = [_name(operation).removesuffix(".weight").rpartition(".")[2] for operation in layer]
    nests = [entry for operation in graph.operations for entry in _nests(operation, sizes)]
    return Subject(sizes, lambda: net.graph, nests, chain_of(graph, layer, sizes), names, OF_MODEL)


def _name(operation: Operation) -> str:
    """A product goes by its weight."""
    weights = (buffer for buffer in operation.reads if buffer.format and buffer.name.endswith(".weight"))
    return next(weights, operation.writes[0]).name


def _nests(operation: Operation, sizes: Sizes) -> list[tuple[str, Nest, Nest]]:
    if isinstance(operation, Compute):
        return [(_name(operation), nest_of(operation, sizes), nest_of(operation, sizes, exact=True))]
    if isinstance(operation, Scan):
        return [(operation.name, nest := operation.nest(sizes), nest)]
    if not isinstance(operation, Attention):  # A router's choosing and sorting are no loop nests.
        return []
    # A score needs whole rows, so for tiles in any order attention is two products, with its scores between them.
    nest = attention_nest(operation.heads, operation.step(sizes))
    output, queries, keys, values = nest.accesses
    scores = Access("scores", identity(len(nest.loops))[:-1], 32)
    products = {"scores": (replace(scores, writes=True), queries, keys), "sums": (output, scores, values)}
    nests = {f"attention {name}": replace(nest, accesses=accesses) for name, accesses in products.items()}
    return [(name, product, product) for name, product in nests.items()]
