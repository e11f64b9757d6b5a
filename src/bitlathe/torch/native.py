"""A subgraph, compiled and called."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from bitlathe.backends.compiled import Compiled, compile_graph
from bitlathe.backends.cpu.program import CpuProgram
from bitlathe.backends.shared_constants import Origin
from bitlathe.errors import BitlatheError, DeviceError
from bitlathe.frontends.torch_threads import pytorch_threads
from bitlathe.frontends.weight import planes_of
from bitlathe.graph.pipeline import Lowering
from bitlathe.locks import cached_property, fork_safe_lock
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu
from bitlathe.torch.assembly import Runner, Sizes, in_pytorch
from bitlathe.torch.constants import Instances
from bitlathe.torch.devices import current_stream, target_for
from bitlathe.torch.lowering import lower_nodes
from bitlathe.torch.options import Options
from bitlathe.torch.packed import weight_for
from bitlathe.torch.partition import Partition, Subgraph
from bitlathe.torch.tensors import Forms, SymbolicForm, Unreadable


@dataclass(frozen=True, slots=True)
class Weights:
    """Which of a graph's inputs are parameters, buffers or literals, and how they are treated."""

    constants: Collection[Node] = ()  # They are folded, packed and quantised.
    are_volatile: bool = False  # Whether that is done again for every call.
    unfrozen: Collection[Node] = ()  # They are read where they lie.
    updated: Mapping[Node, Node] = field(default_factory=dict)  # The input that each of some outputs is copied to.


def report_failure(error: Exception, operators: int, options: Options) -> None:
    problem = f"Bitlathe could not compile {operators} operators ({type(error).__name__}: {error})"
    if not options.fallback:
        raise BitlatheError(f"{problem}. Leave out fallback=False to run them in PyTorch.") from error
    warnings.warn(f"{problem}. They run in PyTorch.", RuntimeWarning, stacklevel=1)


class Native:
    """A compiled subgraph. Where native code cannot give PyTorch's result or error, its nodes run in PyTorch."""

    def __init__(self, parts: Partition, subgraph: Subgraph, weights: Weights, options: Options) -> None:
        self._parts, self._subgraph, self._options = parts, subgraph, options
        self._compiled: _NativeSubgraph | None = None
        self._lock = fork_safe_lock()
        target = target_for(subgraph.device, options.target)
        try:
            self._compiled = _NativeSubgraph(parts, subgraph, weights, options, target)
        except Exception as error:
            self._give_up(error)

    def run(self, sizes: Sizes, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        try:
            with self._lock, pytorch_threads() as threads:
                if self._compiled and (results := self._compiled.run(sizes, tensors, threads)) is not None:
                    return results
        except Unreadable:
            pass
        except (DeviceError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A GPU's kernels are compiled only now.
            self._give_up(error)
        return self._in_pytorch(sizes, *tensors)

    @cached_property
    def _in_pytorch(self) -> Runner:
        return in_pytorch(self._parts, self._subgraph)

    def _give_up(self, error: Exception) -> None:
        report_failure(error, len(self._subgraph.nodes), self._options)
        self._compiled = None


class _NativeSubgraph:
    def __init__(
        self, parts: Partition, subgraph: Subgraph, weights: Weights, options: Options, target: Cpu | Gpu
    ) -> None:
        lowered = lower_nodes(subgraph.nodes, subgraph.outputs, parts.views, parts.symbols, weights.updated)
        fixed = {buffer for node, buffer in lowered.inputs.items() if node in weights.constants and not buffer.format}
        unfrozen = [buffer for node, buffer in lowered.inputs.items() if node in weights.unfrozen and not buffer.format]
        compiled = compile_graph(
            lowered.graph,
            "torch",
            target,
            Lowering(fixed, unfrozen, options.weights, options.activations, is_network=True),
        )
        self._target, self._device, self._fault, self._draws = target, subgraph.device, lowered.fault, lowered.draws

        # The buffer for each position among the arguments.
        read = {at: lowered.inputs[node] for at, node in enumerate(subgraph.inputs) if node in lowered.inputs}
        self._weights = {at: buffer for at, buffer in read.items() if buffer in fixed or buffer.format}
        self._inputs = {at: buffer for at, buffer in read.items() if at not in self._weights}
        self._outputs = [*lowered.outputs.values(), *filter(None, [lowered.fault])]
        self._instances = Instances(compiled, self._prepare, weights.are_volatile)

        examples = {buffer: node.meta["val"] for node, buffer in (*lowered.outputs.items(), *lowered.inputs.items())}
        examples |= {buffer: draw.example for buffer, draw in lowered.draws.items()}
        forms = {buffer: SymbolicForm.of(example, parts.symbols) for buffer, example in examples.items()}
        if lowered.fault:
            forms[lowered.fault] = SymbolicForm((), (), torch.bool, subgraph.device)
        self._forms = Forms(forms)

    def run(self, sizes: Sizes, tensors: Sequence[torch.Tensor], threads: int) -> list[torch.Tensor] | None:
        """The outputs, or None after a fault, such as an index out of range."""
        forms = self._forms.at(sizes)
        compiled = self._instances.prepared([*map(tensors.__getitem__, self._weights)])
        given = {buffer: forms[buffer].conformed(tensors[at]) for at, buffer in self._inputs.items()}
        given |= {buffer: forms[buffer].new().bernoulli_(draw.probability) for buffer, draw in self._draws.items()}
        results = [given[buffer] if buffer in given else forms[buffer].new() for buffer in self._outputs]
        given.update(zip(self._outputs, results, strict=True))
        if isinstance(compiled.program, CpuProgram):  # The forms have been checked, so addresses will do.
            compiled.program.run_at({buffer: tensor.data_ptr() for buffer, tensor in given.items()}, threads, sizes)
        else:
            arrays = {buffer: forms[buffer].array(tensor) for buffer, tensor in given.items()}
            compiled(arrays, threads, current_stream(self._device), sizes)
        if self._fault and self._device.type == "cuda":
            torch._assert_async(~results.pop(), "an index is out of range")  # As PyTorch's kernels do, with no wait.
        elif self._fault and results.pop():
            return None
        return results

    def _prepare(
        self, compiled: Compiled, weights: Sequence[torch.Tensor], origins: Sequence[Origin]
    ) -> list[torch.Tensor]:
        given, forms = dict(zip(self._weights.values(), weights, strict=True)), self._forms.latest
        usable = {buffer: forms[buffer].conformed(weight) for buffer, weight in given.items()}
        arrays = {buffer: forms[buffer].array(weight) for buffer, weight in usable.items() if not buffer.format}
        stream = current_stream(self._device)
        for buffer, decoder in compiled.weights.items():
            arrays |= planes_of(weight_for(buffer, usable[buffer]), decoder, self._target, stream)
        with pytorch_threads() as threads:
            compiled.prepare(arrays, threads, stream, dict(zip(given, origins, strict=True)))
        return [weight for buffer, weight in usable.items() if weight is not given[buffer]]
