"""A compiled model with its weights and its KV cache: token ids in, logits out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from bitlathe.backends.compiled import compile_graph
from bitlathe.errors import DeviceMemoryError
from bitlathe.formats.codec import Array
from bitlathe.ir.expr import Buffer, static
from bitlathe.llm.limits import FEWER_BITS, Limits
from bitlathe.llm.network import Network
from bitlathe.llm.rope import turns
from bitlathe.llm.sequences import Chunk
from bitlathe.llm.weights import load_weights
from bitlathe.progress import Progress
from bitlathe.runtime.memory import allocate
from bitlathe.runtime.pool import shared_pool
from bitlathe.runtime.sizes import evaluate


@dataclass(frozen=True, slots=True)
class _Call:
    sizes: tuple[int, ...]
    inputs: list[NDArray[np.int64]]
    outputs: list[NDArray[np.float32]]
    run: Callable[[], None]


class Runner:
    """On a CPU, the cache's pages are resident only once they are used."""

    def __init__(
        self, net: Network, outputs: Sequence[Buffer], threads: int, limits: Limits, progress: Progress
    ) -> None:
        self.net, self.geometry, self.threads = net, net.geometry, threads
        state = [buffer for cache in net.caches for buffer in cache.buffers]
        page_bytes = sum(evaluate(buffer.nbytes, {net.pages: 1}) for buffer in state)
        pages = partial(limits.pages, page_bytes, math.ceil(net.geometry.context / net.page_size))
        pages()  # A bad limit is refused before the slow work.
        progress("Compiling", 0, 0)
        shared_pool(threads)  # Now, so that the first step's time is its own.
        self._outputs = [net.graph.output(buffer) for buffer in outputs]
        self.widths = [static(buffer.shape[1]) for buffer in outputs]
        compiled = compile_graph(net.graph, "model", net.target, progress=progress)
        self._program = compiled.program

        weights = load_weights(net, compiled.weights, threads, progress)
        self.weight_bytes = sum(array.nbytes for array in weights.values())
        self._turns, self._turns_known = allocate(net.turns.extents, np.float32), 0
        try:
            self._program.bind(weights)
        except DeviceMemoryError as error:
            raise DeviceMemoryError(
                f"the model's weights take {self.weight_bytes:,} bytes, more than the GPU has free. {FEWER_BITS}"
            ) from error
        self._call: _Call | None = None

        rows = dict.fromkeys((*net.tokens.shape, *net.picks.shape), net.page_size)
        token_bytes = self._program.temporary_bytes(rows) / net.page_size
        self.step_tokens = net.backend.rows_per_call(net.products, token_bytes, self.weight_bytes)

        step_bytes = (limits.step_tokens or self.step_tokens) * (token_bytes + 4 * sum(self.widths))
        free = self._program.free_bytes()
        self.pages = pages(None if free is None else max(int(free - step_bytes - self._turns.nbytes), 0))
        self._program.reserve(state, sizes={net.pages: self.pages})

    def step(self, chunks: Sequence[Chunk]) -> list[NDArray[np.float32]]:
        """One native call. Each output gets a row for every picked token, which lasts until the next step."""
        size, end = self.net.page_size, max(chunk.end for chunk in chunks)
        width = 1 << ((end - 1) // size).bit_length()  # It seldom changes, since a GPU prepares each new one.
        tokens, positions, slots, picks, table, starts = (list[int]() for _ in range(6))
        for chunk in chunks:
            blocks, span = chunk.sequence.blocks[:width], range(chunk.start, chunk.end)
            starts.append(len(tokens))
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            positions += span
            slots += (blocks[position // size] * size + position % size for position in span)
            picks += range(len(tokens) - chunk.picked, len(tokens))
            table += blocks + [0] * (width - len(blocks))
        # These become addresses.
        assert end <= self.geometry.context and max(table) < self.pages
        assert min(tokens) >= 0 and max(tokens) < self.geometry.vocabulary
        self._know_turns(end)
        call = self._call_for(len(tokens), len(picks), len(chunks), width)
        lengths = [chunk.end for chunk in chunks]
        inputs = tokens, positions, slots, picks, [*starts, len(tokens)], lengths, table
        for flat, values in zip(call.inputs, inputs, strict=True):
            flat[:] = values
        call.run()
        return call.outputs

    def _call_for(self, tokens: int, picks: int, sequences: int, width: int) -> _Call:
        """Decode steps are alike, so the last one's arrays, which were checked and are resident, usually serve."""
        if self._call and self._call.sizes == (tokens, picks, sequences, width):
            return self._call
        net, batch, program = self.net, self.net.batch, self._program
        shapes: dict[Buffer, tuple[int, ...]] = {
            **dict.fromkeys((net.tokens, net.positions, net.slots), (tokens,)),
            net.picks: (picks,),
            batch.starts: (sequences + 1,),
            batch.lengths: (sequences,),
            batch.block_table: (sequences, width),
        }
        inputs = {buffer: np.empty(shape, np.int64) for buffer, shape in shapes.items()}
        outputs = [np.empty((picks, columns), np.float32) for columns in self.widths]
        arrays: dict[Buffer, Array] = {**inputs, **dict(zip(self._outputs, outputs, strict=True))}
        run = program.prepared(arrays, self.threads)
        self._call = _Call((tokens, picks, sequences, width), [a.reshape(-1) for a in inputs.values()], outputs, run)
        return self._call

    def _know_turns(self, end: int) -> None:
        if end > self._turns_known:
            known = min(max(2 * end, self.net.page_size), self.geometry.context)  # A GPU gets a new copy each time.
            self._turns[self._turns_known : known] = turns(self.geometry.frequencies, range(self._turns_known, known))
            self._program.bind({self.net.turns: self._turns})
            self._turns_known = known
