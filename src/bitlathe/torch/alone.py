"""One of our operators in eager mode, where its graph is compiled by itself."""

from collections.abc import Sequence
from typing import Any

import torch

from bitlathe.backends.compiled import compile_graph
from bitlathe.frontends.torch_threads import pytorch_threads
from bitlathe.frontends.weight import planes_of
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer
from bitlathe.runtime.sizes import row_major_strides
from bitlathe.torch.devices import current_stream, target_for
from bitlathe.torch.packed import weight_for
from bitlathe.torch.tensors import Form


class Alone:
    def __init__(self, g: Graph, inputs: Sequence[Buffer], results: Sequence[Buffer], device: torch.device) -> None:
        self._buffers, self._device, self._target = [*inputs, *map(g.output, results)], device, target_for(device)
        self._compiled = compile_graph(g, "layer", self._target)

    def run(self, *tensors: torch.Tensor) -> None:
        """Take a tensor for each input, which for a weight is its packed bytes, and a new one for each result."""
        stream, arrays, usable = current_stream(self._device), dict[Buffer, Any](), []
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            if buffer.format:
                arrays |= planes_of(weight_for(buffer, tensor), self._compiled.weights[buffer], self._target, stream)
                continue
            form = Form(shape := tuple(tensor.shape), row_major_strides(shape), tensor.dtype, tensor.device)
            usable.append(form.conformed(tensor))
            arrays[buffer] = form.array(usable[-1])
        with pytorch_threads() as threads:
            self._compiled(arrays, threads, stream)
