"""Whether conditions on integers can all hold, decided by isl.

Sums, division by constants, minimums and selections are exact. Any other term, such as a product of two variables,
stands for some integer within its bounds. So "they cannot" is always a proof, while an example may not be real.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Final

from bitlathe.ir.affine import bounds, may_wrap
from bitlathe.ir.expr import Binary, Cast, Const, Expr, Interval, Op, Select, Size, Var, lift, node
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import boolean, i64

_MOST_OPERATIONS: Final = 2_000_000  # Of isl's, for one question: about a second.
_COMPARISONS: Final = {Op.LT: "lt_set", Op.LE: "le_set", Op.EQ: "eq_set", Op.NE: "ne_set"}
_ARITHMETIC: Final = {Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.MIN: "min", Op.MAX: "max"}


@node
class Unknown(Var):
    """A value that is known only at run time, such as a loaded one."""


@dataclass(frozen=True, slots=True)
class Example:
    values: dict[Expr, int]
    is_real: bool  # Whether it rests on nothing that was only supposed.
    is_general: bool = False  # Whether there is one for all symbolic sizes above zero.


def example(*conditions: Expr) -> Example | None:
    """Values for which all the conditions hold. None proves that there are none."""
    conditions = simplify(conditions)
    if any(isinstance(condition, Const) and not condition.value for condition in conditions):
        return None
    import islpy  # Built-in kernels seldom get this far.

    context = islpy.Context()
    context.set_max_operations(_MOST_OPERATIONS)
    try:
        return _Problem(islpy, context, conditions).example()
    except islpy.Error:
        return Example({}, is_real=False)


def _exact_form(expr: Expr) -> Expr | None:
    """The expression or an equal one, if isl can take its outermost operation."""
    if isinstance(expr, Const):
        return expr
    if expr.dtype not in (i64, boolean):
        return None
    match expr:
        case Select() | Binary(Op.MIN | Op.MAX):
            return expr if expr.dtype == i64 or isinstance(expr, Select) else None
        case Binary(op, a, _) if a.dtype == boolean:
            return expr if op in (Op.AND, Op.OR, Op.EQ, Op.NE) else None
        case Binary(op, a, _) if op.compares:
            return expr if a.dtype == i64 else _widened(expr) if _is_narrow(a) else None
        case Cast(Binary(Op.MIN | Op.MAX) as source) if expr.dtype == i64 and _is_narrow(source):
            return _widened(source)
        case Cast(Binary(Op.MOD | Op.AND, _, Const()) as source) if expr.dtype == i64 and _is_narrow(source):
            return _exact_form(_widened(source))
        case Binary(Op.FLOOR_DIV | Op.MOD, _, Const(divisor)) if divisor > 0:
            return expr
        case Binary(Op.SHR, a, Const(int(count))) if 0 < count < 63:
            return a // (1 << count)
        case Binary(Op.AND, a, Const(int(mask))) if 0 < mask < 1 << 62 and mask & mask + 1 == 0:
            return a % (mask + 1)
        case _ if may_wrap(expr):
            return None
        case Binary(Op.ADD | Op.SUB) | Binary(Op.MUL, Const(), _) | Binary(Op.MUL, _, Const()):
            return expr
        case Binary(Op.SHL, a, Const(int(count))) if 0 < count < 63:
            return a * (1 << count)
    return None


def _is_narrow(expr: Expr) -> bool:
    return expr.dtype.is_integer and expr.dtype.bits < 64 and expr.lanes == 1


def _widened(expr: Binary) -> Expr:
    """The same operation in i64. It must be one that cannot wrap."""
    return Binary(expr.op, *(lift(int(x.value)) if isinstance(x, Const) else x.cast(i64) for x in (expr.a, expr.b)))


def _range_of(term: Expr) -> Interval:
    match term:
        case _ if term.dtype == boolean:
            return Interval(0, 1)
        case Cast(source) if not source.dtype.is_float and source.dtype.bits < 64:
            least = -(1 << source.dtype.bits - 1) if source.dtype.holds(-1, -1) else 0
            return Interval(least, least + (1 << source.dtype.bits) - 1)
        case Binary(Op.SHR, a, _) if bounds(a).low >= 0:
            return Interval(0, bounds(a).high)
    return bounds(term)


class _Problem:
    def __init__(self, isl: Any, context: Any, conditions: Sequence[Expr]) -> None:
        self.isl, self.context, self.conditions = isl, context, conditions
        self.terms = self._terms(conditions)
        self.space = isl.Space.set_alloc(context, 0, len(self.terms))
        self.universe = isl.Set.universe(self.space)
        local = isl.LocalSpace.from_space(self.space)
        self.dimensions = [isl.PwAff.var_on_domain(local, isl.dim_type.set, at) for at in range(len(self.terms))]
        self.known: dict[Expr, Any] = {
            term: dimension.pos_set() if term.dtype == boolean else dimension
            for term, dimension in zip(self.terms, self.dimensions, strict=True)
        }

    def example(self) -> Example | None:
        points = reduce(lambda a, b: a.intersect(b), map(self._translated, self.conditions), self._in_range())
        if points.is_empty():
            return None
        point, kind = points.sample_point(), self.isl.dim_type.set
        values = {term: point.get_coordinate_val(kind, at).to_python() for at, term in enumerate(self.terms)}
        is_real = all(isinstance(term, Var) and not isinstance(term, Unknown) for term in self.terms)
        return Example(values, is_real, is_real and self._is_general(points))

    def _is_general(self, points: Any) -> bool:
        sizes = self.universe
        for at, (term, dimension) in enumerate(zip(self.terms, self.dimensions, strict=True)):
            if isinstance(term, Size):
                sizes = sizes.intersect(dimension.pos_set())
            else:
                points = points.eliminate(self.isl.dim_type.set, at, 1)
        return bool(sizes.is_subset(points))

    @staticmethod
    def _terms(conditions: Sequence[Expr]) -> list[Expr]:
        forms: dict[Expr, Expr | None] = {}
        pending = list(conditions)
        while pending:
            if (expr := pending.pop()) not in forms:
                form = forms[expr] = _exact_form(expr)
                pending += [child for child in (() if form is None else form.children) if isinstance(child, Expr)]
        return [expr for expr, form in forms.items() if form is None]

    def _in_range(self) -> Any:
        points = self.universe
        for term, dimension in zip(self.terms, self.dimensions, strict=True):
            for end, keeps in zip(_range_of(term), (dimension.ge_set, dimension.le_set), strict=True):
                points = points if math.isinf(end) else points.intersect(keeps(self._constant(int(end))))
        return points

    def _constant(self, value: int) -> Any:
        return self.isl.PwAff.val_on_domain(self.universe, self.isl.Val.read_from_str(self.context, str(value)))

    def _translated(self, expr: Expr) -> Any:
        """A set for a condition, and a piecewise affine function for an integer."""
        if expr not in self.known:
            self.known[expr] = self._translate(_exact_form(expr))
        return self.known[expr]

    def _translate(self, expr: Expr | None) -> Any:
        match expr:
            case Const(value) if expr.dtype == boolean:
                return self.universe if value else self.isl.Set.empty(self.space)
            case Const(value):
                return self._constant(int(value))
            case Select():
                condition, yes, no = map(self._translated, expr.fields)
                if expr.dtype == boolean:
                    return condition.intersect(yes).union(no.subtract(condition))
                return condition.indicator_function().cond(yes, no)
        assert isinstance(expr, Binary)
        op, a, b = expr.op, self._translated(expr.a), self._translated(expr.b)
        if op in (Op.AND, Op.OR):
            return (a.intersect(b) if op is Op.AND else a.union(b)).coalesce()
        if expr.a.dtype == boolean:
            differ = a.subtract(b).union(b.subtract(a))
            return differ if op is Op.NE else differ.complement()
        if op in (Op.FLOOR_DIV, Op.MOD):
            quotient = a.div(b).floor()
            return quotient if op is Op.FLOOR_DIV else a.sub(quotient.mul(b))
        return getattr(a, (_COMPARISONS | _ARITHMETIC)[op])(b)
