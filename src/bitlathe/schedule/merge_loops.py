"""A definition with as few loops as its accesses allow, in the order of memory.

for b, t, c: y[b, t, c] = x[b, t, c] + bias[c]    ->    for m, c: y[m // T, m % T, c] = x[m // T, m % T, c] + bias[c]

The divisions cancel when the buffers are flattened.
"""

import math
from typing import Final, TypeAlias

from bitlathe.analysis.access_patterns import nominal, step
from bitlathe.ir.affine import is_size
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Const, Expr, Load, Reduce, Var, lift
from bitlathe.ir.simplify import recombined
from bitlathe.ir.walk import Tree, loads, rewrite, substitute, walk

_Loops: TypeAlias = list[tuple[Var, Expr]]

_LARGEST_STEP: Final = 1 << 14  # In elements, of an outermost loop that may have too few steps to share out.


def merge_loops(definition: Compute) -> Compute:
    value = rewrite(definition.value, _merge_reductions)
    loops = list(zip(definition.axes, definition.shape, strict=True))
    loops, (place, value) = _merged(loops, (definition.place, value), definition.place)
    is_symbolic = not all(isinstance(extent, Const) for _, extent in loops)
    while is_symbolic and len(loops) > 2 and math.prod(nominal(extent) for _, extent in loops[1:]) > _LARGEST_STEP:
        loops[0], digits = _joined(loops.pop(0), loops[0])
        place, value = substitute((place, value), digits)
    return Compute(tuple(var for var, _ in loops), tuple(extent for _, extent in loops), place, value)


def _merge_reductions(expr: Expr) -> Expr:
    loops, term = list[tuple[Var, Expr]](), expr
    while isinstance(expr, Reduce) and isinstance(term, Reduce) and term.op is expr.op and is_size(term.extent):
        loops.append((term.axis, term.extent))
        term = term.body
    if not isinstance(expr, Reduce) or not loops:
        return expr
    loops, term = _merged(loops, term, next(iter(loads(term)), None))
    for var, extent in reversed(loops):
        term = Reduce(expr.op, var, extent, term)
    return term


def _merged(loops: _Loops, tree: Tree, leader: Load | None) -> tuple[_Loops, Tree]:
    """Sort loops by their steps in the `leader` access, and join neighbours where no access then needs a division."""
    steps = {var: None if leader is None else step(leader, var) for var, extent in loops if extent is not lift(1)}
    tree = substitute(tree, {var: lift(0) for var, _ in loops if var not in steps})
    loops = [(var, extent) for var, extent in loops if var in steps]
    if all(steps.values()):
        loops.sort(key=lambda loop: -abs(steps[loop[0]] or 0))

    result, flat = loops[:1], recombined(rewrite(tree, _flattened))
    for loop in loops[1:]:
        both, digits = _joined(result[-1], loop)
        tried = recombined(substitute(flat, digits))
        if set(digits.values()).isdisjoint(walk(*tried if isinstance(tried, tuple) else (tried,))):
            result[-1], tree, flat = both, substitute(tree, digits), tried
        else:
            result.append(loop)
    return result, tree


def _joined(outer: tuple[Var, Expr], inner: tuple[Var, Expr]) -> tuple[tuple[Var, Expr], dict[Var, Expr]]:
    extent = outer[1] * inner[1]
    var = loop_variable(f"{outer[0].name}·{inner[0].name}", extent)
    return (var, extent), {outer[0]: var // inner[1], inner[0]: var % inner[1]}


def _flattened(expr: Expr) -> Expr:
    return Load(expr.buffer, (expr.buffer.offset(expr.indices),), expr.mask) if isinstance(expr, Load) else expr
