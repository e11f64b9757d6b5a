"""The back end that `torch.compile` finds by name: AOTAutograd traces, and each of its graphs comes here."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from bitlathe.errors import BitlatheError
from bitlathe.torch.assembly import assemble, boxed
from bitlathe.torch.calls import functionalize_launches, launch_in_place, pass_captured
from bitlathe.torch.decompositions import decompositions
from bitlathe.torch.hooks import hook_into_dynamo
from bitlathe.torch.native import Native, Weights, report_failure
from bitlathe.torch.operators.attention import fix_head_sizes
from bitlathe.torch.operators.convolutions import fix_taps
from bitlathe.torch.options import Options
from bitlathe.torch.partition import Fallback, partition
from bitlathe.torch.recomputation import split_passes
from bitlathe.torch.uncompiled import unobserved

Compiler = Callable[[GraphModule, Weights], Callable[[list[Any]], Any]]  # Of a graph in ATen's operators.


def backend(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """Compile one of Dynamo's graphs. Every `mode` means the same here, since nothing is tuned."""
    chosen = Options.parse(options)
    return through_aten(module, inputs, chosen, partial(compile_aten, chosen))


hook_into_dynamo(backend)


def through_aten(module: GraphModule, inputs: Sequence[Any], options: Options, compiler: Compiler) -> Any:
    is_training = torch.is_grad_enabled()
    is_frozen = options.freeze and not is_training

    def forward(graph: GraphModule, _: Any) -> Any:
        pass_captured(graph)
        launch_in_place(graph, {*(updated := _updated(graph)).values()})
        fix_head_sizes(graph.graph)
        fix_taps(graph.graph)
        literals, weights = graph.graph.find_nodes(op="get_attr"), _weights(graph, inputs)
        updated = {} if is_training else updated  # A backward pass may need each version.
        if is_frozen or options.weights or options.activations:
            return compiler(
                graph, Weights(constants={*literals, *weights}, are_volatile=not is_frozen, updated=updated)
            )
        # While training, the backward pass takes the activations, and so fixes their layouts.
        return compiler(
            graph, Weights(constants=set(literals), unfrozen=set(() if is_training else weights), updated=updated)
        )

    def backward(graph: GraphModule, _: Any) -> Any:
        pass_captured(graph)
        return boxed(unobserved(compiler(graph, Weights())))

    functionalize_launches(module)
    compiled = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        decompositions=decompositions(),
        partition_fn=split_passes,
    )(module, inputs)
    return unobserved(compiled)


def compile_aten(options: Options, module: GraphModule, weights: Weights) -> Callable[[list[Any]], Any]:
    try:
        parts = partition(module)
        if not options.fallback:
            forbid(parts.fallbacks)
        return assemble(parts, lambda subgraph: Native(parts, subgraph, weights, options).run)
    except BitlatheError:
        raise
    except Exception as error:
        report_failure(error, len(module.graph.nodes), options)
        return boxed(lambda arguments: module(*arguments))


def forbid(fallbacks: Sequence[Fallback]) -> None:
    if fallbacks:
        lines = "".join(f"\n  {each.operator} ({count}): {each.reason}" for each, count in Counter(fallbacks).items())
        raise BitlatheError(f"these operators would run in PyTorch, which fallback=False forbids:{lines}")


def _weights(module: GraphModule, inputs: Sequence[Any]) -> list[Node]:
    """The parameters and buffers whose shapes are fixed, and that the graph itself does not change."""
    metadata, arguments = torch._guards.TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    kept = (arguments[at] for at in metadata.static_input_indices if at not in metadata.mutated_inp_runtime_indices)
    return [node for node in kept if not has_free_symbols(node.meta["val"]) and not _hides_writes(node, inputs)]


def _updated(module: GraphModule) -> dict[Node, Node]:
    """The input that AOTAutograd copies each of some outputs to."""
    arguments = {node.meta.get("desc"): node for node in module.graph.find_nodes(op="placeholder")}
    end = module.graph.output_node()
    pairs = zip(end.args[0], end.meta.get("desc", ()), strict=False)  # Recomputing random numbers loses these.
    mutations = {node: origin.mutated_input for node, origin in pairs if isinstance(origin, InputMutationAOTOutput)}
    return {node: arguments[origin] for node, origin in mutations.items() if origin in arguments}


def _hides_writes(argument: Node, inputs: Sequence[Any]) -> bool:
    """Whether an input is a buffer made in inference mode, which has no version to show another graph's writes."""
    origin = argument.meta.get("desc")
    tensor = inputs[origin.idx] if isinstance(origin, PlainAOTInput) else None
    return isinstance(tensor, torch.Tensor) and tensor.is_inference() and not isinstance(tensor, torch.nn.Parameter)
