"""A compiled model with its weights and its KV cache: token ids in, logits out."""

import math
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np
from numpy.typing import NDArray

from bitlathe.graph.compile import compile_graph
from bitlathe.ir.expr import Buffer, static
from bitlathe.llm.network import Network
from bitlathe.llm.rope import turns
from bitlathe.llm.weights import load_weights
from bitlathe.progress import Progress, silent
from bitlathe.runtime.memory import allocate
from bitlathe.runtime.pool import shared_pool
from bitlathe.runtime.program import Program
from bitlathe.solver.chunks import rows_per_call
from bitlathe.targets.cpu import Cpu

_GPU_CHUNK: Final = 2048  # Tokens. More would only take more memory.


class Runner:
    """Holds one sequence. Position p is in slot p of the cache, whose pages are resident only once they are used."""

    def __init__(self, net: Network, outputs: Sequence[Buffer], threads: int, progress: Progress = silent) -> None:
        """`outputs` are the logits, or else matrices inside the network that are to be observed."""
        self.net, self.geometry, self.threads = net, net.geometry, threads
        progress("Compiling", 0, 0)
        shared_pool(threads)  # Now, so that the first step's time is its own.
        self._outputs = [net.graph.output(buffer) for buffer in outputs]
        compiled = compile_graph(net.graph, "model", net.target, progress)
        self._program = compiled.program

        weights = load_weights(net, compiled.weights, threads, progress)
        self.weight_bytes = sum(array.nbytes for array in weights.values())
        self._turns, self._turns_known = allocate(net.turns.extents, np.float32), 0
        self._program.bind(weights | {net.batch.block_table: np.arange(net.pages).reshape(1, -1)})
        self._program.reserve([buffer for cache in net.caches for buffer in (cache.keys, cache.values)])

        self._chunk = _GPU_CHUNK
        if isinstance(self._program, Program) and isinstance(net.target, Cpu):
            products = sum(math.prod(matrix.extents) for matrix in net.matrices)
            token_bytes = self._program.temporary_bytes(net.page_size) / net.page_size
            self._chunk = rows_per_call(products, token_bytes, self.weight_bytes, net.target)

    def last_logits(self, tokens: Sequence[int], start: int, progress: Progress = silent) -> NDArray[np.float32]:
        """Put `tokens` at the positions from `start`, and return the logits that follow the last of them."""
        logits = np.empty((1, self.geometry.vocabulary), np.float32)
        for first, end in self._chunks(len(tokens), progress):
            self._step(tokens[first:end], start + first, [logits if end == len(tokens) else logits[:0]])
        return logits.reshape(-1)

    def outputs(self, tokens: Sequence[int], start: int = 0) -> list[NDArray[np.float32]]:
        """Put `tokens` at the positions from `start`, and return each output's row for every one of them."""
        results = [np.empty((len(tokens), static(buffer.shape[1])), np.float32) for buffer in self._outputs]
        for first, end in self._chunks(len(tokens), silent):
            self._step(tokens[first:end], start + first, [result[first:end] for result in results])
        return results

    def _chunks(self, count: int, progress: Progress) -> Iterator[tuple[int, int]]:
        for first in range(0, count, self._chunk):
            progress("Reading the prompt", first, count)
            yield first, min(first + self._chunk, count)

    def _step(self, tokens: Sequence[int], start: int, results: Sequence[NDArray[np.float32]]) -> None:
        """One native call. `results` have a row for each of the last tokens whose outputs are wanted."""
        net, count, end = self.net, len(tokens), start + len(tokens)
        # These become addresses.
        assert 0 <= start < end <= self.geometry.context and min(tokens) >= 0 and max(tokens) < self.geometry.vocabulary
        if end > self._turns_known:
            known = min(max(2 * end, net.page_size), self.geometry.context)  # A GPU gets a new copy each time.
            self._turns[self._turns_known : known] = turns(self.geometry.frequencies, range(self._turns_known, known))
            self._program.bind({net.turns: self._turns})
            self._turns_known = known
        positions = np.arange(start, end)
        arrays = {
            net.tokens: np.array(tokens, np.int64),
            net.positions: positions,
            net.slots: positions,
            net.picks: np.arange(count - len(results[0]), count),
            net.batch.starts: np.array([0, count]),
            net.batch.lengths: np.array([end]),
        }
        self._program(arrays | dict(zip(self._outputs, results, strict=True)), self.threads)
