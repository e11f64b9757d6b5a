"""A stretch, compiled and called."""

import warnings
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from bitlathe.api.weight import planes_of
from bitlathe.errors import BitlatheError, DeviceError
from bitlathe.graph.staged import Staged, compile_staged
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.locks import fork_safe_lock
from bitlathe.runtime.sizes import evaluate
from bitlathe.targets.host import find_target
from bitlathe.torch.assembly import Runner, Sizes, in_pytorch
from bitlathe.torch.constants import Instances
from bitlathe.torch.lowering import lower
from bitlathe.torch.options import Options
from bitlathe.torch.packed import weight_for
from bitlathe.torch.partition import Partition, Stretch
from bitlathe.torch.tensors import Form, Unreadable
from bitlathe.torch.threads import pytorch_threads

_Symbolic = tuple[tuple[Expr, ...], tuple[Expr, ...], torch.dtype]


class Native:
    """Wherever native code cannot give PyTorch's result, or its error, the stretch's own nodes run in PyTorch."""

    def __init__(
        self, parts: Partition, stretch: Stretch, constants: Collection[Node], options: Options, is_training: bool
    ) -> None:
        """While training, the constants are prepared for every call."""
        self._parts, self._stretch, self._options, self._is_training = parts, stretch, options, is_training
        self._gpu = stretch.device.index if stretch.device.type == "cuda" else None
        self._lock = fork_safe_lock()
        self._instances: Instances | None = None
        self._sizes: Sizes | None = None
        self._target = target = find_target(options.target, self._gpu)
        try:
            lowered = lower(stretch.nodes, stretch.outputs, parts.views, parts.symbols)
            fixed = [buffer for node, buffer in lowered.inputs.items() if node in constants and not buffer.format]
            staged = compile_staged(lowered.graph, fixed, "torch", target, options.weights, options.activations)
        except Exception as error:
            self._give_up(error)
            return
        self._instances, self._fault = (
            Instances(staged, self._prepare),
            lowered.fault,
        )
        read = [(at, node) for at, node in enumerate(stretch.inputs) if node in lowered.inputs]
        constants = {node for _, node in read if node in constants or lowered.inputs[node].format}
        self._weights = {at: lowered.inputs[node] for at, node in read if node in constants}
        self._inputs = {at: lowered.inputs[node] for at, node in read if node not in constants}
        self._outputs = [*lowered.outputs.values()]
        kinds: dict[_Symbolic, int] = {}  # The layers of a model have few among them.
        tensors = (*lowered.inputs.items(), *lowered.outputs.items())
        self._kind_of = {buffer: kinds.setdefault(self._symbolic(node), len(kinds)) for node, buffer in tensors}
        self._kinds, self._forms = [*kinds], list[Form]()

    def run(self, sizes: Sizes, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        results = None
        try:
            with self._lock, pytorch_threads() as threads:
                results = self._natively(self._instances, sizes, tensors, threads) if self._instances else None
        except Unreadable:
            pass
        except (DeviceError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A GPU's kernels are compiled only now.
            self._give_up(error)
        return self._in_pytorch(sizes, *tensors) if results is None else results

    def _natively(
        self, instances: Instances, sizes: Sizes, tensors: Sequence[Any], threads: int
    ) -> list[torch.Tensor] | None:
        if sizes != self._sizes:
            self._sizes, self._forms = None, [self._form_at(kind, sizes) for kind in self._kinds]
            self._sizes = sizes
        staged = instances.prepared([*map(tensors.__getitem__, self._weights)], self._is_training)
        given = {buffer: self._form(buffer).conformed(tensors[at]) for at, buffer in self._inputs.items()}
        results = {buffer: self._form(buffer).new() for buffer in self._outputs}
        arrays = {buffer: self._form(buffer).array(tensor) for buffer, tensor in (given | results).items()}
        if self._fault:
            flag = Form((), (), torch.bool, self._stretch.device)
            arrays[self._fault] = flag.array(fault := flag.new())
        staged(arrays, threads, self._stream(), sizes)
        if self._fault and self._gpu is not None:
            torch._assert_async(~fault, "an index is out of range")  # As PyTorch's own kernels do, with no wait.
        elif self._fault and fault.item():
            return None
        return [*results.values()]

    def _prepare(self, staged: Staged, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = dict(zip(self._weights.values(), weights, strict=True))
        usable = {buffer: self._form(buffer).conformed(weight) for buffer, weight in given.items()}
        arrays = {buffer: self._form(buffer).array(weight) for buffer, weight in usable.items() if not buffer.format}
        for buffer, decoder in staged.decoders.items():
            arrays |= planes_of(weight_for(buffer, usable[buffer]), decoder, self._target, self._stream())
        staged.prepare(arrays, torch.get_num_threads(), self._stream())
        return [weight for buffer, weight in usable.items() if weight is not given[buffer]]

    def _symbolic(self, node: Node) -> _Symbolic:
        example, symbols = node.meta["val"], self._parts.symbols
        return symbols.shape(example), tuple(map(symbols.index, example.stride())), example.dtype

    def _form_at(self, kind: _Symbolic, sizes: Sizes) -> Form:
        shape, strides = (tuple(evaluate(size, sizes) for size in some) for some in kind[:2])
        return Form(shape, strides, kind[2], self._stretch.device)

    def _form(self, buffer: Buffer) -> Form:
        return self._forms[self._kind_of[buffer]]

    def _stream(self) -> int:
        return 0 if self._gpu is None else int(torch.cuda.current_stream(self._gpu).cuda_stream)

    @cached_property
    def _in_pytorch(self) -> Runner:
        return in_pytorch(self._parts, self._stretch)

    def _give_up(self, error: Exception) -> None:
        problem = f"Bitlathe could not compile {len(self._stretch.nodes)} operators ({type(error).__name__}: {error})"
        if not self._options.fallback:
            raise BitlatheError(f"{problem}. Leave out fallback=False to run them in PyTorch.") from error
        warnings.warn(f"{problem}. They run in PyTorch.", RuntimeWarning, stacklevel=1)
        self._instances = None
