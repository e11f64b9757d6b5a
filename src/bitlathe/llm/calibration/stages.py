"""A network cut where its matrices take their inputs, so that many sequences can pass through it a stage at a time.

Only one stage's weights are then in memory, and they can be other than the checkpoint's.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from bitlathe.backends.compiled import compile_graph
from bitlathe.checkpoints.stored import Stored
from bitlathe.formats.codec import Array
from bitlathe.formats.format import F32
from bitlathe.graph.graph import Graph
from bitlathe.graph.runs import SortIntoRuns
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.ir.operation import Operation
from bitlathe.llm.batcher import Reading
from bitlathe.llm.engine import Engine
from bitlathe.llm.network import Network
from bitlathe.llm.precision import Precision
from bitlathe.llm.rope import turns
from bitlathe.llm.runner import step_inputs
from bitlathe.llm.scheduler import Scheduler
from bitlathe.llm.weights import filling_jobs, wanted_tensors
from bitlathe.locks import cached_property
from bitlathe.progress import side_by_side, silent
from bitlathe.runtime.memory import allocate
from bitlathe.runtime.sizes import shape_of, sizes_of

Values: TypeAlias = dict[Buffer, Array]  # What one sequence carries from a stage to the next.


@dataclass(frozen=True, slots=True)
class Input:
    """The rows that some matrices multiply: all those of `rows`, or for experts, those that have `chosen` each."""

    rows: Buffer
    chosen: Buffer | None = None


@dataclass(frozen=True)
class Stage:
    graph: Graph
    net: Network
    input: Input | None  # What it starts from. The first starts from the tokens.
    takers: list[tuple[Buffer, ...]]  # The matrices of that input. A projection's experts are together.
    live: set[Buffer]  # All that later stages read, of its results and those of earlier ones.

    @cached_property
    def buffers(self) -> set[Buffer]:
        """The arrays that its operations touch, but for its own temporaries."""
        return {b for each in self.graph.operations for b in (*each.reads, *each.writes)} - self.graph.temporaries

    @property
    def products(self) -> int:
        """The multiplications that one token takes."""
        used = {matrix for matrices in self.matrices for matrix in matrices} & set(self.net.active_matrices)
        return sum(math.prod(matrix.extents) for matrix in used if self.input)

    @cached_property
    def matrices(self) -> list[tuple[Buffer, ...]]:
        """All of the checkpoint's matrices that it reads, in any way."""
        read = (buffer for each in self.graph.operations for buffer in each.reads if buffer in self.buffers)
        return [*dict.fromkeys(tuple(_sources(self.net, buffer)) for buffer in read if buffer.format)]


class Pipeline:
    """An engine's model in f32, for sequences of one length, whose logits are wanted from a `first` position."""

    def __init__(self, engine: Engine, length: int, first: int = 0) -> None:
        self.threads, self.length = engine.threads, length
        self.net, self.logits = engine.network(Precision(F32, F32, F32, cache=F32), length)
        self.stages, self._tensors = list(_cut(self.net, self.logits)), wanted_tensors(self.net)
        blocks = {size: demand.useful for size, demand in self.net.caches.demands().items()}
        scheduler = Scheduler(self.net.caches.pools(blocks), length, 1)
        scheduler.sequences.append(Reading([0] * length, first, 0))
        (chunk,) = scheduler.plan()
        assert chunk.end == length, "a sequence is one step"
        self._inputs = {
            buffer: np.array(values, np.int64).reshape((1, -1) if len(buffer.shape) == 2 else -1)
            for buffer, values in step_inputs(self.net, [chunk]).items()
        }
        self._inputs[self.net.turns] = allocate(self.net.turns.extents, np.float32)
        self._inputs[self.net.turns][:length] = turns(self.net.geometry.ropes, range(length))
        self._sizes: dict[Expr, int] = sizes_of(self._inputs, blocks)

    def start(self, tokens: Sequence[int]) -> Values:
        return {self.net.tokens: np.array(tokens, np.int64)}

    def compiled(self, stage: Stage) -> Callable[[Mapping[str, Stored]], Callable[[Values], Values]]:
        """What loads the stage, with some tensors in the place of the checkpoint's, and gives a function to run it."""
        net, compiled = self.net, compile_graph(stage.graph, "stage", self.net.target)
        planes = (plane for decoder in compiled.weights.values() for plane in decoder.planes)
        constants = (*planes, *(buffer for buffer in stage.buffers if buffer in net.vectors or buffer in net.derived))
        weights = {buffer: allocate(buffer.extents, buffer.dtype.numpy, huge_pages=True) for buffer in constants}
        written = {buffer for each in stage.graph.operations for buffer in each.writes}
        loaded: dict[Buffer, list[Stored]] = {}

        def load(replaced: Mapping[str, Stored]) -> Callable[[Values], Values]:
            tensors = {**self._tensors, **replaced}
            wanted = {weight: [tensors[m.name] for m in _sources(net, weight)] for weight in compiled.weights}
            changed = {w: decoder for w, decoder in compiled.weights.items() if wanted[w] != loaded.get(w)}
            arrays = (
                {plane: weights[plane] for each in changed.values() for plane in each.planes} if loaded else weights
            )
            side_by_side(list(filling_jobs(net, tensors, changed, arrays)), self.threads, "", silent)
            loaded.update(wanted)
            return run

        def run(values: Values) -> Values:
            arrays = {**self._inputs, **weights, **values}
            for buffer in stage.buffers & written:
                arrays[buffer] = allocate(shape_of(buffer, self._sizes), buffer.dtype.numpy, huge_pages=True)
                if buffer in values:
                    arrays[buffer][...] = values[buffer]
            taken = {b: _as_type(array, b) for b, array in arrays.items() if compiled.program.takes(b)}
            compiled(taken, self.threads, sizes=self._sizes)
            return {buffer: arrays[buffer] for buffer in stage.live if buffer in written or buffer in values}

        return load


def _as_type(array: Array, buffer: Buffer) -> Array:
    """Values may have been kept narrower."""
    return array.astype(buffer.dtype.numpy, copy=False)


def _sources(net: Network, weight: Buffer) -> Sequence[Buffer]:
    if weight in net.rearranged:
        return [net.rearranged[weight].source]
    return net.stacks[weight].members if weight in net.stacks else [weight]


def _cut(net: Network, logits: Buffer) -> Iterator[Stage]:
    """Cut the network's graph before the first product with each input."""
    inputs = {weight: Input(x) for weight, x in net.inputs.items()}
    inputs |= {weight: Input(stack.inputs, stack.chosen) for weight, stack in net.stacks.items()}
    takers: dict[Input, list[tuple[Buffer, ...]]] = {}
    runs: list[tuple[Input | None, list[Operation]]] = [(None, [])]
    # Roundings and sorts into runs are done again in each stage, since a product must see what made its input.
    repeated: dict[Buffer, Operation] = {}
    for operation in net.graph.operations:
        for weight in (buffer for buffer in operation.reads if buffer in inputs and _multiplies(operation)):
            if inputs[weight] not in takers:
                runs.append((inputs[weight], []))
            takers.setdefault(inputs[weight], []).append(tuple(_sources(net, weight)))
        if isinstance(operation, SortIntoRuns) or operation.writes[0].format:
            repeated |= dict.fromkeys(operation.writes, operation)
        else:
            runs[-1][1].append(operation)

    stages, live = list[Stage](), {logits}
    for given, run in reversed(runs):
        operations = _with_sources(run, repeated)
        written = {buffer for each in operations for buffer in each.writes}
        graph = Graph(operations, (written & net.graph.temporaries) - live)
        stages.append(Stage(graph, net, given, takers[given] if given else [], live))
        live = (live | {buffer for each in operations for buffer in each.reads}) - (written & net.graph.temporaries)
        live |= {buffer for buffer in ((given.rows, given.chosen) if given else ()) if buffer}
    return reversed(stages)


def _with_sources(operations: list[Operation], repeated: Mapping[Buffer, Operation]) -> list[Operation]:
    """The operations, each after the repeated ones that it needs, which come only once."""
    ordered: dict[int, Operation] = {}

    def add(operation: Operation) -> None:
        for buffer in operation.reads:
            if buffer in repeated and repeated[buffer] is not operation:
                add(repeated[buffer])
        ordered.setdefault(id(operation), operation)

    for operation in operations:
        add(operation)
    return [*ordered.values()]


def _multiplies(operation: Operation) -> bool:
    """Whether it is a product. A tied embedding is also read by a gather, which is not."""
    return isinstance(operation, Compute) and operation.reduces
