"""Affine analysis of indices: their bounds, and their form as weighted sums."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Final

from bitlathe.ir.expr import Binary, Broadcast, Buffer, Cast, Const, Expr, Interval, Iota, Op, Select, Size, Var, lift
from bitlathe.ir.types import i64
from bitlathe.ir.walk import loads, rewrite, variables

_WRAPS_AT: Final = 1 << 63
_NOMINAL_INDEX: Final = 1 << 31  # Stands for a variable that has no bounds.


def is_size(expr: Expr) -> bool:
    """Whether an expression depends only on symbolic sizes, and so is the same throughout a call."""
    return all(isinstance(var, Size) for var in variables(expr)) and not loads(expr)


def conjuncts(condition: Expr) -> Iterator[Expr]:
    """The terms of a conjunction."""
    match condition:
        case Binary(Op.AND, a, b):
            yield from (*conjuncts(a), *conjuncts(b))
        case Const(1):
            pass
        case _:
            yield condition


def may_wrap(value: Expr) -> bool:
    """Whether an i64 is data, which may take all its bits, or has factors so large that it may overflow.

    Only the rules of addition and multiplication hold for such a value. All else is an index, and is taken not to wrap.
    """
    return _reach(value) >= _WRAPS_AT


@lru_cache(maxsize=1 << 14)
def _reach(value: Expr) -> int:
    """A bound on an integer's magnitude. Symbolic sizes count as 1: their products describe arrays that exist."""
    match value:
        case Const(number) | Iota(number):
            return abs(int(number))
        case Size():
            return 1
        case Var(bounds=known):
            return max(_NOMINAL_INDEX if math.isinf(end) else abs(int(end)) for end in known)
        case Broadcast(source):
            return _reach(source)
        case Cast(source) if not source.dtype.is_float:
            return 1 << source.dtype.bits
        case Select(_, a, b) | Binary(Op.MIN | Op.MAX, a, b):
            return max(_reach(a), _reach(b))
        case Binary(Op.MOD, _, b) | Binary(Op.AND, _, Const() as b) if bounds(b).low >= 0:
            return _reach(b)
        case Binary(Op.FLOOR_DIV | Op.SHR, a, _):
            return _reach(a)
        case Binary(Op.ADD | Op.SUB | Op.AND | Op.OR | Op.XOR, a, b):
            return min(_reach(a) + _reach(b), _WRAPS_AT)
        case Binary(Op.MUL, a, b):
            return min(_reach(a) * _reach(b), _WRAPS_AT)
        case Binary(Op.SHL, a, Const(int(count))) if 0 <= count < 64:
            return min(_reach(a) << count, _WRAPS_AT)
    return _WRAPS_AT


@lru_cache(maxsize=1 << 14)
def bounds(index: Expr) -> Interval:
    """The interval of an i64 expression. Nothing is known of a narrower integer, since it wraps."""
    if index.dtype.scalar != i64:
        return Interval()
    if not isinstance(index, Const | Var) and may_wrap(index):
        is_choice = isinstance(index, Binary) and index.op in (Op.MIN, Op.MAX)
        low, high = _exact_bounds(index) if is_choice else Interval()
        return Interval(max(low, -_WRAPS_AT), min(high, _WRAPS_AT - 1))  # So a variable that holds it is data too.
    return _exact_bounds(index)


def _exact_bounds(index: Expr) -> Interval:
    match index:
        case Const(value):
            return Interval(value, value)
        case Var(bounds=known):
            return known
        case Iota(count):
            return Interval(0, count - 1)
        case Broadcast(source):
            return bounds(source)
        case Select(_, a, b):
            return Interval(min(bounds(a).low, bounds(b).low), max(bounds(a).high, bounds(b).high))
        case Binary(op, a, b):
            return _combine(op, bounds(a), bounds(b))
    return Interval()


def _combine(op: Op, a: Interval, b: Interval) -> Interval:
    match op:
        case Op.ADD:
            return Interval(a.low + b.low, a.high + b.high)
        case Op.SUB:
            return Interval(a.low - b.high, a.high - b.low)
        case Op.MUL:
            corners = [x * y if x and y else 0 for x in a for y in b]  # Zero times an unknown is zero, not NaN.
            return Interval(min(corners), max(corners))
        case Op.FLOOR_DIV if b.low == b.high > 0:
            return Interval(*(end if math.isinf(end) else end // b.low for end in a))
        case Op.FLOOR_DIV | Op.MOD if a.low >= 0 and b.low == 0:  # A divisor of zero gives zero.
            return Interval(0, a.high)
        case Op.MOD if b.low > 0:
            return Interval(0, b.high - 1)
        case Op.MIN:
            return Interval(min(a.low, b.low), min(a.high, b.high))
        case Op.MAX:
            return Interval(max(a.low, b.low), max(a.high, b.high))
    return Interval()


@dataclass(frozen=True, slots=True)
class Sum:
    """`constant` plus each term times its weight. A term is anything that is not itself a sum."""

    terms: Mapping[Expr, int]
    constant: int = 0

    @staticmethod
    @lru_cache(maxsize=1 << 14)
    def of(index: Expr) -> "Sum":
        match index:
            case Const(value):
                return Sum({}, int(value))
            case Broadcast(source):
                return Sum.of(source)
            case Binary(Op.ADD, a, b):
                return Sum.of(a) + Sum.of(b)
            case Binary(Op.SUB, a, b):
                return Sum.of(a) + Sum.of(b) * -1
            case Binary(Op.MUL, a, Const(weight)) | Binary(Op.MUL, Const(weight), a):
                return Sum.of(a) * int(weight)
            case Binary(Op.MUL, a, Binary(Op.MUL, b, Const(weight))) | Binary(
                Op.MUL, Binary(Op.MUL, a, Const(weight)), b
            ):
                return Sum.of(a * b) * int(weight)
        return Sum({index: 1})

    def __add__(self, other: "Sum") -> "Sum":
        terms = dict(self.terms)
        for term, weight in other.terms.items():
            terms[term] = terms.get(term, 0) + weight
        return Sum({term: weight for term, weight in terms.items() if weight}, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Sum":
        return Sum({term: weight * factor for term, weight in self.terms.items() if factor}, self.constant * factor)

    def split(self, divisor: int) -> tuple["Sum", "Sum"]:
        """`whole` and `rest`, such that this sum is `whole * divisor + rest`."""
        whole = {term: weight // divisor for term, weight in self.terms.items() if weight % divisor == 0}
        rest = {term: weight for term, weight in self.terms.items() if weight % divisor}
        return Sum(whole, self.constant // divisor), Sum(rest, self.constant % divisor)

    def expression(self) -> Expr:
        total = lift(0)
        for term, weight in sorted(self.terms.items(), key=lambda item: item[0].lanes):  # Scalar work comes first.
            total += term if weight == 1 else term * weight
        return total + self.constant if self.constant else total


def first_lane(index: Expr) -> Expr:
    def scalar(expr: Expr) -> Expr:
        return expr.source if isinstance(expr, Broadcast) else lift(0) if isinstance(expr, Iota) else expr

    return index if index.lanes == 1 else rewrite(index, scalar)


@lru_cache(maxsize=1 << 12)
def lane_stride(index: Expr) -> tuple[Expr, int] | None:
    """`base` and `stride` such that lane i of `index` is `base + i * stride`, if it has that form."""
    total = Sum.of(index)
    terms = dict(total.terms)
    stride = terms.pop(Iota(index.lanes), 0)
    if any(term.lanes > 1 for term in terms):
        return None
    return Sum(terms, total.constant).expression(), stride


def run_start(index: Expr) -> Expr | None:
    """The first lane of a vector index, if its lanes are consecutive."""
    form = lane_stride(index)
    return form[0] if form and form[1] == 1 else None


def run_alignment(buffer: Buffer, offset: Expr) -> int:
    """The bytes, up to 16, that surely divide the address of a run of elements. It is 1 if they are no run."""
    if not (buffer.strides is None or buffer.is_aligned) or (first := run_start(offset)) is None:
        return 1
    start = Sum.of(first)
    return math.gcd(math.gcd(start.constant, *start.terms.values()) * buffer.dtype.nbytes, 16)
