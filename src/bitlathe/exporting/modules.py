"""A PyTorch module as a subject to export."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch._export.utils import _compiling_state_context

from bitlathe.decode.decoder import Decoder
from bitlathe.errors import BitlatheError, DeviceError, ShapeError
from bitlathe.exporting.subjects import Subject, parameter_names
from bitlathe.formats.codec import Array
from bitlathe.frontends.trace import constant_arrays
from bitlathe.ir.expr import Buffer, static
from bitlathe.torch.examples import arguments_of, name_of, tracing, uncompiled
from bitlathe.torch.inspect import whole
from bitlathe.torch.packed import weight_for
from bitlathe.torch.values import DTYPES


def of_module(module: Any, examples: Any) -> Subject:
    """An example that is no tensor is fixed at its value."""
    module, (args, kwargs) = uncompiled(module), arguments_of(examples)
    given = dict(zip(parameter_names(module.forward, len(args)), args, strict=False)) if args else kwargs
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    _check(module, tensors)
    # Tracing carries out any update of a tensor of one element, such as batch norm's count of steps.
    counters = {name: buffer.clone() for name, buffer in module.named_buffers() if buffer.numel() == 1}

    def function(*inputs: torch.Tensor) -> Any:
        values = given | dict(zip(tensors, inputs, strict=True))
        return torch.func.functional_call(module, counters, *((tuple(values.values()), {}) if args else ((), values)))

    with tracing(module), _compiling_state_context():  # So libraries skip their checks of values.
        call = whole(function, [*tensors.values()])
    plain = {buffer: _stored(tensor) for buffer, tensor in call.constants.items() if not buffer.format}
    packed = {buffer: weight_for(buffer, tensor) for buffer, tensor in call.constants.items() if buffer.format}
    views = {buffer: _viewed(buffer, run) for buffer, run in plain.items()}

    def stored(decoders: Mapping[Buffer, Decoder]) -> Mapping[Buffer, Array]:
        return plain | constant_arrays(packed, decoders)

    inputs = dict(zip(tensors, call.inputs, strict=True))
    outputs = {f"result{number}": buffer for number, buffer in enumerate(call.outputs)}
    return Subject(
        name_of(module),
        call.graph,
        inputs,
        outputs,
        stored,
        views,
        folds_scales=True,
        is_network=True,
        fault=call.fault,
    )


def _check(module: Any, inputs: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in (*inputs.items(), *module.named_parameters(), *module.named_buffers()):
        if not tensor.is_cpu:
            raise DeviceError(f"{name} is on {tensor.device}. Move the module and its examples to the CPU.")
    for name, tensor in inputs.items():
        if tensor.dtype not in DTYPES:
            raise BitlatheError(f"the example for {name} holds {tensor.dtype}. Use floats, integers or truth values.")
        if not tensor.numel():
            raise ShapeError(f"the example for {name} is empty, so there is nothing to export. Drop it.")


def _stored(tensor: torch.Tensor) -> Array:
    """The run of memory from its first element to its last, since kernels may read it by its own strides."""
    length = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    run: Array = tensor.detach().as_strided((length if tensor.numel() else 0,), (1,)).view(torch.uint8).numpy()
    return run


def _viewed(buffer: Buffer, run: Array) -> Array:
    dtype = buffer.dtype.numpy
    strides = [static(stride) * dtype.itemsize for stride in buffer.strides] if buffer.strides else None
    return np.ndarray(buffer.extents, dtype, run, strides=strides)
