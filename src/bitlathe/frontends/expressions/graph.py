"""The graph that an index expression stands for."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Final

from bitlathe.errors import FormatError
from bitlathe.formats.elements import Int
from bitlathe.formats.format import F16, Format
from bitlathe.formats.names import activation_format, is_encoded
from bitlathe.frontends.expressions.notation import Apply, Reference, Statement, Term, pointing
from bitlathe.frontends.expressions.statements import Statements
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.einsum import Factor, Point, Subscript, contract, over_loops
from bitlathe.graph.ops.rounding import rounded
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Op, exp, lift, maximum, minimum, sqrt
from bitlathe.ir.functions import gelu_tanh, silu, tanh
from bitlathe.ir.types import f32, float_type

_SIMULATE: Final = "`explain` can still schedule and simulate it, given a memory size with --memory."


_MEANINGS: Final[dict[str, Callable[..., Expr]]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "max": maximum,
    "min": minimum,
    "exp": exp,
    "sqrt": sqrt,
    "relu": lambda x: maximum(0, x),
    "silu": silu,
    "tanh": tanh,
    "gelu": gelu_tanh,
}


def expression_graph(program: Statements) -> tuple[Graph, dict[str, Buffer]]:
    """Also returns each array's buffer. One that no later statement reads is an output."""
    g, buffers = Graph(), dict[str, Buffer]()
    for statement in program.statements:
        buffers[statement.output.array] = _add_statement(g, program, statement, buffers)
    for name in program.results:
        g.output(buffers[name])
    return g, buffers


def _add_statement(g: Graph, program: Statements, statement: Statement, buffers: dict[str, Buffer]) -> Buffer:
    output, element = statement.output, program.formats[statement.output.array].element
    kept = [subscript.loop for subscript in output.subscripts]
    if kept != output.loops:
        message = f"a CPU kernel writes an array whose subscripts are distinct, plain loops. {_SIMULATE}"
        raise pointing(program.text, output.position, message)
    if not element.is_wide:
        raise pointing(program.text, output.position, f"a CPU kernel writes f32, f16 or bf16. {_SIMULATE}")

    product = _multiplied(statement.value) if statement.operator != "max=" else None
    activations = _activations(program, product or [], buffers)
    factors = {id(r): _factor(g, program, r, buffers, r is activations) for r in statement.inputs}

    def value(term: Term, point: Point) -> Expr:
        if isinstance(term, Apply):
            return _MEANINGS[term.function](*(value(operand, point) for operand in term.operands))
        return factors[id(term)].at(point) if isinstance(term, Reference) else lift(term, f32)

    if product:
        total = contract(g, output.array, [*factors.values()], output.loops, program.sizes)
    else:
        reduced, op = statement.loops[len(kept) :], Op.MAX if statement.operator == "max=" else Op.ADD
        total = over_loops(
            g, output.array, output.loops, reduced, program.sizes, lambda p: value(statement.value, p), op
        )
    dtype = float_type(element)
    return total if dtype == f32 else nn.elementwise(g, output.array, lambda x: x.cast(dtype), total)


def _multiplied(term: Term) -> list[Reference] | None:
    """The arrays, if the term is just their product."""
    if isinstance(term, Apply) and term.function == "*":
        left, right = map(_multiplied, term.operands)
        return left + right if left and right else None
    return [term] if isinstance(term, Reference) else None


def _activations(program: Statements, product: list[Reference], buffers: dict[str, Buffer]) -> Reference | None:
    """Of two quantised factors, the first that suits activations arrives in f32, and is rounded on its way in."""
    formats = [program.formats[reference.array] for reference in product]
    if len(product) != 2 or not all(format.is_scaled for format in formats) or any(r.array in buffers for r in product):
        return None
    for x, w in (product, product[::-1]):
        n, k = [subscript.loop for subscript in w.subscripts] if len(w.subscripts) == 2 else (None, None)
        is_linear = n and k and n not in x.loops and x.subscripts and x.subscripts[-1].loop == k and x.array != w.array
        if is_linear and _as_activations(program.formats[x.array]):
            return x
    return None


def _factor(
    g: Graph, program: Statements, reference: Reference, buffers: dict[str, Buffer], is_rounded: bool
) -> Factor:
    name, format, box = reference.array, program.formats[reference.array], program.box(reference.array)
    shape = program.shape(name)
    if name not in buffers:
        if is_rounded or not format.is_scaled:
            buffers[name] = array(name, f32 if is_rounded else float_type(format.element), *shape)
        elif len(shape) == 2:
            buffers[name] = nn.weight(name, (shape[0], shape[1]), format)
        else:
            raise pointing(program.text, reference.position, f"a CPU kernel reads {format} from a matrix. {_SIMULATE}")
    ends = zip(reference.subscripts, box, strict=True)
    buffer, subscripts = buffers[name], tuple(Subscript(s.weights, s.offset - low) for s, (low, _) in ends)
    if format.is_scaled and buffer.format is None and (activations := _as_activations(format)):
        return Factor(rounded(g, buffer, activations), subscripts, unrounded=(buffer, activations))
    return Factor(buffer, subscripts)


def _as_activations(format: Format) -> Format | None:
    """The format for activations, or None if it is more likely a weight's: narrow, with a zero point or one scale."""
    if not is_encoded(format) or (isinstance(format.element, Int) and format.element.bits < 8):
        return None
    try:
        return activation_format(replace(format, scale=None) if format.scale == F16 else format)
    except FormatError:
        return None
