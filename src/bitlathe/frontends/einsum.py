"""`einsum`: a graph of contractions, compiled once for each set of shapes and strides."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Final, NamedTuple

import numpy as np

from bitlathe.backends.compiled import Compiled, compile_graph
from bitlathe.errors import ExpressionError
from bitlathe.formats.format import Format
from bitlathe.frontends.arrays import type_name
from bitlathe.frontends.kernels.types import ELEMENTS
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.repeats import Calls, remember, repeated
from bitlathe.frontends.subscripts import MOST_OPERANDS, Equation, parse_equation
from bitlathe.frontends.trace import StandIn, stand_in_among
from bitlathe.frontends.under_torch import joining
from bitlathe.frontends.weight import Weight
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.einsum import Factor, contract
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, lift
from bitlathe.ir.types import DType, bf16, f16, f32, i32, promoted
from bitlathe.runtime.sizes import Strided
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

_calls: Final[Calls] = {}


def _repeated(subscripts: Any = None, *operands: Any, target: Any = None, **others: Any) -> Any:
    result = None if others else repeated(_calls, (subscripts, target), operands)
    return result[()] if type(result) is np.ndarray and not result.ndim else result


@joining(_repeated)
def einsum(subscripts: str, *operands: Any, target: str | None = None) -> Any:
    """A sum of products, by NumPy's subscript rules. An operand is an array, or a weight from `quantize`.

    A sum in parentheses is an index map, so `"bc(2x+r)(2y+s),kcrs->bkxy"` is a direct convolution of stride 2. The
    result has the type that NumPy would give it, except that integers of 8 or 16 bits are summed in 64, as by `np.sum`.
    With a weight, it is f16 or bf16 if all the arrays are, and otherwise f32.
    """
    if not isinstance(subscripts, str):
        raise ExpressionError(
            f"the subscripts are of type {type(subscripts).__name__}. Start with a text like 'ij,jk'."
        )
    if len(operands) > MOST_OPERANDS:
        raise ExpressionError(f"there are {len(operands)} operands, and the limit is {MOST_OPERANDS}. Use two calls.")
    if (stand_in := stand_in_among(operands)) is not None:
        return _recorded(stand_in, subscripts, operands)
    named = {f"operand {number}": operand for number, operand in enumerate(operands)}
    example = next((x for x in operands if not isinstance(x, Weight | np.ndarray | float | int)), None)
    place = Placement({name: x for name, x in named.items() if not isinstance(x, Weight)}, example, target)
    values = [x if isinstance(x, Weight) else place.read(x, name, ELEMENTS) for name, x in named.items()]
    call = _compile(subscripts, tuple(map(signature, values)), place.target_for(values))
    result = place.new(call.shape, call.output.dtype.numpy, zeroed=not call.compiled)
    if call.compiled:
        given = dict(zip(call.inputs, values, strict=True))
        arrays = {buffer: value for buffer, value in given.items() if not isinstance(value, Weight)}
        weights = {call.compiled.weights[b]: value for b, value in given.items() if isinstance(value, Weight)}
        arrays[call.output] = place.read(result, "the result", ELEMENTS)
        place.run(call.compiled.program, arrays, weights)
        remember(_calls, (subscripts, target), operands, place.returned(result), place, call.compiled.program, arrays)
    result = place.returned(result)
    return result[()] if isinstance(result, np.ndarray) and not result.ndim else result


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


def _recorded(stand_in: StandIn, subscripts: str, operands: tuple[Any, ...]) -> StandIn:
    trace = stand_in.trace
    inputs = [trace.buffer(operand, f"operand {number}") for number, operand in enumerate(operands)]
    equation = parse_equation(subscripts, [buffer.extents for buffer in inputs])
    return type(stand_in)(trace, _add_einsum(trace.graph, equation, inputs))


@dataclass(frozen=True, slots=True)
class _Call:
    compiled: Compiled | None  # None if there is nothing to multiply.
    inputs: list[Buffer]
    output: Buffer
    shape: tuple[int, ...]


@lru_cache(maxsize=256)
def _compile(subscripts: str, signatures: tuple[Signature, ...], target: Cpu | Gpu) -> _Call:
    equation = parse_equation(subscripts, [s.shape for s in signatures])
    g, inputs, output = einsum_graph(equation, signatures)
    compiled = None if 0 in equation.sizes.values() else compile_graph(g, "einsum", target)
    return _Call(compiled, inputs, output, output.extents)
