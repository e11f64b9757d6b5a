"""From a kernel's expressions to what the solver reads: affine accesses, and the cost of a vector of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Final, TypeAlias

from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import Vector, unit_vector
from bitlathe.ir.affine import Sum, lane_stride
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import (
    Binary,
    Buffer,
    Cast,
    Const,
    Expr,
    Load,
    Lookup,
    Math,
    MathOp,
    Node,
    Reduce,
    Select,
    Size,
    Var,
    binary,
    lift,
    static,
)
from bitlathe.ir.simplify import recombined, simplify
from bitlathe.ir.types import i64
from bitlathe.ir.walk import loads, rewrite, variables, walk

Sizes: TypeAlias = Mapping[str, int]  # Symbolic sizes, by name.

_NOMINAL_SIZE: Final = 256
# The vector operations that each function's approximation takes, roughly. Those in f64 count twice.
_OPERATIONS: Final = {
    **dict.fromkeys((MathOp.EXP, MathOp.FLUSHED_EXP, MathOp.EXP2, MathOp.EXPM1, MathOp.ERF), 16),
    **dict.fromkeys((MathOp.LOG, MathOp.LOG1P, MathOp.ATAN2, MathOp.TANH), 25),
    **dict.fromkeys((MathOp.LOG2, MathOp.LOG10), 40),
    **dict.fromkeys((MathOp.POW, MathOp.SIN, MathOp.COS, MathOp.TAN, MathOp.FMOD), 80),
}


def at_sizes(extent: Expr, sizes: Sizes) -> int:
    """An extent that depends on other loops or on data is taken at 1."""

    def value(expr: Expr) -> Expr:
        if isinstance(expr, Var | Load):
            return lift(sizes.get(expr.name, 1) if isinstance(expr, Size) else 1)
        # Folded here, since a small size can make a divisor negative, and `simplify` leaves such a division.
        return binary(expr.op, expr.a, expr.b) if isinstance(expr, Binary) else expr

    return max(static(simplify(rewrite(extent, value))), 1)


def nominal(extent: Expr) -> int:
    """An extent at typical symbolic sizes, for a choice that must be made before the real ones are known."""
    if isinstance(extent, Const):
        return static(extent)
    return at_sizes(extent, {var.name: _NOMINAL_SIZE for var in variables(extent)})


def array_name(buffer: Buffer) -> str:
    """A name for a buffer in a nest. It is unique, which the buffer's own name is not."""
    return f"{buffer.name}#{id(buffer)}"


def plain_name(array: str) -> str:
    return array.partition("#")[0]


def accesses_of(loops: Sequence[Expr], places: Iterable[Load], written: Load | None, exact: bool) -> list[Access]:
    """A subscript that is not affine may or may not move. If `exact`, it is left out, which can only lower a bound."""
    result = []
    for place in places:
        rows, steps = [_weights(index, loops) for index in place.indices], _weights(_offset(place), loops)
        if None in rows and steps is not None:  # A reshape: the subscripts only make sense together.
            rows = [steps]
        elif not exact:
            opaque = variables(*(index for index, row in zip(place.indices, rows, strict=True) if row is None))
            rows += [unit_vector(at, len(loops)) for at, loop in enumerate(loops) if loop in opaque]
        buffer = place.buffer
        bits = buffer.format.bits_per_element(_static_shape(buffer)) if buffer.format else 8 * buffer.dtype.nbytes
        subscripts = tuple(row for row in rows if row is not None)
        result.append(Access(array_name(buffer), subscripts, bits, place is written, steps=steps))
    return result


def needed_once(accesses: Iterable[Access]) -> tuple[Access, ...]:
    return tuple(replace(access, once=True) for access in accesses)


def gathers(*roots: Node) -> int:
    """The number of loads whose lanes are neither contiguous nor all the same."""
    return sum(map(_is_scattered, loads(*roots)))


@lru_cache(maxsize=1 << 10)
def _is_scattered(access: Load) -> bool:
    form = lane_stride(simplify(_offset(access)))
    return form is None or form[1] not in (0, 1)


def step(access: Load, var: Var) -> int | None:
    """An access's stride along a loop, in elements, if it is constant. Symbolic sizes are taken as nominal."""
    terms = _nominal_terms(access)
    return None if any(term is not var and var in variables(term) for term in terms) else terms.get(var, 0)


@lru_cache(maxsize=1 << 10)
def _nominal_terms(access: Load) -> Mapping[Expr, int]:
    offset = rewrite(_offset(access), lambda expr: lift(_NOMINAL_SIZE) if isinstance(expr, Size) else expr)
    return Sum.of(simplify(offset)).terms


def operations(*roots: Node) -> int:
    """The vector operations of one evaluation. Index arithmetic is left out."""
    nodes = [n for n in walk(*roots) if isinstance(n, Binary | Cast | Lookup | Math | Select) and n.dtype.scalar != i64]
    return sum(_OPERATIONS.get(node.op, 1) if isinstance(node, Math) else 1 for node in nodes)


def _static_shape(matrix: Buffer) -> tuple[int, int]:
    return at_sizes(matrix.shape[0], {}), static(matrix.shape[1])


def _offset(place: Load) -> Expr:
    return recombined(place.buffer.offset(place.indices))


def _weights(index: Expr, loops: Sequence[Expr]) -> Vector | None:
    terms = Sum.of(simplify(index)).terms
    if any(term not in loops and not variables(term).isdisjoint(loops) for term in terms):
        return None
    return tuple(terms.get(loop, 0) for loop in loops)


def nest_of(definition: Compute, sizes: Sizes, exact: bool = False) -> Nest:
    """A definition's loops and accesses. If `exact`, nothing in it may overstate a lower bound."""
    loops, places = all_loops(definition), loads(definition.place, definition.value)
    accesses = tuple(dict.fromkeys(accesses_of([*loops], places, definition.place, exact)))
    term = definition.value
    while isinstance(term, Reduce):
        term = term.body
    if exact and all_reductions(term):  # Then its loops are no perfect nest.
        accesses = needed_once(accesses)
    return Nest(tuple(var.name for var in loops), tuple(at_sizes(e, sizes) for e in loops.values()), accesses)


def all_reductions(value: Expr) -> list[Reduce]:
    return [node for node in walk(value) if isinstance(node, Reduce)]


def all_loops(definition: Compute) -> dict[Var, Expr]:
    return definition.domain | {reduction.axis: reduction.extent for reduction in all_reductions(definition.value)}


def is_computed(factor: Expr) -> bool:
    """Whether an element takes more than a plain load."""
    return not isinstance(factor, Load) or factor.mask is not None or bool(loads(*factor.indices))
