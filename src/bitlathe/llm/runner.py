"""A compiled model with its weights and its KV cache: token ids in, logits out."""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np
from numpy.typing import NDArray

from bitlathe.graph.compile import compile_graph
from bitlathe.ir.expr import Buffer, Size, static
from bitlathe.llm.limits import Limits
from bitlathe.llm.network import Network
from bitlathe.llm.rope import turns
from bitlathe.llm.sequences import Chunk
from bitlathe.llm.weights import load_weights
from bitlathe.progress import Progress
from bitlathe.runtime.memory import allocate
from bitlathe.runtime.pool import shared_pool
from bitlathe.runtime.program import Program
from bitlathe.runtime.sizes import evaluate
from bitlathe.solver.chunks import rows_per_call
from bitlathe.targets.cpu import Cpu

_GPU_STEP_TOKENS: Final = 2048  # More would only take more memory.


class Runner:
    """On a CPU, the cache's pages are resident only once they are used."""

    def __init__(
        self, net: Network, outputs: Sequence[Buffer], threads: int, limits: Limits, progress: Progress
    ) -> None:
        self.net, self.geometry, self.threads = net, net.geometry, threads
        assert isinstance(net.pages, Size)  # So that one compiled model serves a cache of any size.
        state = [buffer for cache in net.caches for buffer in cache.buffers]
        page_bytes = sum(evaluate(buffer.nbytes, {net.pages: 1}) for buffer in state)
        self.pages = limits.pages(page_bytes, math.ceil(net.geometry.context / net.page_size))
        progress("Compiling", 0, 0)
        shared_pool(threads)  # Now, so that the first step's time is its own.
        self._outputs = [net.graph.output(buffer) for buffer in outputs]
        self.widths = [static(buffer.shape[1]) for buffer in outputs]
        compiled = compile_graph(net.graph, "model", net.target, progress)
        self._program = compiled.program

        weights = load_weights(net, compiled.weights, threads, progress)
        self.weight_bytes = sum(array.nbytes for array in weights.values())
        self._turns, self._turns_known = allocate(net.turns.extents, np.float32), 0
        self._program.bind(weights)
        self._program.reserve(state, sizes={net.pages: self.pages})

        self.step_tokens = _GPU_STEP_TOKENS
        if isinstance(self._program, Program) and isinstance(net.target, Cpu):
            products = sum(math.prod(matrix.extents) for matrix in net.matrices)
            rows = dict.fromkeys((*net.tokens.shape, *net.picks.shape), net.page_size)
            token_bytes = self._program.temporary_bytes(rows) / net.page_size
            self.step_tokens = rows_per_call(products, token_bytes, self.weight_bytes, net.target)

    def step(self, chunks: Sequence[Chunk]) -> list[NDArray[np.float32]]:
        """One native call. Each output gets a row for every picked token, in the order of the chunks."""
        net, size = self.net, self.net.page_size
        tokens = np.array([token for c in chunks for token in c.sequence.tokens[c.start : c.end]], np.int64)
        counts, ends = np.array([c.end - c.start for c in chunks]), np.array([c.end for c in chunks])
        starts, owners = np.array([0, *counts.cumsum()]), np.repeat(np.arange(len(chunks)), counts)
        to_end = starts[1:][owners] - np.arange(len(tokens))  # 1 for a chunk's last token.
        positions = ends[owners] - to_end
        picks = np.flatnonzero(to_end <= np.array([c.picked for c in chunks])[owners])
        last = int(ends.max()) - 1
        table = np.zeros((len(chunks), 1 << (last // size).bit_length()), np.int64)  # A GPU prepares each new width.
        for row, chunk in zip(table, chunks, strict=True):
            blocks = chunk.sequence.blocks[: len(row)]
            row[: len(blocks)] = blocks
        # These become addresses.
        assert last < self.geometry.context and table.max() < self.pages
        assert tokens.min() >= 0 and tokens.max() < self.geometry.vocabulary
        self._know_turns(last + 1)
        results = [np.empty((len(picks), width), np.float32) for width in self.widths]
        arrays = {
            net.tokens: tokens,
            net.positions: positions,
            net.slots: table[owners, positions // size] * size + positions % size,
            net.picks: picks,
            net.batch.starts: starts,
            net.batch.lengths: ends,
            net.batch.block_table: table,
        }
        self._program(arrays | dict(zip(self._outputs, results, strict=True)), self.threads)
        return results

    def _know_turns(self, end: int) -> None:
        if end > self._turns_known:
            known = min(max(2 * end, self.net.page_size), self.geometry.context)  # A GPU gets a new copy each time.
            self._turns[self._turns_known : known] = turns(self.geometry.frequencies, range(self._turns_known, known))
            self._program.bind({self.net.turns: self._turns})
            self._turns_known = known
