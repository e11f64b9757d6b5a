"""Instruction selection: replacing loops by an instruction that means the same.

Both are run on symbols, so it matters only what they leave in memory, and not how their loops are arranged.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, NoReturn, TypeAlias

import numpy as np

from bitlathe.errors import KernelError
from bitlathe.ir.affine import Sum
from bitlathe.ir.expr import Binary, Buffer, Const, Expr, Intrinsic, Load, Op, Var, iota, lift, pick, static, unflatten
from bitlathe.ir.printer import show
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, If, Kernel, Stmt, Store
from bitlathe.ir.walk import allocated, loads, rewrite, substitute, written
from bitlathe.locks import cached_property
from bitlathe.schedule.primitives.edit import Edit
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

_MOST_STORES: Final = 4096


Spelling: TypeAlias = Callable[[Cpu | Gpu], Callable[..., Expr]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Unspelled(Intrinsic):
    """A placeholder intrinsic, which is replaced by the target's own once the target is known."""

    spelling: Spelling = field(repr=False)


@dataclass(frozen=True, eq=False)
class Meaning:
    """An instruction as plain loops over small arrays, of which it writes one. Each is a vector, in row-major order."""

    name: str
    operands: tuple[Buffer, ...]
    body: Block
    spelling: Spelling

    @cached_property
    def results(self) -> dict[Load, Expr]:
        results = _outcome(self.body)
        read = set(loads(*results.values()))
        outputs = {place.buffer for place in results}
        if len(outputs) != 1 or set(results) != set(_elements(*outputs)):
            raise KernelError(
                f"{self.name} must write every element of one operand, and no other.", self.body[0].source
            )
        for operand in self.operands:
            if not read.isdisjoint(_elements(operand)) and not read.issuperset(_elements(operand)):
                raise KernelError(
                    f"{self.name} reads only part of {operand.name}. Make that smaller.", self.body[0].source
                )
        return {place: results[place] for place in _elements(*outputs)}

    @property
    def output(self) -> Buffer:
        return next(iter(self.results)).buffer

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        read = {load.buffer for load in loads(*self.results.values())}
        return tuple(operand for operand in self.operands if operand in read)

    @cached_property
    def intrinsic(self) -> Intrinsic:
        types = [buffer.dtype.vector(math.prod(buffer.extents)) for buffer in (*self.inputs, self.output)]
        return Unspelled(self.name, tuple(types[:-1]), types[-1], "", self.of, spelling=self.spelling)

    def of(self, *vectors: Expr) -> Expr:
        lanes = {
            element: pick(vector, [lane]) if vector.lanes > 1 else vector
            for buffer, vector in zip(self.inputs, vectors, strict=True)
            for lane, element in enumerate(_elements(buffer))
        }
        values = substitute(tuple(self.results.values()), lanes)
        return pick([value.broadcast(2) for value in values], range(0, 2 * len(values), 2))


def replace_by(kernel: Kernel, var: Var, meaning: Meaning) -> Kernel:
    edit = Edit(kernel, f"replace {var.name} by {meaning.name}")
    loop = edit.loop(var)
    try:
        results = _outcome((loop,))
    except KernelError as error:
        edit.refuse(error.reason, loop)
    if len(results) != len(meaning.results):
        edit.refuse(f"the loops write {len(results)} elements, and it writes {len(meaning.results)}.", loop)
    pairs = [*zip(meaning.results.items(), results.items(), strict=True)]
    for is_swapped in (False, True):
        bound: dict[Load, Load] = {}
        wrong = next((pair for pair in pairs if not all(map(_Unifier(bound, is_swapped).unify, *pair))), None)
        if wrong is None:
            break
    if wrong:
        wanted, found = (f"{show(place)} = {show(value)}" for place, value in wrong)
        edit.refuse(f"it means {wanted:.300}, but the loops make {found:.300}.", loop)

    def operand(buffer: Buffer) -> Load:
        place = _as_vector(buffer.extents, [bound[element] for element in _elements(buffer)])
        if place is None:
            edit.refuse(f"the elements for {buffer.name} are not evenly spaced in one array.", loop)
        return place

    vectors = (operand(buffer).broadcast(math.prod(buffer.extents)) for buffer in meaning.inputs)
    return edit.replacing(
        loop, (Store(operand(meaning.output), meaning.intrinsic(*vectors), source=loop.source),)
    ).kernel


@dataclass(frozen=True, slots=True)
class _Unifier:
    bound: dict[Load, Load]  # What stands for each element of the instruction's operands.
    is_swapped: bool  # Whether factors come in the other order.

    def unify(self, wanted: Expr, found: Expr) -> bool:
        if wanted.dtype != found.dtype or type(wanted) is not type(found):
            return False
        if isinstance(wanted, Load) and isinstance(found, Load):
            return self.bound.setdefault(wanted, found) is found
        own, others = wanted.fields, found.fields
        if isinstance(wanted, Binary) and wanted.op is Op.ADD:
            own, others = tuple(_terms(wanted)), tuple(_terms(found))
        elif isinstance(wanted, Binary) and wanted.op is Op.MUL and self.is_swapped:
            own = (Op.MUL, wanted.b, wanted.a)
        return self._all(own, others)

    def _all(self, own: object, others: object) -> bool:
        if isinstance(own, tuple) and isinstance(others, tuple):
            return len(own) == len(others) and all(map(self._all, own, others))
        return self.unify(own, others) if isinstance(own, Expr) and isinstance(others, Expr) else own == others


def _terms(total: Expr) -> Iterator[Expr]:
    pending = [total]
    while pending:
        match pending.pop():
            case Binary(Op.ADD, a, b):
                pending += (b, a)
            case term:
                yield term


def _elements(buffer: Buffer) -> list[Load]:
    return [buffer[point] for point in np.ndindex(buffer.extents)]


def _as_vector(shape: tuple[int, ...], elements: Sequence[Load]) -> Load | None:
    """One vector load of all the `elements`, if each axis of `shape` moves their indices by a constant."""
    first, offsets = elements[0], [_offsets(element, elements[0]) for element in elements]
    if None in offsets:
        return None
    table = np.array(offsets, int).reshape(*shape, len(first.indices))
    steps = [
        table[tuple(min(int(axis == at), extent - 1) for at, extent in enumerate(shape))] for axis in range(len(shape))
    ]
    if any(np.any(table[point] != sum(map(np.multiply, point, steps))) for point in np.ndindex(shape)):
        return None
    lanes = unflatten(iota(len(elements)), tuple(map(lift, shape)))
    moves = (
        sum(lane * int(step[dim]) for lane, step in zip(lanes, steps, strict=True) if step[dim])
        for dim in range(table.shape[-1])
    )
    return simplify(first.buffer[tuple(index + move for index, move in zip(first.indices, moves, strict=True))])


def _offsets(element: Load, origin: Load) -> tuple[int, ...] | None:
    if element.buffer is not origin.buffer:
        return None
    differences = [Sum.of(a - b) for a, b in zip(element.indices, origin.indices, strict=True)]
    return None if any(each.terms for each in differences) else tuple(each.constant for each in differences)


def _outcome(block: Block) -> dict[Load, Expr]:
    """Execute a block symbolically: what it leaves in each element that outlives it, from what memory held before."""
    held: dict[tuple[Buffer, tuple[int, ...]], tuple[Load, Expr]] = {}
    origins, changed, budget = dict[Buffer, Load](), written(*block), iter(range(_MOST_STORES))

    def refuse(reason: str, stmt: Stmt) -> NoReturn:
        raise KernelError(reason, stmt.source)

    def key(place: Load, stmt: Stmt) -> tuple[Buffer, tuple[int, ...]]:
        offsets = _offsets(place, origins.setdefault(place.buffer, place))
        if offsets is None:
            refuse(f"{show(place)} may or may not be an element that is written there.", stmt)
        return place.buffer, offsets

    def current(expr: Expr, stmt: Stmt) -> Expr:
        if isinstance(expr, Load) and (expr.mask is not None or expr.lanes > 1 or expr.buffer.format):
            refuse(f"{show(expr)} is masked, packed or a vector. Stage it, or replace before vectorize.", stmt)
        is_changed = isinstance(expr, Load) and expr.buffer in changed
        return held.get(key(expr, stmt), (expr, expr))[1] if isinstance(expr, Load) and is_changed else expr

    def run(body: Block, point: dict[Var, Expr]) -> None:
        for stmt in body:
            match stmt:
                case For(var, Const() as extent, _, inner):
                    for index in range(static(extent)):
                        run(inner, point | {var: lift(index)})
                case If(condition, then, otherwise) if isinstance(
                    known := simplify(substitute(condition, point)), Const
                ):
                    run(then if known.value else otherwise, point)
                case Store(place, value, combine) if next(budget, None) is not None:
                    place, value = simplify(substitute((place, value), point))
                    value = value if combine is None else Binary(combine, place, value)
                    current(place, stmt)
                    if any(load.buffer in changed for load in loads(*place.indices)):
                        refuse(f"{show(place)} is indexed by something that changes.", stmt)
                    held[key(place, stmt)] = place, rewrite(value, lambda expr, stmt=stmt: current(expr, stmt))  # type: ignore[misc]
                case Allocate():
                    pass
                case _:
                    refuse('only short loops with constant extents and no guards will do. Split with tail="cut".', stmt)

    run(block, {})
    return {place: value for place, value in held.values() if place.buffer not in allocated(*block)}
