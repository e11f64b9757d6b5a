"""`einsum`: a graph of contractions, compiled once for each set of shapes and strides."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final

import numpy as np

from bitlathe.backends.compiled import Compiled, compile_graph
from bitlathe.frontends.einsum_graph import Signature, check_arguments, einsum_graph, signature, traced_einsum
from bitlathe.frontends.joining import joining
from bitlathe.frontends.kernels.types import ELEMENTS
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.repeats import Calls, Served, remember, repeated
from bitlathe.frontends.subscripts import parse_equation
from bitlathe.frontends.traced import stand_in_among
from bitlathe.frontends.weight import Weight
from bitlathe.ir.expr import Buffer
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

_calls: Final[Calls] = {}


def _repeated(subscripts: Any = None, *operands: Any, target: Any = None, **others: Any) -> Any:
    return NotImplemented if others else repeated(_calls, (subscripts, target), operands)


def _returned(results: list[Any]) -> Any:
    (result,) = results
    return result[()] if isinstance(result, np.ndarray) and not result.ndim else result


@joining(_repeated)
def einsum(subscripts: str, *operands: Any, target: str | None = None) -> Any:
    """A sum of products, by NumPy's subscript rules. An operand is an array, or a weight from `quantize`.

    A sum in parentheses is an index map, so `"bc(2x+r)(2y+s),kcrs->bkxy"` is a direct convolution of stride 2. The
    result has the type that NumPy would give it, except that integers of 8 or 16 bits are summed in 64, as by `np.sum`.
    With a weight, it is f16 or bf16 if all the arrays are, and otherwise f32.
    """
    if (stand_in := stand_in_among(operands)) is not None:
        return traced_einsum(stand_in, subscripts, operands)
    check_arguments(subscripts, operands)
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
        served = Served(place, call.compiled.program, arrays, returned=_returned)
        remember(_calls, (subscripts, target), operands, [place.returned(result)], served)
    return _returned([place.returned(result)])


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
