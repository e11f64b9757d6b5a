"""Index arithmetic in a normal form, and conditions that the indices' bounds decide.

An `i64` is taken as an exact integer only where it is an index: not where it comes from memory, or may overflow.
"""

import math
from functools import lru_cache

from bitlathe.ir.affine import Sum, bounds, may_wrap
from bitlathe.ir.expr import Binary, Broadcast, Const, Expr, Load, Op, Select, lift
from bitlathe.ir.stmt import Block, For, If, Stmt
from bitlathe.ir.types import boolean, i64
from bitlathe.ir.walk import Tree, rewrite


def simplify(tree: Tree) -> Tree:
    # A rule may cancel an expression's only vector term; its type must not change with that.
    return rewrite(
        tree, lambda expr: _expression(expr).broadcast(expr.dtype.lanes) if expr.children else expr, _statement
    )


def recombined(tree: Tree) -> Tree:
    """Undo divisions into digits, and nothing else: x // d * d + x % d is x.

    It comes before the other rules, which would take the two digits apart in different ways.
    """

    def whole(expr: Expr) -> Expr:
        if isinstance(expr, Binary) and expr.op is Op.ADD and expr.dtype.scalar == i64:
            total = Sum.of(expr)
            if (joined := _recombine(total)) is not total:
                return joined.expression().broadcast(expr.lanes)
        return expr

    return rewrite(tree, whole)


def _expression(expr: Expr) -> Expr:
    match expr:
        case Binary(Op.LT | Op.LE as op, a, b) if a.dtype.scalar == i64 and expr.lanes > 1:
            return _for_all_lanes(_index(op, a, b))
        case Binary(op, a, b) if a.dtype.scalar == i64:
            return _index(op, a, b)
        case Binary(Op.AND, a, b) if a.dtype.scalar == boolean and (_truth(a) or _truth(b) or a is b):
            return b if _truth(a) else a
        case Select(condition, if_true, if_false) if _truth(condition) is not None:
            return if_true if _truth(condition) else if_false
        case Load(buffer, indices, Expr() as mask) if _truth(mask):
            return Load(buffer, indices, None)
        case Load(buffer, indices, Broadcast(mask)):
            return Load(buffer, indices, mask)
        case Select(Broadcast(condition), if_true, if_false):
            return Select(condition, if_true, if_false)
        case Binary(op, a, b) if a.dtype.scalar == boolean and expr.lanes > 1 == _shared(a).lanes == _shared(b).lanes:
            return Binary(op, _shared(a), _shared(b))
    return expr


@lru_cache(maxsize=1 << 14)
def _index(op: Op, a: Expr, b: Expr) -> Expr:
    match op, b:
        case (Op.ADD | Op.SUB | Op.MUL, _):
            return _recombine(Sum.of(Binary(op, a, b))).expression()
        case (Op.FLOOR_DIV | Op.MOD, Const(int(divisor))) if divisor > 0 and not may_wrap(a):
            quotient, remainder = _divide(Sum.of(a), divisor)
            return (quotient if op is Op.FLOOR_DIV else remainder).expression()
        case (Op.FLOOR_DIV | Op.MOD, _) if a is lift(0):
            return a
        case (Op.LT | Op.LE | Op.MIN | Op.MAX, _) if not may_wrap(Binary(Op.SUB, a, b)):
            low, high = bounds(Sum.of(a - b).expression())
            if op is Op.LT and (high < 0 or low >= 0):
                return lift(high < 0, boolean)
            if op is Op.LE and (high <= 0 or low > 0):
                return lift(high <= 0, boolean)
            if not op.compares and (high <= 0 or low >= 0):
                return a if (high <= 0) == (op is Op.MIN) else b
    return Binary(op, a, b)


def _for_all_lanes(comparison: Expr) -> Expr:
    """Make a vector comparison scalar if all lanes agree: 8 * i + iota(8) < 32 is i < 4."""
    if not isinstance(comparison, Binary) or may_wrap(difference := comparison.a - comparison.b):
        return comparison
    quotient, _ = _divide(Sum.of(difference - int(comparison.op is Op.LE)), comparison.lanes)
    return comparison if any(term.lanes > 1 for term in quotient.terms) else quotient.expression() < 0


def _shared(expr: Expr) -> Expr:
    return expr.source if isinstance(expr, Broadcast) else expr


def _divide(total: Sum, divisor: int) -> tuple[Sum, Sum]:
    """The quotient and remainder, with as little as possible left under the division."""
    whole, rest = total.split(divisor)
    if _is_below(rest, divisor):
        return whole, rest
    # In (16 * i + lane) // 64 the lane cannot carry: it is i // 4, and the lane goes to the remainder.
    for unit in sorted({math.gcd(weight, divisor) for weight in rest.terms.values()} - {1}, reverse=True):
        coarse, fine = rest.split(unit)
        if _is_below(fine, unit):
            quotient, remainder = _divide(coarse, divisor // unit)
            return whole + quotient, remainder * unit + fine
    dividend = rest.expression()
    return whole + Sum.of(dividend // divisor), Sum.of(dividend % divisor)


def _recombine(total: Sum) -> Sum:
    for term, weight in total.terms.items():
        match term:
            case Binary(Op.MOD, x, divisor) if bounds(divisor).low >= 0 and not may_wrap(divisor):
                whole = Sum.of(x // divisor * divisor) * weight
                if whole.terms and whole.terms.items() <= total.terms.items():
                    return _recombine(total + whole * -1 + Sum.of(x - term) * weight)
    return total


def _is_below(total: Sum, limit: int) -> bool:
    low, high = bounds(total.expression())
    return low >= 0 and high < limit


def _truth(condition: Expr) -> bool | None:
    match condition:
        case Const(value) | Broadcast(Const(value)):
            return bool(value)
    return None


def _statement(stmt: Stmt) -> Stmt | Block:
    match stmt:
        case If(condition, then, otherwise) if _truth(condition) is not None:
            return then if _truth(condition) else otherwise
        case For(extent=Const(0)):
            return ()
    return stmt
