"""Selecting and sorting, as routing tokens to experts and sampling need them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, TypeAlias

from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.runs import SortIntoRuns
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import MOST_TASKS, Builder, array, loop_variable
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, ceil_div, lift, maximum, minimum, select, static
from bitlathe.ir.functions import is_nan
from bitlathe.ir.stmt import LoopKind
from bitlathe.ir.types import Kind, f32, i32, i64

Keys: TypeAlias = Callable[[Expr], Expr]  # By position.

_ABSENT: Final = -(1 << 31)  # Below the rank of every float.
_LAST_INDEX: Final = (1 << 31) - 1
_HELD_CLASSES: Final = 4096  # Their keys must fit a GPU's shared memory.
_SHORT_ROW: Final = 100  # It does not repay counting 256 digits.
_LEAST_SPLIT: Final = 4
_LEAST_CANDIDATES: Final = 32


def top_k(g: Graph, x: Buffer, count: int) -> Buffer:
    """The indices of each row's `count` largest elements, largest first.

    Ties go to the lower index, and NaN is largest. So whatever a row holds, its indices are distinct and in bounds.

    Indices fall into classes by their remainder, and the largest elements lie in the `count` classes with the largest
    maxima. Each round splits those by a larger modulus and ranks the parts, until a class is one element. So a long row
    is read about once, by many programs, and the rounds are logarithmic in its length.
    """
    k, (rows, _), width = Builder(), x.shape, static(x.shape[1])
    assert 0 < count <= width <= _LAST_INDEX
    chosen, classes, maxima = array("chosen", i64, rows, count), min(width, _HELD_CLASSES), None

    def key(row: Expr, index: Expr) -> Expr:
        return _key(_rank(x[row, index].cast(f32)), index)

    if width > classes:
        maxima = g.compute("maxima", (rows, classes), lambda row, i: _best(partial(key, row), width, classes, i))
    for row in k.parallel(rows):
        held = k.shared("held", i64, classes)
        for i in _sweep(k, classes):
            k.store(held[i], maxima[row, i] if maxima else key(row, i))
        best = _narrowed(k, held, partial(key, row), width, count)
        for i in _sweep(k, count):
            k.store(chosen[row, i], _index(best[i]))
    return g.create(KernelCall("top_k", k.block()))


def sorting_order(g: Graph, x: Buffer, is_falling: bool) -> Buffer:
    """The indices that sort each row, stably, with NaN as the largest.

    A task takes whole rows, each by a radix sort from the lowest digit. A digit that all of a row share costs no pass.
    """
    k, (rows, width) = Builder(), x.shape
    order, tasks = array("order", i64, rows, width), minimum(rows, MOST_TASKS)
    dtype, digit_bits = i64 if x.dtype.bits == 64 else i32, 8 if bounds(width).high > _SHORT_ROW else 4
    keys = array("keys", dtype, tasks, 2, width)  # Each pass reads one side and writes the other.
    indices = array("indices", i32 if bounds(width).high <= _LAST_INDEX else i64, tasks, 2, width)
    digits = 1 << digit_bits

    def key(row: Expr, index: Expr) -> Expr:
        """Its bits are in order as an unsigned number."""
        value = x[row, index]
        rank = _rank(value if dtype == i64 else value.cast(f32)) if x.dtype.is_float else value.cast(dtype)
        is_unsigned = x.dtype.kind is Kind.UINT and x.dtype.bits == dtype.bits
        return (-1 - rank if is_falling else rank) ^ (0 if is_unsigned else dtype.least)

    def distribute(task: Expr, side: Expr, shift: Expr) -> None:
        starts = k.scratch("starts", indices.dtype, digits)

        def each_key() -> Iterator[tuple[Expr, Expr, Expr]]:
            for i in k.serial(width):
                own = k.let("key", keys[task, side, i])
                yield i, own, k.let("digit", (own >> shift & digits - 1).cast(i64), below=digits)

        for digit in k.serial(digits, "digit"):
            k.store(starts[digit], 0)
        for _, _, digit in each_key():
            k.store(starts[digit], 1, Op.ADD)
        total = k.variable("total", lift(0, indices.dtype))
        for digit in k.serial(digits, "digit"):
            count = k.let("count", starts[digit])
            k.store(starts[digit], total)
            k.store(total, count, Op.ADD)
        for i, own, digit in each_key():
            place = k.let("place", starts[digit].cast(i64))
            k.store(starts[digit], 1, Op.ADD)
            k.store(keys[task, 1 - side, place], own)
            k.store(indices[task, 1 - side, place], indices[task, side, i])

    for task, row in k.in_tasks(rows, tasks):
        side, varying = k.variable("side", lift(0)), k.variable("varying", lift(0, dtype))
        for i in k.serial(width):
            k.store(keys[task, 0, i], key(row, i))
            k.store(indices[task, 0, i], i.cast(indices.dtype))
            k.store(varying, keys[task, 0, i] ^ keys[task, 0, 0], Op.OR)
        for turn in k.serial(dtype.bits // digit_bits, "turn"):
            shift = k.let("shift", (turn * digit_bits).cast(dtype))
            with k.when((varying >> shift & digits - 1).differs(0)):
                distribute(task, k.let("side", side, below=2), shift)
                k.store(side, 1 - side)
        for i in k.serial(width):
            k.store(order[row, i], indices[task, side, i].cast(i64))
    g.create(KernelCall("sort", k.block()))
    return order


def sort_into_runs(g: Graph, keys: Buffer, count: int) -> SortIntoRuns:
    """Sort the entries of a matrix of keys, which the caller promises are below `count`."""
    g.create(runs := SortIntoRuns.of(keys, count))
    return runs


def _narrowed(k: Builder, held: Buffer, key: Keys, width: int, count: int) -> Buffer:
    """Keys in falling order, starting with a row's `count` greatest. `held` has the best key of some classes."""
    room, (classes,) = 1 << (count - 1).bit_length(), held.extents
    split = max(_LEAST_SPLIT, _LEAST_CANDIDATES // room)

    def best_of(modulus: int, remainder: Expr) -> Expr:
        if modulus <= classes or classes == width:
            return _best(held.__getitem__, classes, modulus, remainder)
        return _best(key, width, modulus, remainder)

    def best_of_part(best: Buffer, modulus: int, i: Expr) -> Expr:
        return best_of(modulus * split, _index(best[i % count]) % modulus + i // count * modulus)

    modulus = room * split
    best = _sorted(k, min(modulus, width), partial(best_of, modulus))
    while modulus < width:
        best = _sorted(k, count * min(split, ceil_div(width, modulus)), partial(best_of_part, best, modulus))
        modulus *= split
    return best


def _sorted(k: Builder, length: int, key: Keys) -> Buffer:
    """Distinct keys in falling order. The place of each is the number of greater ones, so none waits for another."""
    keys, result = (k.shared(name, i64, length) for name in ("keys", "sorted"))
    places = k.scratch("places", i32, length)

    def place(i: Expr) -> Expr:
        return reduce(Op.ADD, length, lambda j: (keys[j] > keys[i]).cast(i32))

    for i in _sweep(k, length):
        k.store(keys[i], key(i))
    for i in _sweep(k, length):
        k.store(places[i], place(i))
    for i in k.loop(loop_variable("i", length), length, LoopKind.THREADS):  # So a GPU has a thread for each key.
        k.store(result[places[i].cast(i64)], keys[i])
    return result


def _sweep(k: Builder, extent: int) -> Iterator[Expr]:
    return k.loop(loop_variable("i", extent), extent, LoopKind.BLOCK)


def _best(key: Keys, length: int, modulus: int, remainder: Expr) -> Expr:
    """The greatest of `length` keys whose positions have this remainder. Even an empty class has a key of its own."""
    whole = reduce(Op.MAX, length // modulus, lambda step: key(step * modulus + remainder))
    if length % modulus == 0:
        return whole
    at = length // modulus * modulus + remainder
    last = select(at < length, key(minimum(at, length - 1)), _key(lift(_ABSENT, i32), at))
    return maximum(whole, last) if length > modulus else last


def _key(rank: Expr, index: Expr) -> Expr:
    """An integer that orders elements by their ranks, and equal ones by their indices, the lowest being greatest."""
    return rank.cast(i64) << 32 | _LAST_INDEX - index


def _index(key: Expr) -> Expr:
    return _LAST_INDEX - (key & _LAST_INDEX)


def _rank(value: Expr) -> Expr:
    """An integer that orders floats, with the two zeros equal."""
    bits, largest = value.bitcast(i64 if value.dtype.bits == 64 else i32), (1 << value.dtype.bits - 1) - 1
    magnitude = bits & largest
    return select(is_nan(value), lift(largest, bits.dtype), select(bits < 0, -magnitude, magnitude))
