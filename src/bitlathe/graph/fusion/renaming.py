"""Undoing a reshape or a permutation: which point of a reader takes each element of what it reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from bitlathe.graph.monomials import Monomial
from bitlathe.ir.affine import is_size
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Binary, Const, Expr, Load, Op, Var, lift
from bitlathe.ir.simplify import simplify
from bitlathe.ir.walk import substitute

_ONE: Final = Monomial()


@dataclass(frozen=True, slots=True)
class _Digit:
    """`axis // weight % extent`."""

    axis: Var
    weight: Monomial
    extent: Monomial


def inverse(reader: Compute, access: Load, producer: Compute) -> tuple[Expr, ...] | None:
    """The reader's point in terms of the producer's axes, if `access` takes each element exactly once.

    It does if the digits of the reader's axes, dealt out again, are just those of the producer's.
    """
    extents = {axis: Monomial.of(extent) for axis, extent in reader.domain.items()}
    units = {axis: lift(0) for axis, extent in extents.items() if extent == _ONE}
    values: dict[_Digit, Expr] = {}
    for index, axis, extent in zip(access.indices, producer.axes, producer.shape, strict=True):
        if extent is lift(1):
            continue
        terms = [(_digit(term, extents), weight) for term, weight in _terms(simplify(substitute(index, units)), _ONE)]
        digits = [(digit, weight) for digit, weight in terms if digit and digit not in values]
        if len(digits) < len(terms) or not _cover([(w, digit.extent) for digit, w in digits], Monomial.of(extent)):
            return None
        for digit, weight in digits:
            upper, is_top = axis // weight.expression(), weight * digit.extent == Monomial.of(extent)
            values[digit] = upper if is_top else upper % digit.extent.expression()
    point = []
    for axis, total in extents.items():
        own = [digit for digit in values if digit.axis is axis]
        if not _cover([(digit.weight, digit.extent) for digit in own], total):
            return None
        point.append(sum((values[digit] * digit.weight.expression() for digit in own), start=lift(0)))
    return tuple(point)


def _terms(index: Expr, weight: Monomial) -> Iterator[tuple[Expr, Monomial]]:
    match index:
        case Const(0):
            pass
        case Binary(Op.ADD, a, b):
            yield from (*_terms(a, weight), *_terms(b, weight))
        case Binary(Op.MUL, a, b) if is_size(b):
            yield from _terms(a, weight * Monomial.of(b))
        case Binary(Op.MUL, a, b) if is_size(a):
            yield from _terms(b, weight * Monomial.of(a))
        case _:
            yield index, weight


def _digit(term: Expr, extents: Mapping[Var, Monomial]) -> _Digit | None:
    match term:
        case Var() if term in extents:
            return _Digit(term, _ONE, extents[term])
        case Binary(Op.FLOOR_DIV | Op.MOD as op, source, size) if is_size(size) and (whole := _digit(source, extents)):
            divisor = Monomial.of(size)
            if (rest := whole.extent.over(divisor)) is None:
                return None
            weight, extent = (whole.weight, divisor) if op is Op.MOD else (whole.weight * divisor, rest)
            return _Digit(whole.axis, weight, extent)
    return None


def _cover(digits: Sequence[tuple[Monomial, Monomial]], total: Monomial) -> bool:
    """Whether digits of these weights and extents count to `total`, with no gap and no overlap."""
    left, reached = dict(digits), _ONE
    if len(left) < len(digits):
        return False
    while reached in left:
        reached *= left.pop(reached)
    return not left and reached == total
