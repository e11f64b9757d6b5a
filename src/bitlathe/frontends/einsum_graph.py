"""The graph of an `einsum`, alone or as a part of a trace."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from bitlathe.errors import ExpressionError
from bitlathe.formats.format import Format
from bitlathe.frontends.arrays import type_name
from bitlathe.frontends.kernels.types import ELEMENTS
from bitlathe.frontends.subscripts import MOST_OPERANDS, Equation, parse_equation
from bitlathe.frontends.trace import StandIn
from bitlathe.frontends.weight import Weight
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.einsum import Factor, contract
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, lift
from bitlathe.ir.types import DType, bf16, f16, f32, i32, promoted
from bitlathe.runtime.sizes import Strided


def check_arguments(subscripts: object, operands: tuple[Any, ...]) -> None:
    if not isinstance(subscripts, str):
        raise ExpressionError(
            f"the subscripts are of type {type(subscripts).__name__}. Start with a text like 'ij,jk'."
        )
    if len(operands) > MOST_OPERANDS:
        raise ExpressionError(f"there are {len(operands)} operands, and the limit is {MOST_OPERANDS}. Use two calls.")


class Signature(NamedTuple):
    """All that the code depends on, of one operand."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: DType | Format


def signature(value: Strided | Weight) -> Signature:
    if isinstance(value, Weight):
        return Signature(value.shape, (), value.format)
    strides = (
        stride // value.dtype.itemsize * (extent > 1) for stride, extent in zip(value.strides, value.shape, strict=True)
    )
    return Signature(value.shape, tuple(strides), ELEMENTS[type_name(value.dtype)])


def einsum_graph(equation: Equation, signatures: tuple[Signature, ...]) -> tuple[Graph, list[Buffer], Buffer]:
    """The graph, its inputs and its output."""
    g, inputs = Graph(), []
    for number, (shape, strides, element) in enumerate(signatures):
        if isinstance(element, Format):
            inputs.append(nn.weight(f"operand{number}", (shape[0], shape[1]), element))
        else:
            inputs.append(replace(array(f"operand{number}", element, *shape), strides=tuple(map(lift, strides))))
    return g, inputs, g.output(_add_einsum(g, equation, inputs))


def _add_einsum(g: Graph, equation: Equation, inputs: list[Buffer]) -> Buffer:
    dtype = _result_type(inputs, is_copy=len(inputs) == 1 and equation.sizes.keys() == {*equation.output})
    terms = math.prod(size for loop, size in equation.sizes.items() if loop not in equation.output)
    is_short = dtype.is_integer and terms << sum(buffer.dtype.bits for buffer in inputs) <= 1 << 31
    summed_in = f32 if dtype in (f16, bf16) else i32 if is_short else dtype  # Instructions sum bytes in i32.
    factors = [Factor(*operand, summed_in) for operand in zip(inputs, equation.operands, strict=True)]
    total = contract(g, "total", factors, equation.output, equation.sizes)
    return nn.elementwise(g, "result", lambda value: value.cast(dtype), total)


def _result_type(inputs: list[Buffer], is_copy: bool) -> DType:
    """NumPy's, except that narrow integers widen as in `np.sum`, and that a packed weight keeps a product in f32."""
    types = {buffer.dtype for buffer in inputs if buffer.format is None}
    if any(buffer.format for buffer in inputs):
        return types.pop() if types in ({f16}, {bf16}) else f32
    dtype = promoted(*types)
    return DType(dtype.kind, 64) if dtype.is_integer and dtype.bits < 32 and not is_copy else dtype


def traced_einsum(stand_in: StandIn, subscripts: str, operands: tuple[Any, ...]) -> Any:
    check_arguments(subscripts, operands)
    trace = stand_in.trace
    inputs = [trace.buffer(operand, f"operand {number}") for number, operand in enumerate(operands)]
    equation = parse_equation(subscripts, [buffer.extents for buffer in inputs])
    return type(stand_in)(trace, _add_einsum(trace.graph, equation, inputs))
