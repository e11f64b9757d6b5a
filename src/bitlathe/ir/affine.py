"""What can be known of an index without running it: its bounds, and its form as a weighted sum."""

import math
from dataclasses import dataclass
from functools import lru_cache

from bitlathe.ir.expr import Binary, Broadcast, Const, Expr, Interval, Iota, Op, Select, Var, lift
from bitlathe.ir.types import i64


@lru_cache(maxsize=1 << 14)
def bounds(index: Expr) -> Interval:
    """Index arithmetic is taken never to overflow its 64 bits. Narrower integers wrap, so nothing is known of them."""
    if index.dtype.scalar != i64:
        return Interval()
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
        case Op.FLOOR_DIV | Op.MOD if a.low >= 0 and b.low == 0:  # A divisor of zero is never reached.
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

    terms: dict[Expr, int]
    constant: int = 0

    @staticmethod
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
            total += term * weight
        return total + self.constant


def lane_stride(index: Expr) -> tuple[Expr, int] | None:
    """`base` and `stride` such that lane i of `index` is `base + i * stride`, if it has that form."""
    total = Sum.of(index)
    terms = dict(total.terms)
    stride = terms.pop(Iota(index.lanes), 0)
    if any(term.lanes > 1 for term in terms):
        return None
    return Sum(terms, total.constant).expression(), stride
