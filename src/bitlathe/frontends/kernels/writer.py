"""Where the statements of a user's kernel go, and what is known at the line that is being read."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeAlias

from bitlathe.analysis.accesses import Scope
from bitlathe.errors import KernelError
from bitlathe.frontends.kernels.effects import Watch
from bitlathe.frontends.kernels.reads import Reads, now
from bitlathe.graph.graph import Graph
from bitlathe.ir.builder import Builder, counter, loop_variable
from bitlathe.ir.compute import without_reductions
from bitlathe.ir.expr import Binary, Buffer, Const, Expr, Load, Memory, Op, Value, Var, lift, static
from bitlathe.ir.layout import Axis, Layout
from bitlathe.ir.reductions import REDUCTIONS
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, If, LoopKind, Source, Stmt, Store
from bitlathe.ir.types import DType, f32
from bitlathe.ir.walk import rewrite, written

Point: TypeAlias = tuple[Expr, ...]

_MOST_UNROLLED: Final = 256  # Elements of a thread's own tile.
_current: Final = ContextVar["Writer"]("writer")


@dataclass(frozen=True, slots=True)
class Team:
    """The loop over threads that is open."""

    thread: Var
    size: int
    allocations: list[Stmt]  # What its threads have in common. They go before it.


class Promotion(NamedTuple):
    """Where the types of a kernel, which are the defaults, differ from those of a traced function."""

    float_type: DType = f32  # Of a float that comes from weak integers and Python's numbers alone.
    sum_bits: int = 32  # Narrower integers are summed in so many bits.
    weak: set[Buffer] | None = None  # The arrays whose integers are as weak as indices. None means all.


def promotion() -> Promotion:
    return writer().promotion if is_writing() else Promotion()


def writer() -> "Writer":
    if (found := _current.get(None)) is None:
        raise KernelError("this works only inside a @lang.kernel, or on the elements of a lang.compute.")
    return found


def is_writing() -> bool:
    return _current.get(None) is not None


class Writer(Builder):
    """Builds the IR of a user's kernel, or with a `promotion` the expressions of a traced function.

    The latter `is_pure`: it takes no statements, and if it has a `graph` it stores values as operations of that.
    """

    def __init__(self, promotion: Promotion | None = None, graph: Graph | None = None) -> None:
        super().__init__()
        self.is_pure, self.promotion, self.graph = promotion is not None, promotion or Promotion(), graph
        self.scope = Scope()
        self.source: Source | None = None
        self.naming: str | None = None  # What the value of the line is about to be called.
        self.team: Team | None = None
        self.programs: tuple[Var, ...] = ()
        self.allocations: list[Buffer] = []
        self.layouts: dict[Buffer, Layout] = {}  # Of the tiles that are dealt to threads, as [thread, step].
        self.settled: set[Buffer] = set()  # Buffers that are never written again.
        self.reads = Reads()
        self.watches: list[Watch] = []  # Of the run-time loops and branches that are open, the innermost last.
        self.formatted: list[tuple[object, str]] = []  # What f-strings hold, for `print`.

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def within(self, scope: Scope) -> Iterator[list[Stmt]]:
        """Enter a scope, and yield a list that collects the statements added meanwhile, which go nowhere else."""
        outer, self.scope = self.scope, scope
        self._blocks.append(added := list[Stmt]())
        try:
            yield added
        finally:
            self.scope = outer
            self._blocks.pop()

    @contextmanager
    def watching(self, roots: Mapping[str, Any]) -> Iterator[Watch]:
        """Enclose the body of a run-time loop or branch, and refuse it if it changes what it reaches from `roots`."""
        self.watches.append(watch := Watch(roots, self.source))
        try:
            yield watch
        finally:
            self.watches.pop()
        watch.require_unchanged()

    def add(self, stmt: Stmt) -> None:
        if self.is_pure:
            raise KernelError("a compute gives one element from others. Blocks and stores belong in a @lang.kernel.")
        super().add(stmt.written_at(stmt.source or self.source))

    def scalar(self, expr: Expr) -> Expr:
        """An expression made ready for a statement that runs once, here: its reductions become loops before it."""
        return without_reductions(self, self._owned(expr))

    def allocate(self, name: str, dtype: DType, shape: Point, memory: Memory, layout: Layout | None = None) -> Buffer:
        if not all(isinstance(extent, Const) for extent in shape):
            raise KernelError(f"{name} would have a size that is known only at run time. Work on blocks of fixed size.")
        if layout:
            shape, memory = (lift(layout.extent(Axis.THREAD)), lift(layout.extent(Axis.STEP))), Memory.REGISTER
        elif memory is Memory.SCRATCH and (self.team or not shape):
            memory = Memory.REGISTER
        buffer = Buffer(name, dtype, shape, memory)
        self.allocations.append(buffer)
        self.layouts |= {buffer: layout} if layout else {}
        if self.team and (layout or memory is Memory.SHARED):
            self.team.allocations.append(Allocate(buffer, self.source))
        else:
            self.add(Allocate(buffer))
        return buffer

    def element(self, buffer: Buffer, point: Point) -> Load:
        if layout := self.layouts.get(buffer):
            position = layout.locate(point)
            return buffer[position[Axis.THREAD], position[Axis.STEP]]
        return buffer[point]

    def assign(
        self, shape: Point, layout: Layout | None, sides: Callable[[Point], tuple[Load, Expr]], in_order: bool = False
    ) -> None:
        """Store to a block. `sides` gives the place and the value at each point.

        A layout deals the points to the threads. They are taken one by one inside a thread, or if `in_order`.
        """
        if layout and (self.team or not in_order):
            for point in self.tasks_of(layout):
                self.store(*sides(point))
        elif self.team or in_order or not shape:
            size = math.prod(shape, start=lift(1))
            is_small = all(isinstance(extent, Const) for extent in shape) and static(size) <= _MOST_UNROLLED
            for point in self._points(shape, LoopKind.UNROLLED if is_small and not in_order else LoopKind.SERIAL):
                self.store(*sides(point))
        else:
            for point in self._points(shape, LoopKind.BLOCK):
                self._add_store(_store(*sides(point)))

    def store(self, place: Load, value: Value, combine: Op | None = None) -> None:
        indices, mask = tuple(map(self.scalar, place.indices)), place.mask
        own = self._owned(Load(place.buffer, indices, None if mask is None else self.scalar(mask)))
        assert isinstance(own, Load)
        result = self.scalar(lift(value, place.dtype))
        self._add_store(Store(own, result, combine) if combine else _store(own, result))

    def looping(self, name: str, extent: Expr, kind: LoopKind) -> Iterator[Var]:
        var, source = counter(name, extent), self.source
        with self.within(self.scope.over(var, extent)) as body:
            yield var
        self.add(For(var, extent, kind, tuple(body), source))

    def threads(self, name: str, count: int, finish: Callable[[For], Block] = lambda loop: (loop,)) -> Iterator[Var]:
        if self.team:
            raise KernelError("there is a loop over threads around this one. Use one loop, and a layout to deal work.")
        team, source = Team(loop_variable(name, count), count, []), self.source
        self.team = team
        try:
            with self.within(self.scope.over(team.thread, lift(count))) as body:
                yield team.thread
        finally:
            self.team = None
        for stmt in (*team.allocations, *finish(For(team.thread, lift(count), LoopKind.THREADS, tuple(body), source))):
            self.add(stmt)

    def tasks_of(self, layout: Layout, worker: Expr | None = None) -> Iterator[Point]:
        """Each point that a worker takes. By default that is each thread, of the open loop or of a new one."""
        workers = layout.extent(Axis.THREAD)
        if worker is None and not self.team:
            for thread in self.threads("thread", workers):
                yield from self.tasks_of(layout, thread)
            return
        if self.team and (worker is None or worker is self.team.thread):
            worker = self.team.thread
            if workers > self.team.size:
                raise KernelError(
                    f"the layout has {workers} workers, but there are {self.team.size} threads, "
                    "so it does not cover its tile. Move a factor from spatial to repeat."
                )
        assert worker is not None
        is_worker, source = simplify((worker >= 0) & (worker < workers)), self.source
        with self.within(self.scope.given(is_worker)) as body:
            steps = layout.extent(Axis.STEP)
            for step in self.looping("step", lift(steps), LoopKind.UNROLLED) if steps > 1 else [lift(0)]:
                yield simplify(tuple(map(lift, layout.coordinates({Axis.THREAD: worker, Axis.STEP: step}))))
        for stmt in body if self.scope.proves(is_worker) else [If(is_worker, tuple(body), source=source)]:
            self.add(stmt)

    def _add_store(self, store: Store) -> None:
        self.add(store)
        self.reads.stored |= dict.fromkeys(written(store), now())

    def _points(self, shape: Point, kind: LoopKind, point: Point = ()) -> Iterator[Point]:
        if len(point) == len(shape):
            yield point
            return
        for index in self.looping(f"axis{len(point)}", shape[len(point)], kind):
            yield from self._points(shape, kind, (*point, index))

    def _owned(self, expr: Expr) -> Expr:
        """An expression whose loads from dealt tiles are proved to be of this thread's own registers."""

        def own(access: Expr) -> Expr:
            if not (self.team and isinstance(access, Load) and access.buffer in self.layouts):
                return access
            owner, step = simplify(access.indices)
            if not self.scope.proves(owner.equals(self.team.thread)):
                raise KernelError(
                    f"this thread may not hold that element of {access.buffer.name}. "
                    "Take the indices from its layout's `on`, or `map` it to the layout that you need."
                )
            return Load(access.buffer, (self.team.thread, step), access.mask)

        return rewrite(expr, own)


def _store(place: Load, value: Expr) -> Store:
    """`place = value`, as a reduction if the value is `place` combined with something else."""
    match value:
        case Binary(op, a, b) if op in REDUCTIONS and (a is place or b is place):
            return Store(place, b if a is place else a, op)
        case Binary(Op.SUB, a, b) if a is place:
            return Store(place, -b, Op.ADD)
    return Store(place, value)
