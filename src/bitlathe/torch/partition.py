"""Which nodes of a traced graph run natively, gathered into as few subgraphs as the others allow.

A view belongs to no subgraph. Whoever reads one derives it from its base: a subgraph as an index map, and PyTorch as
the view that it is. So only bases pass between the two, and results share storage exactly as they do in eager mode.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

import torch
from torch.fx import Node

from bitlathe.ir.expr import Expr
from bitlathe.torch.calls import is_our_call
from bitlathe.torch.lowering import device_of, refusal
from bitlathe.torch.operators.table import is_view
from bitlathe.torch.values import Symbols, Unsupported

_SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DEEPEST_VIEW: Final = 64  # A chain of them is followed by recursion.


@dataclass(frozen=True, slots=True)
class Fallback:
    operator: str
    reason: str


@dataclass(frozen=True, slots=True)
class Subgraph:
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    device: torch.device


@dataclass(frozen=True, slots=True)
class Partition:
    module: torch.fx.GraphModule
    symbols: Symbols
    sizes: dict[Node, Expr]  # Nodes that are arithmetic on the symbols.
    views: set[Node]
    steps: list[Subgraph | Node]
    fallbacks: list[Fallback]


def partition(module: torch.fx.GraphModule) -> Partition:
    result = Partition(module, Symbols(module.graph), {}, set(), [], [])
    native, work = set[Node](), list[Node]()
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        if isinstance(node.meta.get("val"), torch.SymInt):
            with suppress(Unsupported):
                result.sizes[node] = result.symbols.index(node.meta["val"])
                continue
        if node.target is operator.getitem:
            is_native, is_alias = node.args[0] in native, node.args[0] in result.views
        elif reason := refusal(node, result.symbols) or _excess_depth(node, result.views):
            is_native = is_alias = False
            if not (_is_bookkeeping(node) or is_our_call(node)):
                result.fallbacks.append(Fallback(str(node.target), reason))
        else:
            is_native, is_alias = True, is_view(node)
        if is_alias:
            result.views.add(node)
        else:
            work.append(node)
            native.update([node] if is_native else [])
    result.steps.extend(_steps(work, native, result))
    return result


def _excess_depth(node: Node, views: Collection[Node]) -> str | None:
    depth, base = 0, node.args[0] if is_view(node) else node
    while base in views:
        depth, base = depth + 1, base.args[0]
    return f"it follows {_DEEPEST_VIEW} views in a row" if depth >= _DEEPEST_VIEW else None


def _bases(node: Node, parts: Partition) -> list[Node]:
    """The nodes that a node reads, seen through views."""
    found: list[Node] = []
    for argument in node.all_input_nodes:
        if argument in parts.views:
            found += _bases(argument, parts)
        elif argument not in parts.sizes:
            found.append(argument)
    return found


def _steps(work: list[Node], native: Collection[Node], parts: Partition) -> Iterable[Subgraph | Node]:
    bases = {node: _bases(node, parts) for node in (*work, parts.module.graph.output_node())}
    readers = defaultdict[Node, list[Node]](list)
    for node, read in bases.items():
        for base in read:
            readers[base].append(node)
    phases = defaultdict[int, list[Node]](list)
    for node, phase in _phases(work, native, bases).items():
        phases[phase].append(node)
    for _, nodes in sorted(phases.items()):
        if nodes[0] not in native:
            yield from nodes
            continue
        for device in dict.fromkeys(map(device_of, nodes)):
            own = dict.fromkeys(node for node in nodes if device_of(node) == device)
            inputs = dict.fromkeys(base for node in own for base in bases[node] if base not in own)
            outputs = [node for node in own if any(reader not in own for reader in readers[node])]
            yield Subgraph([*own], [*inputs], outputs, device)


def _phases(work: list[Node], native: Collection[Node], bases: dict[Node, list[Node]]) -> dict[Node, int]:
    """Each node's phase: even in PyTorch, odd in native code. PyTorch's run as early as can be, for the fewest."""
    after, phases = _predecessors(work, bases), dict[Node, int]()
    for node in work:
        earliest = max((phases[other] for other in after[node]), default=0)
        phases[node] = earliest + (earliest % 2 != (node in native))

    deadlines = dict.fromkeys(work, max((phases[node] for node in native), default=0))
    for node in reversed(work):
        latest = deadlines[node] if node in native else phases[node] - 1
        for other in after[node]:
            deadlines[other] = min(deadlines[other], latest)

    # Ours wait for their neighbours in the program where that delays nothing, so as to fuse with them.
    current = 1
    for node in filter(native.__contains__, work):
        if node.target is operator.getitem:
            phases[node] = phases[node.args[0]]
        else:
            phases[node] = max(phases[node], min(current, deadlines[node]), *(phases[other] for other in after[node]))
            current = max(current, phases[node])
    return phases


def _predecessors(work: list[Node], bases: dict[Node, list[Node]]) -> dict[Node, list[Node]]:
    """What must run before each node. Effects and random numbers keep their order, and nothing passes a write."""
    after: dict[Node, list[Node]] = {}
    effect, write, since_write = list[Node](), list[Node](), list[Node]()
    for node in work:
        after[node] = [base for base in bases[node] if base in after]
        if node.target is operator.getitem:  # It stays with the node whose result it takes.
            continue
        after[node] += write
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            after[node] += since_write
            write, since_write = [node], []
        elif not (_is_pure(node) or _is_bookkeeping(node)):  # So an assertion precedes whatever relies on it.
            after[node] += effect
            effect = [node]
        since_write.append(node)
    return after


def _is_pure(node: Node) -> bool:
    target = node.target
    is_known = isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims")
    return is_known and torch.Tag.nondeterministic_seeded not in target.tags and bool(target._schema.returns)


def _is_bookkeeping(node: Node) -> bool:
    """Whether a node is only Python's arithmetic on sizes, or an assertion about them."""
    examples = [argument.meta.get("val") for argument in node.all_input_nodes]
    is_scalar = isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float, type(None)))
    return is_scalar and bool(examples) and all(isinstance(value, (*_SYMBOLIC, int, float)) for value in examples)
