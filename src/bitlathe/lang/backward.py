"""A kernel's backward function, as a step in the differentiation of a graph."""

from collections.abc import Collection, Mapping
from typing import Any

from bitlathe.errors import BitlatheError
from bitlathe.frontends.trace import WeightStandIn, current_trace
from bitlathe.frontends.traced import Traced
from bitlathe.ir.expr import Buffer
from bitlathe.lang.interface import Interface


def adjoint(
    interface: Interface,
    written: Collection[str],
    buffers: Mapping[str, Buffer],
    given: Mapping[str, Any],
    slopes: Mapping[Buffer, Buffer],
) -> dict[Buffer, Buffer]:
    """The gradients of a call's arrays as they were before it, from the `slopes` of those that it wrote."""
    trace, arrays = current_trace(), {name: buffer for name, buffer in buffers.items() if not buffer.format}
    assert interface.backward
    own = {name: (WeightStandIn if buffer.format else Traced)(trace, buffer) for name, buffer in buffers.items()}
    outputs = (buffer for name, buffer in arrays.items() if name in written and buffer in slopes)
    first = [Traced(trace, slopes[buffer]).astype(buffer.dtype.numpy) for buffer in outputs]
    returned = interface.backward(*first, *{**given, **own}.values())
    gradients = returned if isinstance(returned, tuple | list) else [returned]
    shapes = [getattr(gradient, "shape", gradient) for gradient in gradients]
    if len(shapes) != len(arrays) or any(
        shape not in (None, x.extents) for shape, x in zip(shapes, arrays.values(), strict=True)
    ):
        wanted = ", ".join(f"{name} {buffer.extents}" for name, buffer in arrays.items())
        raise BitlatheError(
            f"the backward of {interface.name} returned {shapes}. Return a gradient, or None, for each of {wanted}."
        )
    found: dict[Buffer, Traced] = {}
    for buffer, gradient in zip(arrays.values(), gradients, strict=True):
        if gradient is not None:
            found[buffer] = found[buffer] + gradient if buffer in found else gradient
    return {buffer: trace.buffer(gradient) for buffer, gradient in found.items()}
