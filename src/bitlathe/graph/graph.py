"""A graph: operations in program order, over buffers whose sizes may be symbolic."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Buffer, Expr, Index
from bitlathe.ir.operation import Operation
from bitlathe.ir.printer import Printer


@dataclass(slots=True)
class Graph:
    """A buffer that no operation creates is an input. If it has a format it is a weight; if it is written, state."""

    operations: list[Operation] = field(default_factory=list)
    temporaries: set[Buffer] = field(default_factory=set)  # The compiler may fuse these away, or share their memory.

    def compute(self, name: str, shape: Sequence[Index], element: Callable[..., Expr]) -> Buffer:
        return self.create(compute(name, shape, element))

    def create(self, operation: Operation) -> Buffer:
        self.operations.append(operation)
        self.temporaries.update(operation.writes)
        return operation.writes[0]

    def update(self, operation: Operation) -> None:
        """Write into a buffer that the caller owns."""
        self.operations.append(operation)

    @property
    def computes(self) -> list[Compute]:
        """The operations that are index expressions, and so can be seen into."""
        return [operation for operation in self.operations if isinstance(operation, Compute)]

    def output(self, buffer: Buffer) -> Buffer:
        """Have the caller supply the memory of a result."""
        self.temporaries.remove(buffer)
        return buffer

    def with_changes(self, changes: Mapping[int, Sequence[Operation]]) -> "Graph":
        """A graph in which some operations, each given by its `id`, are replaced by any number of others."""
        return Graph([new for each in self.operations for new in changes.get(id(each), [each])], self.temporaries)

    def __str__(self) -> str:
        printer = Printer()
        for operation in self.operations:
            for buffer in operation.writes:
                printer.declare(0, buffer)
            if isinstance(operation, Compute):
                printer.line(1, "{} = {}", operation.place, operation.value)
            else:
                results, sources = (", ".join(map(printer.name, each)) for each in (operation.writes, operation.pinned))
                given = "{}, " * len(operation.expressions)
                printer.line(1, f"{results} = {operation.name}({given}{sources})", *operation.expressions)
        return printer.text()


def writers_of(graph: Graph) -> defaultdict[Buffer, list[int]]:
    """The positions of the operations that write each buffer."""
    writers = defaultdict[Buffer, list[int]](list)
    for position, operation in enumerate(graph.operations):
        for buffer in operation.writes:
            writers[buffer].append(position)
    return writers


def readers_of(graph: Graph) -> defaultdict[Buffer, list[Operation]]:
    readers = defaultdict[Buffer, list[Operation]](list)
    for operation in graph.operations:
        for buffer in operation.reads:
            readers[buffer].append(operation)
    return readers


def pinned_in(graph: Graph) -> set[Buffer]:
    """The buffers that some operation reads in its own way, and that must therefore stay as they are stored."""
    return {buffer for operation in graph.operations for buffer in operation.pinned}


def whole_results(graph: Graph) -> dict[Buffer, Compute]:
    """The plain temporaries that one index expression writes in full, with that expression."""
    writers = writers_of(graph)
    private = (
        each
        for each in graph.computes
        if _fills(each) and each.output in graph.temporaries and len(writers[each.output]) == 1
    )
    return {each.output: each for each in private if not (each.output.format or each.output.strides)}


def whole_result(graph: Graph, x: Buffer) -> Compute | None:
    """The index expression that last wrote a temporary, if it wrote all of it. It is quick for a recent one."""
    writers = (each for each in reversed(graph.operations) if x in each.writes)
    last = next(writers, None) if x in graph.temporaries else None
    return last if isinstance(last, Compute) and _fills(last) and last.shape == x.shape else None


def _fills(definition: Compute) -> bool:
    return definition.place.indices == definition.axes and definition.place.mask is None


def overwritten(graph: Graph) -> set[Buffer]:
    """The caller's buffers that are written in full before anything reads them."""
    seen, result = set[Buffer](), set[Buffer]()
    for each in graph.operations:
        seen.update(each.reads)
        if isinstance(each, Compute) and each.place is each.output[each.axes] and each.shape == each.output.shape:
            result |= {each.output} - seen
    return result - graph.temporaries
