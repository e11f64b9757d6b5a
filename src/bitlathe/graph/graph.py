"""A graph: operations in program order, over buffers whose sizes may be symbolic."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from bitlathe.backends.cpu.attention.template import Attention
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Buffer, Expr, Index, Load
from bitlathe.ir.printer import Printer
from bitlathe.ir.stmt import Block
from bitlathe.ir.walk import loads, rewrite, written

Operation: TypeAlias = Compute | Attention


@dataclass(frozen=True, slots=True)
class KernelCall:
    """A user's own loops, which run before the operation at `position`."""

    position: int
    name: str
    body: Block
    copies: tuple[Compute, ...] = ()  # These first fill the buffers that it updates.

    @property
    def writes(self) -> list[Buffer]:
        return [*written(*self.body), *(copy.output for copy in self.copies)]

    @property
    def touches(self) -> set[Buffer]:
        return {
            load.buffer for load in loads(*self.body, *(x for copy in self.copies for x in (copy.place, copy.value)))
        }


@dataclass(slots=True)
class Graph:
    """A buffer that no operation creates is an input. If it has a format it is a weight; if it is written, state."""

    operations: list[Operation] = field(default_factory=list)
    temporaries: set[Buffer] = field(default_factory=set)  # The compiler may fuse these away, or share their memory.
    calls: list[KernelCall] = field(default_factory=list)

    def compute(self, name: str, shape: Sequence[Index], element: Callable[..., Expr]) -> Buffer:
        return self.create(compute(name, shape, element))

    def create(self, operation: Operation) -> Buffer:
        self.operations.append(operation)
        self.temporaries.add(operation.output)
        return operation.output

    def update(self, operation: Compute) -> None:
        """Write into a buffer that the caller owns."""
        self.operations.append(operation)

    def output(self, buffer: Buffer) -> Buffer:
        """Have the caller supply the memory of a result."""
        self.temporaries.remove(buffer)
        return buffer

    def __str__(self) -> str:
        printer = Printer()
        for operation in self.operations:
            printer.declare(0, operation.output)
            if isinstance(operation, Attention):
                output, *sources = map(printer.name, dict.fromkeys((operation.output, *operation.sources)))
                printer.line(1, f"{output} = attention({{}}, {', '.join(sources)})", operation.value)
            else:
                printer.line(1, "{} = {}", operation.place, operation.value)
        return printer.text()


def reads(operation: Operation) -> list[Buffer]:
    """Each buffer that an operation reads, once."""
    if isinstance(operation, Attention):
        others = list(operation.sources)
    else:
        others = [load.buffer for load in loads(*operation.place.indices)]
    return list(dict.fromkeys([*(load.buffer for load in loads(operation.value)), *others]))


def writers_of(graph: Graph) -> defaultdict[Buffer, list[int]]:
    """The positions of the operations that write each buffer."""
    writers = defaultdict[Buffer, list[int]](list)
    for position, operation in enumerate(graph.operations):
        writers[operation.output].append(position)
    return writers


def readers_of(graph: Graph) -> defaultdict[Buffer, list[Operation]]:
    readers = defaultdict[Buffer, list[Operation]](list)
    for operation in graph.operations:
        for buffer in reads(operation):
            readers[buffer].append(operation)
    return readers


def overwritten(graph: Graph) -> set[Buffer]:
    """The caller's buffers that are written in full before anything reads them."""
    seen, result = {buffer for call in graph.calls for buffer in call.touches}, set()
    for each in graph.operations:
        seen.update(reads(each))
        is_whole = (
            isinstance(each, Compute) and each.place is each.output[each.axes] and each.shape == each.output.shape
        )
        if is_whole and each.output not in seen:
            result.add(each.output)
    return result - graph.temporaries


def with_loads(definition: Compute, function: Callable[[Load], Expr]) -> Compute:
    """With all that it reads replaced, for its value or for its place."""
    parts = definition.value, *definition.place.indices
    value, *indices = rewrite(parts, lambda expr: function(expr) if isinstance(expr, Load) else expr)
    return replace(definition, place=Load(definition.output, tuple(indices), definition.place.mask), value=value)
