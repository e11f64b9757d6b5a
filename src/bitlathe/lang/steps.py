"""One step of a schedule, with loops and buffers by their names, and what it does to a kernel."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Final

from bitlathe.errors import ScheduleError
from bitlathe.ir.builder import twin
from bitlathe.ir.expr import Buffer, Memory, Var
from bitlathe.ir.stmt import For, Kernel
from bitlathe.ir.walk import allocated, relocated, substitute, walk
from bitlathe.lang.instructions import meaning_of
from bitlathe.schedule import primitives

MEMORIES: Final = {memory.value: memory for memory in (Memory.REGISTER, Memory.SCRATCH, Memory.SHARED)}
BINDINGS: Final = {"block": primitives.parallel, "thread": primitives.bind_to_threads}


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    arguments: tuple[tuple[str, Any], ...]

    def applied(self, kernel: Kernel) -> Kernel:
        result: Kernel = getattr(_Named(kernel), self.name)(**dict(self.arguments))
        return with_distinct_names(result, kernel)


def loop_names(kernel: Kernel) -> dict[str, Var]:
    return {node.var.name: node.var for node in walk(*kernel.body) if isinstance(node, For)}


def buffer_names(kernel: Kernel) -> dict[str, Buffer]:
    return {each.name: each for each in (*kernel.parameters, *allocated(*kernel.body)) if isinstance(each, Buffer)}


def with_distinct_names(kernel: Kernel, before: Kernel | None = None) -> Kernel:
    """The kernel with a number after each repeated name of a loop or buffer. Those of `before` keep their names."""
    old = {*loop_names(before).values(), *buffer_names(before).values()} if before else set()
    loops = [node.var for node in walk(*kernel.body) if isinstance(node, For)]
    buffers = [*(each for each in kernel.parameters if isinstance(each, Buffer)), *allocated(*kernel.body)]
    kernel = substitute(kernel, {var: twin(var, name) for var, name in _renamed(loops, old).items()})
    changed = {b: replace(b, name=name) for b, name in _renamed(buffers, old).items() if b not in kernel.parameters}
    return relocated(kernel, changed)


def _renamed(items: Iterable[Any], old: set[Any]) -> dict[Any, str]:
    ordered = sorted(dict.fromkeys(items), key=lambda item: item not in old)
    taken, seen, result = {item.name for item in ordered}, set[str](), {}
    for item in ordered:
        if item.name in seen:
            result[item] = next(name for n in count(2) if (name := f"{item.name}_{n}") not in taken)
            taken.add(result[item])
        seen.add(item.name)
    return result


@dataclass(frozen=True, slots=True)
class _Named:
    """A kernel with a method for each kind of step, which finds loops and buffers by their names."""

    kernel: Kernel

    def split(self, loop: str, factor: int, names: tuple[str, str] | None, tail: Any) -> Kernel:
        self._require_free(names or (), loop_names(self.kernel), freed=(loop,))
        return primitives.split(self.kernel, self._loop(loop), factor, tail, names)[0]

    def tile(self, sides: tuple[tuple[str, int], ...], order: tuple[str, ...]) -> Kernel:
        kernel, parts = self.kernel, {}
        self._require_free([f"{name}{part}" for name, _ in sides for part in "oi"], loop_names(kernel))
        for name, side in sides:
            kernel, *parts[name] = primitives.split(kernel, self._loop(name), side)
        if order:
            return _Named(kernel).reorder(order)
        return primitives.reorder(kernel, *(pair[part] for part in (0, 1) for pair in parts.values()))

    def fuse(self, first: str, second: str, name: str | None) -> Kernel:
        self._require_free([name] if name else [], loop_names(self.kernel), freed=(first, second))
        return primitives.fuse(self.kernel, self._loop(first), self._loop(second), name)[0]

    def reorder(self, loops: tuple[str, ...]) -> Kernel:
        return primitives.reorder(self.kernel, *map(self._loop, loops))

    def fission(self, loop: str, after: int) -> Kernel:
        return primitives.fission(self.kernel, self._loop(loop), after)

    def unroll(self, loops: tuple[str, ...]) -> Kernel:
        return self._each(primitives.unroll, loops)

    def vectorize(self, loop: str, lanes: int | None) -> Kernel:
        kernel, var = self.kernel, self._loop(loop)
        if lanes:
            kernel, _, var = primitives.split(kernel, var, lanes, names=(loop, f"{loop}'s lanes"))
        return primitives.vectorize(kernel, var)

    def parallel(self, loops: tuple[str, ...]) -> Kernel:
        return self._each(primitives.parallel, loops)

    def bind(self, loop: str, to: str) -> Kernel:
        return BINDINGS[to](self.kernel, self._loop(loop))

    def stage(self, buffer: str, at: str | None, memory: str, name: str | None, order: tuple[str, ...]) -> Kernel:
        self._require_free([name] if name else [], buffer_names(self.kernel))
        loop, axes = self._loop(at) if at else None, [*map(self._loop, order)]
        return primitives.stage(
            self.kernel, self._buffer(buffer), loop, MEMORIES[memory], name or f"{buffer}_tile", axes
        )

    def lift(self, buffer: str, out_of: str, expand: bool) -> Kernel:
        return primitives.lift_allocation(self.kernel, self._buffer(buffer), self._loop(out_of), expand)

    def pipeline(self, loop: str, buffers: tuple[str, ...], stages: int) -> Kernel:
        return primitives.pipeline(self.kernel, self._loop(loop), [*map(self._buffer, buffers)], stages)

    def replace(self, loop: str, instruction: Any, target: str | None) -> Kernel:
        return primitives.replace_by(self.kernel, self._loop(loop), meaning_of(instruction, target))

    def block(self, loop: str) -> Kernel:
        return primitives.block(self.kernel, self._loop(loop))

    def _each(self, primitive: Callable[[Kernel, Var], Kernel], loops: tuple[str, ...]) -> Kernel:
        kernel = self.kernel
        for var in map(self._loop, loops):
            kernel = primitive(kernel, var)
        return kernel

    def _loop(self, name: str) -> Var:
        var: Var = self._find(name, "loop", loop_names(self.kernel))
        return var

    def _buffer(self, name: str) -> Buffer:
        buffer: Buffer = self._find(name, "buffer", buffer_names(self.kernel))
        return buffer

    def _find(self, name: str, kind: str, known: Mapping[str, Any]) -> Any:
        if name not in known:
            raise ScheduleError(
                f"{self.kernel.name} has no {kind} {name!r}. Use one of {', '.join(known)}, or print it."
            )
        return known[name]

    def _require_free(self, names: Iterable[str], known: Iterable[str], freed: Iterable[str] = ()) -> None:
        for name, uses in Counter([*set(known).difference(freed), *names]).items():
            if uses > 1:
                raise ScheduleError(f"{self.kernel.name} would have two of the name {name!r}. Choose another.")
