"""A quantised weight as a tensor of bytes, which are packed for this machine, and a text that says what they are."""

import json
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Final
from weakref import WeakKeyDictionary

import torch

from bitlathe.backends.registry import backend_for
from bitlathe.decode.packing import Packing
from bitlathe.errors import BitlatheError
from bitlathe.formats.declaration import from_json, to_json
from bitlathe.formats.format import TF32, Format, Shape
from bitlathe.frontends.weight import Weight, packed_length, weight_over
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.fixed_point import FixedPoint
from bitlathe.ir.expr import Buffer
from bitlathe.locks import cached_property
from bitlathe.targets.host import host
from bitlathe.torch.tensors import Form

# By storage: what it was when it was read, and the weight, which keeps any packings for other targets.
_weights: Final = WeakKeyDictionary[torch.UntypedStorage, tuple[object, Weight]]()


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]  # The outputs, any taps of a convolution, and the inputs.
    format: Format
    activations: Format
    fixed_point: FixedPoint | None = None  # What its inputs are rounded to instead, if they were calibrated.

    @property
    def matrix(self) -> Shape:
        return self.shape[0], math.prod(self.shape[1:])

    def buffer(self, name: str = "weight") -> Buffer:
        return nn.weight(name, self.matrix, self.format)

    @cached_property
    def packing(self) -> Packing:
        return backend_for(host()).packing(self.matrix, self.format)

    @cached_property
    def text(self) -> str:
        """This spec as JSON, since a custom operator's arguments can only be PyTorch's own types."""
        activations = str(TF32) if self.activations == TF32 else to_json(self.activations)  # That has only a name.
        return json.dumps([self.shape, to_json(self.format), activations, self.fixed_point], separators=(",", ":"))

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(text: str) -> "Spec":
        shape, format, activations, *fixed = json.loads(text)  # Older pickles have no fixed point.
        inputs = TF32 if activations == str(TF32) else from_json(activations)
        return Spec(tuple(shape), from_json(format), inputs, FixedPoint(*fixed[0]) if any(fixed) else None)


def weight_for(buffer: Buffer, packed: torch.Tensor) -> Weight:
    """The `Weight` that a graph's quantised `buffer` stands for, given the tensor of its packed bytes."""
    assert buffer.format is not None
    rows, columns = buffer.extents
    return weight_in(packed, backend_for(host()).packing((rows, columns), buffer.format))


def weight_in(packed: torch.Tensor, packing: Packing) -> Weight:
    """The `Weight` in a tensor of packed bytes. On the CPU it borrows their memory, and does not keep that alive."""
    stamp = packed.data_ptr(), packed.shape, packed.dtype, packed.is_inference() or packed._version, packing
    known = _weights.get(storage := packed.untyped_storage())
    if known and known[0] == stamp:
        return known[1]
    form = Form((packed_length(packing),), (1,), torch.uint8, packed.device)
    if packed.is_meta or (packed.shape, packed.stride(), packed.dtype) != (form.shape, form.strides, form.dtype):
        raise BitlatheError(f"this tensor does not hold a weight of {packing.shape} in {packing.format}. Load one.")
    weight = weight_over(form.array(packed) if packed.is_cpu else packed.cpu().numpy(), packing)  # type: ignore[arg-type]
    _weights[storage] = stamp, weight
    return weight
