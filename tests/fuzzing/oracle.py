"""What a graph computes, by the interpreter, from its definitions as they were written.

Beside each value is a bound on how far a correct compiler's may lie from it. Each float operation may round, and a sum
may take its terms in any order. Integers are exact. A bound is infinite where anything may result, as when the two
sides of a comparison are too close to call.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from bitlathe.formats.codec import decode, spread
from bitlathe.formats.elements import E8M0, Int, Table, code_values
from bitlathe.formats.format import F32, TF32
from bitlathe.formats.rounding import levels_of
from bitlathe.ir import expr as e
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, MathOp, Op
from bitlathe.ir.interpret import BINARY, MATH, Machine, evaluate
from bitlathe.ir.reductions import identity
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads
from bitlathe.quantisers.encoder import encode

ULP = 2.0**-23  # Two roundings: the interpreter's and the compiler's.
_FLUSHED = 2.0**-124
_FUNCTION_ULPS = 8  # The worst in the table of docs/numerics.md, and NumPy's own.
_EXACT_FUNCTIONS = (MathOp.ROUND, MathOp.FLOOR, MathOp.CEIL, MathOp.TRUNC)
_CHOICES = {Op.MAX: np.maximum, Op.MIN: np.minimum, Op.NAN_MAX: np.maximum, Op.NAN_MIN: np.minimum}


@dataclass
class Bounded:
    values: np.ndarray
    errors: np.ndarray

    @staticmethod
    def exact(values):
        return Bounded(np.array(values), np.zeros(values.shape))

    @staticmethod
    def rounded(values, errors, dtype):
        """From f64 values, to a type that may be narrower."""
        low, middle, high = ((values + side * (errors + _rounding(values))).astype(dtype) for side in (-1, 0, 1))
        moved = np.maximum(_distance(low, middle), _distance(high, middle))
        return Bounded(middle, moved + _unless(np.isfinite(errors)))

    def wrong(self, found):
        """Where `found` is not allowed."""
        if self.values.dtype.kind in "iub":
            return (found != self.values) & (self.errors == 0)
        return _distance(found, self.values) > self.errors + 4 * _FLUSHED

    @property
    def is_sharp(self):
        """Whether most of it is pinned down to a hundredth of its typical size, or to 1e-5 if it cancels to zero."""
        sizes = np.abs(np.nan_to_num(self.values.astype(float), posinf=0, neginf=0))
        cancels = (sizes <= self.errors) & (self.errors < 1e-5)
        return not sizes.size or np.mean((self.errors <= 0.01 * sizes.mean()) | cancels) > 0.5


@dataclass(frozen=True)
class InOrder(Compute):
    """Its points may share a place, which they update in turn."""

    combine: Op | None


@dataclass(frozen=True)
class Reference:
    """A meaning in NumPy: from a `Bounded` for each source, that of the output."""

    output: Buffer
    sources: tuple[Buffer, ...]
    function: Callable


def expected(definitions, given, sizes, seen_by=None, machine=None):
    """Every buffer after they have run. A product with a buffer in `seen_by` sees that function of its other factor."""
    known, machine = dict(given), machine or Bounding
    with np.errstate(all="ignore"):
        for definition in definitions:
            output = definition.output
            if isinstance(definition, Reference):
                known[output] = definition.function(*(known[source] for source in definition.sources))
                continue
            if output not in known:
                dtype = float if machine.is_wide and output.dtype.is_float else output.dtype.numpy
                known[output] = Bounded.exact(np.zeros(_extents(output.shape, sizes), dtype))
            points, count = _points(definition, sizes)
            if count:
                lanes = machine(_as_seen(known, definition, seen_by or {}), sizes | points, count)
                known[output] = _stored(known[output], definition, lanes)
            if output.format and not machine.is_wide:
                known[output] = rounded(known[output], output.format)
    return known


def _points(definition, sizes):
    """In order. An extent may depend on the axes before it."""
    points, count = {}, 1
    for axis, extent in definition.domain.items():
        owners, points[axis] = _spread(np.broadcast_to(evaluate(extent, sizes | points), count))
        points, count = {var: at if var is axis else at[owners] for var, at in points.items()}, len(owners)
    return points, count


def _spread(counts):
    """For each of so many steps of each lane: its lane, and its number there."""
    owners = np.repeat(np.arange(len(counts)), counts := np.maximum(counts, 0))
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _stored(before, definition, lanes):
    (where, active), result = (
        lanes.elements(definition.place, is_write=True),
        Bounded(before.values.copy(), before.errors.copy()),
    )
    values, errors = (part[np.broadcast_to(active, lanes.count)] for part in lanes.bounded(definition.value))
    flat, _ = np.broadcast_arrays(np.ravel_multi_index(where, result.values.shape) if where else 0, values)
    all_values, all_errors = result.values.reshape(-1), result.errors.reshape(-1)
    if (combine := getattr(definition, "combine", None)) is None:
        all_values[flat], all_errors[flat] = values, errors
        return result
    sizes = np.nan_to_num(np.abs(all_values.astype(float)), posinf=0)
    np.add.at(sizes, flat, np.nan_to_num(np.abs(values.astype(float)), posinf=0))
    _CHOICES.get(combine, BINARY[combine]).at(all_values, flat, values)
    np.add.at(all_errors, flat, errors)
    if combine is Op.ADD and definition.output.dtype.is_float:
        all_errors += _sum_ulps(np.bincount(flat, minlength=len(sizes))) * _rounding(sizes)
    return result


def _extents(shape, sizes):
    return tuple(evaluate(extent, sizes).item() for extent in shape)


def _as_seen(known, definition, seen_by):
    read = {load.buffer for load in loads(definition.value)}
    changes = (seen_by[buffer] for buffer in read if buffer in seen_by)
    return known | {buffer: change(known[buffer]) for change in changes for buffer in read - seen_by.keys()}


class Bounding(Machine):
    """Each lane is one point of an operation's box."""

    is_wide = False  # Whether every float is an f64.

    def __init__(self, known, variables, count):
        super().__init__({buffer: each.values for buffer, each in known.items()} | variables)
        self.arrays, self.variables, self.count, self.errors = known, variables, count, {}

    def bounded(self, expr):
        return np.broadcast_to(self.value(expr), self.count), np.broadcast_to(self.error(expr), self.count)

    def load(self, place, is_used=True):
        """In the array's own type, since 16-bit floats that were rounded to integers no longer fit theirs."""
        where, active = self.elements(place, is_write=False)
        values = np.zeros(len(active), self.values[place.buffer].dtype)
        values[active] = self.values[place.buffer][where]
        return values

    def error(self, expr):
        if expr not in self.errors:
            self.errors[expr] = _finite(self.bound(expr))
        return self.errors[expr]

    def bound(self, expr):
        value = self.value(expr)
        match expr:
            case e.Const() | e.Var():
                return np.zeros(1)
            case e.Reduce():
                return self.errors[expr]
            case e.Load(buffer):
                where, active = self.elements(expr, is_write=False)
                errors = np.zeros(len(active))
                errors[active] = self.arrays[buffer].errors[where]
                return errors
            case e.Select(condition, a, b):
                return self.error(condition) + np.where(self.value(condition), self.error(a), self.error(b))
            case e.Bitcast(e.Binary(Op.AND, e.Bitcast(x), e.Const())):  # Its magnitude.
                return self.error(x)
            case e.Cast(source, to) if source.dtype.is_float:
                moved = self.moved(lambda x: x.astype(source.dtype.numpy).astype(to.numpy), source)
                if to.is_float:
                    return moved
                fits = np.abs(self.value(source).astype(float)) < (2**31 if to.is_integer else np.inf)
                crosses = (np.abs(self.value(source).astype(float)) <= self.error(source)) & (self.error(source) > 0)
                return _unless(fits & ~crosses & (moved == 0))
            case e.Binary(op, a, b) if a.dtype.is_float:
                return self.of_floats(op, a, b, value)
            case e.Math(MathOp.SIN | MathOp.COS, (x,)):
                return self.error(x) + _FUNCTION_ULPS * _rounding(value)
            case e.Math(function, (x,)):
                moved = self.moved(MATH[function], x)
                return moved if function in _EXACT_FUNCTIONS else moved + _FUNCTION_ULPS * _rounding(value, moved)
        return _unless(sum(map(self.error, expr.children)) == 0)

    def of_floats(self, op, a, b, value):
        x, y, slack = self.value(a).astype(float), self.value(b).astype(float), self.error(a) + self.error(b)
        if op is Op.SUB and a is b:  # Its two errors are one.
            return _unless(np.isfinite(slack) & ~(np.abs(x) > 1e36) | (slack == 0))
        if op.compares:
            is_copy = (x == y) & (np.frexp(x)[0] * 2**16 % 1 != 0)  # So many bits do not agree by chance.
            return _unless(((slack == 0) | is_copy | ~(np.abs(x - y) <= slack)) & np.isfinite(slack))
        moved = self.moved(BINARY[op], a, b)
        rounds = (slack != 0) | ~(_is_small_integer(x) & _is_small_integer(y)) | (op is Op.DIV)
        if op in (Op.ADD, Op.SUB):  # By the terms, since a shift may be added to another first.
            return moved + np.where(rounds, _rounding(x, moved) + _rounding(y), 0)
        if op is Op.DIV:
            is_nan = (x == 0) & (y == 0) & (slack == 0)
            moved = moved + _unless((np.abs(y) > self.error(b)) | is_nan)  # Otherwise even a zero's sign would show.
        return moved if op in _CHOICES else moved + np.where(rounds, 2 * _rounding(value, moved), 0)

    def moved(self, function, *operands):
        """How far the operands' errors can move a function that is monotonic in each."""
        pairs = [(self.value(x).astype(float), self.error(x)) for x in operands]
        middle = function(*(value for value, _ in pairs))
        worst = _unless(np.isfinite(sum(error for _, error in pairs)))
        for corner in product(*((value - error, value + error) if error.any() else (value,) for value, error in pairs)):
            worst = np.maximum(worst, _distance(function(*corner), middle))
        return worst

    def reduced(self, reduction):
        """All its terms at once, as further lanes."""
        counts = np.maximum(np.broadcast_to(self.value(reduction.extent), self.count), 0)
        owners, steps = _spread(counts)
        total = np.repeat(self.value(identity(reduction.op, reduction.dtype)), self.count)
        if not len(owners):
            self.errors[reduction] = np.zeros(1)
            return total
        variables = {var: at[owners] if np.size(at) > 1 else at for var, at in self.variables.items()}
        variables[reduction.axis] = steps
        terms, errors = (lanes := type(self)(self.arrays, variables, len(owners))).bounded(reduction.body)
        match reduction.body:
            case e.Binary(Op.MUL, e.Load(Buffer("shares")) as share, _):  # Attention skips what is masked out.
                errors = errors + _unless(~(np.isnan(terms) & (lanes.value(share) == 0)))

        def summed(x):
            return np.bincount(owners, x, self.count)

        if not reduction.dtype.is_float:
            _CHOICES.get(reduction.op, BINARY[reduction.op]).at(total, owners, terms)
            bound = _unless(summed(errors) == 0)
        elif reduction.op is Op.ADD:
            total = summed(terms).astype(total.dtype)
            finite = np.where(np.isfinite(terms), terms, 0).astype(float)  # The others decide the sum alone.
            size = np.maximum(summed(finite.clip(0)), -summed(finite.clip(max=0))) + summed(errors)  # Of any part.
            rounds = summed((errors != 0) | ~_is_small_integer(terms)) > 0
            bound = summed(errors) + np.where(rounds | (size > 2**23), _sum_ulps(counts) * ULP * size, 0)
        else:
            _CHOICES[reduction.op].at(total, owners, terms)
            np.maximum.at(bound := np.zeros(self.count), owners, errors)
            bound += _unless(~np.isnan(total)) if reduction.op in (Op.MAX, Op.MIN) else 0  # The order then matters.
        self.errors[reduction] = _finite(bound)
        return total


def _is_small_integer(x):
    """Sums and products of a few are exact."""
    return (np.abs(x) < 2**11) & (x % 1 == 0)


def _sum_ulps(counts):
    """Roundings seldom all fall one way, so they grow as the root of a long sum's length (Higham and Mary, 2019)."""
    return np.minimum(counts, 4 * np.sqrt(counts)) + 4


def rounded(x, format):
    """Activations in a format. One that is nearly halfway between two codes may get either."""
    if format in (F32, TF32) or not x.values.size:
        return Bounded(x.values, x.errors + (format == TF32) * 2**-10 * np.abs(np.nan_to_num(x.values)))
    if not format.is_scaled:
        low, middle, high = (
            (x.values + side * x.errors).astype(f32.numpy).astype(format.element.numpy) for side in (-1, 0, 1)
        )
        errors = np.maximum(_distance(low, middle), _distance(high, middle)) + _unless(np.isfinite(x.errors))
        return Bounded(x.values.astype(format.element.numpy).astype(f32.numpy), errors)

    if isinstance(format.element, Int) and format.element.bits < 8:  # Those of activations are symmetric about zero.
        format = replace(format, element=Table(range(1 - (half := 1 << format.element.bits - 1), half)))
    is_usable = (np.abs(x.values) + x.errors < 1e20).all(axis=1, keepdims=True)
    values, errors = np.where(is_usable, x.values, 0), np.where(is_usable, x.errors, 0)
    encoded, starts = encode(values, format, "nearest"), np.arange(0, values.shape[1], format.block(values.shape)[1])
    scales = spread(decode(encoded.scale), format, values.shape).astype(float)
    least, most = (
        spread(np.maximum.reduceat(np.abs(values) + side * errors, starts, axis=1), format, values.shape)
        for side in (-1, 1)
    )
    drift = np.nan_to_num((most - least) / least)  # Of the scale.
    if format.scale.element == E8M0:
        drift = _unless(np.frexp(least)[1] == np.frexp(most)[1])
    levels, limits = code_values(format.element), levels_of(format.element)
    levels = np.unique(levels[(levels >= limits.lowest) & (levels <= limits.highest)]).astype(float)
    is_exact = format.scale.element == E8M0  # Dividing by a power of two rounds nothing, so even a tie has one answer.
    reach = errors + (np.abs(values) + errors) * (drift + 4 * ULP * (not is_exact))
    low, high = (
        levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, (values + side * reach) / scales)] for side in (-1, 1)
    )
    bound = scales * (high - low + np.maximum(-low, high) * (drift + 4 * ULP))
    bound = np.where(most < 1e-30, 2 * most, bound + _unless((least > 0) & (drift < 0.1)))
    return Bounded(decode(encoded), _finite(bound) + _unless(is_usable))


def _rounding(value, error=0):
    size = np.abs(value.astype(float))
    return np.where(np.isfinite(size), ULP * (size + error) + _FLUSHED * (size + error > 0), 0) + _unless(
        ~(size > 1e36) | np.isinf(size)
    )


def _distance(a, b):
    """Zero between NaNs, and between equal infinities."""
    with np.errstate(invalid="ignore"):
        a, b = a.astype(float), b.astype(float)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, _finite(np.abs(a - b)))


def _unless(is_known):
    return np.where(is_known, 0, np.inf)


def _finite(errors):
    """NaN as no bound at all."""
    return np.where(np.isnan(errors), np.inf, errors)
