"""What the back end would make of a module or a function, for `explain` and `export`. Nothing is compiled here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from bitlathe.errors import BitlatheError
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer
from bitlathe.torch.assembly import Runner, Sizes, assemble, in_pytorch
from bitlathe.torch.backend import forbid, through_aten
from bitlathe.torch.decompositions import decompositions
from bitlathe.torch.lowering import lower_nodes
from bitlathe.torch.native import Weights
from bitlathe.torch.options import Options
from bitlathe.torch.partition import Fallback, Partition, Subgraph, partition
from bitlathe.torch.recurrent_ops import tracing_recurrent_layers
from bitlathe.torch.uncompiled import REASON, Uncompiled


@dataclass(frozen=True, slots=True)
class NativeCall:
    graph: Graph
    constants: dict[Buffer, torch.Tensor]
    inputs: dict[Buffer, torch.Tensor]
    unfrozen: list[Buffer]  # The inputs that are weights.
    outputs: list[Buffer]
    fault: Buffer | None  # One more output, a truth value: an index was out of range, or a divisor zero.
    device: torch.device


@dataclass(frozen=True, slots=True)
class Inspection:
    calls: list[NativeCall]
    fallbacks: list[Fallback]


def lowered(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], options: Options
) -> Inspection:
    """Run it once in PyTorch, without gradients, divided as `torch.compile` would divide it at these shapes."""
    found = Inspection([], [])

    def recorder(parts: Partition, weights: Weights, subgraph: Subgraph) -> Runner:
        def record(sizes: Sizes, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            found.calls.append(_call(parts, subgraph, weights, dict(zip(subgraph.inputs, tensors, strict=True))))
            return in_pytorch(parts, subgraph)(sizes, *tensors)

        return record

    def compiler(module: GraphModule, weights: Weights) -> Callable[[list[Any]], Any]:
        found.fallbacks.extend((parts := partition(module)).fallbacks)
        return assemble(parts, partial(recorder, parts, weights))

    backend = partial(through_aten, options=options, compiler=compiler)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
        compiled = torch.compile(function, backend=backend, dynamic=False)
        with (
            compile_lock,
            tracing_recurrent_layers(),
            Uncompiled(lambda operator, _: found.fallbacks.append(Fallback(str(operator), REASON))),
        ):
            compiled(*args, **kwargs)
    return found


def whole(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> NativeCall:
    """Lower a function to one call, whose inputs and outputs are row-major and in order. Captures are constants."""
    given = [tensor.detach().contiguous() for tensor in inputs]

    def flat(*arguments: torch.Tensor) -> list[torch.Tensor]:
        results = (leaf for leaf in tree_leaves(function(*arguments)) if isinstance(leaf, torch.Tensor))
        return [result.clone(memory_format=torch.contiguous_format) for result in results]

    parts = partition(module := traced(flat, given))
    forbid(parts.fallbacks)
    if module.graph.find_nodes(op="call_function", target=torch.ops.aten.native_dropout.default):
        raise BitlatheError("dropout takes its random numbers from PyTorch. Call the module's eval() first.")
    if len(parts.steps) != 1 or not isinstance(subgraph := parts.steps[0], Subgraph):
        raise BitlatheError("the function must return tensors, and compute them all on one device.")
    arguments = module.graph.find_nodes(op="placeholder")
    constants = {node: attrgetter(node.target)(module) for node in subgraph.inputs if node.op == "get_attr"}
    subgraph = Subgraph(subgraph.nodes, subgraph.inputs, [*module.graph.output_node().args[0]], subgraph.device)
    call = _call(parts, subgraph, Weights(constants), dict(zip(arguments, given, strict=True)) | constants)
    read = {id(tensor): buffer for buffer, tensor in call.inputs.items()}
    pairs = zip(arguments, given, strict=True)
    ordered = {read.get(id(tensor)) or parts.symbols.buffer(node.name, tensor): tensor for node, tensor in pairs}
    return replace(call, inputs=ordered)


def traced(function: Callable[..., Any], inputs: Sequence[torch.Tensor], is_symbolic: bool = False) -> GraphModule:
    """Trace a function to ATen's operators, without Dynamo or gradients."""
    pure, mode = dispatch_functionalize(function, FunctionalTensorMode()), "symbolic" if is_symbolic else "fake"
    with torch.no_grad(), enable_python_dispatcher(), compile_lock, tracing_recurrent_layers():
        module = make_fx(lambda *x: pure(*x), decompositions(), mode, _allow_non_fake_inputs=True)(*inputs)
    firsts: dict[int, Node] = {}
    for node in module.graph.find_nodes(op="get_attr"):  # Each use of a captured tensor has a node of its own.
        node.replace_all_uses_with(firsts.setdefault(id(attrgetter(node.target)(module)), node))
    module.graph.eliminate_dead_code()
    return module


def _call(parts: Partition, subgraph: Subgraph, weights: Weights, tensors: Mapping[Node, torch.Tensor]) -> NativeCall:
    result = lower_nodes(subgraph.nodes, subgraph.outputs, parts.views, parts.symbols, weights.updated)
    inputs = result.inputs.items()
    fixed = {buffer: tensors[node] for node, buffer in inputs if node in weights.constants or buffer.format}
    others = {buffer: tensors[node] for node, buffer in inputs if buffer not in fixed}
    unfrozen = [buffer for node, buffer in inputs if node in weights.unfrozen and buffer in others]
    return NativeCall(result.graph, fixed, others, unfrozen, [*result.outputs.values()], result.fault, subgraph.device)
