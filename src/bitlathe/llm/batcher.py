"""The engine's loop: plan a step, run it, and hand each sequence its outputs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import ContextError
from bitlathe.ir.expr import Buffer
from bitlathe.llm.limits import Limits
from bitlathe.llm.network import Network
from bitlathe.llm.runner import Output, Runner
from bitlathe.llm.sampler import Choice, Draw, Floats, choose
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.scheduler import Chunk, Scheduler
from bitlathe.llm.sequences import Sequence
from bitlathe.locks import fork_safe_lock
from bitlathe.progress import Progress

FinishReason: TypeAlias = Literal["stop", "length"]


class Continuation(Sequence):
    """A sequence that is being generated: a prompt that grows by a token for each row of logits."""

    def __init__(
        self, prompt: list[int], sampling: Sampling, context: int, end_tokens: frozenset[int], shares_prefix: bool
    ) -> None:
        super().__init__(prompt, shares_prefix)
        self.sampling, self.prompt_length = sampling, len(prompt)
        self.logprobs: dict[int, dict[int, float]] = {}  # By position.
        self.has_overflowed = False
        self._most = min(len(prompt) + sampling.max_tokens, context + 1)  # The last token needs no place in the cache.
        self._end_tokens = frozenset() if sampling.ignore_eos else end_tokens
        self._uniforms: NDArray[np.float64] | None = None

    @property
    def wanted(self) -> int:
        return len(self.tokens) - 1

    @property
    def is_complete(self) -> bool:
        return self.has_overflowed or self.ending(len(self.tokens)) is not None

    def ending(self, length: int) -> FinishReason | None:
        """The finish reason if the sequence ends at `length` tokens, or else None."""
        if length > self.prompt_length and self.tokens[length - 1] in self._end_tokens:
            return "stop"
        return "length" if length == self._most else None

    def draw(self, row: int) -> Draw:
        """How to sample the next token from `row` of the logits. A position always gets the same random number."""
        if not self.sampling.temperature:
            return Draw(row, self.sampling, 0)
        if self._uniforms is None:
            self._uniforms = np.random.default_rng(self.sampling.seed).random(self._most - self.prompt_length)
        return Draw(row, self.sampling, float(self._uniforms[len(self.tokens) - self.prompt_length]))

    def append(self, choice: Choice | None) -> None:
        if choice is None:
            self.has_overflowed = True
            return
        if choice.logprobs is not None:
            self.logprobs[len(self.tokens)] = choice.logprobs
        self.tokens.append(choice.token)


class Reading(Sequence):
    """A prefill-only sequence, whose outputs are kept from the position `first` on."""

    def __init__(self, tokens: list[int], first: int, widths: list[int]) -> None:
        super().__init__(tokens, shares_prefix=False)
        self.outputs = [np.empty((len(tokens) - first, width), np.float32) for width in widths]
        self._first = self._kept = first

    @property
    def wanted(self) -> int:
        return self._kept

    @property
    def is_complete(self) -> bool:
        return self._kept == len(self.tokens)

    def keep(self, outputs: list[Floats], end: int) -> None:
        for kept, rows in zip(self.outputs, outputs, strict=True):
            kept[self._kept - self._first : end - self._first] = rows
        self._kept = end


class Batcher:
    """Continuous batching with no thread of its own: whoever waits for a sequence runs steps, which serve them all."""

    def __init__(self, net: Network, outputs: list[Buffer], threads: int, limits: Limits, progress: Progress) -> None:
        """`outputs` are the logits, or else matrices inside the network that are to be observed."""
        self.runner = runner = Runner(net, outputs, threads, limits, progress)
        step_tokens = limits.step_tokens or runner.step_tokens
        self.scheduler = Scheduler(runner.pools, step_tokens, limits.sequences, net.geometry.short_context)
        self.context = min([net.geometry.context, *(pool.longest for pool in runner.pools if pool.longest)])
        self._turn = fork_safe_lock()

    def continuation(
        self,
        prompt: list[int],
        sampling: Sampling,
        end_tokens: frozenset[int] = frozenset(),
        shares_prefix: bool = True,
    ) -> Continuation:
        return Continuation(self._checked(prompt), sampling, self.context, end_tokens, shares_prefix)

    def outputs(self, tokens: list[int], first: int = 0) -> list[Floats]:
        """Each of the runner's outputs, with a row for every token from the position `first` on."""
        reading = Reading(self._checked(tokens), first, self.runner.widths)
        with self.serving([reading]):
            while not reading.is_complete:
                self.step()
        return reading.outputs

    @contextmanager
    def serving(self, sequences: Iterable[Sequence]) -> Iterator[None]:
        """Schedule `sequences` within the block. Leaving takes no lock, so even the garbage collector may do it."""
        sequences = list(sequences)
        try:
            self.scheduler.sequences.extend(sequences)
            yield
        finally:
            for sequence in sequences:
                sequence.is_cancelled = True

    def step(self) -> None:
        """Run a step, or wait for the one that another thread is running."""
        # Each step has its own lock. With one for all, a thread that runs step after step could keep the others out.
        with (turn := self._turn):
            if turn is self._turn:
                if chunks := self.scheduler.plan():
                    self._deliver(chunks, self.runner.step(chunks))
                    self.scheduler.advance(chunks)
                self._turn = fork_safe_lock()

    def _deliver(self, chunks: list[Chunk], outputs: list[Output]) -> None:
        row, draws = 0, dict[Continuation, Draw]()
        for chunk in chunks:
            match chunk.sequence:
                case Continuation() as sequence if chunk.picked:
                    draws[sequence] = sequence.draw(row)
                case Reading() as reading if chunk.picked:
                    reading.keep([output[row : row + chunk.picked] for output in outputs], chunk.end)
            row += chunk.picked
        if draws:
            for sequence, choice in zip(draws, choose(outputs[0], [*draws.values()], self.runner.threads), strict=True):
                sequence.append(choice)

    def _checked(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self.context:
            raise ContextError(
                f"the prompt has {len(tokens)} tokens, but the KV cache holds {self.context}. "
                "Shorten it, or allow more with cache_bytes (--cache-bytes)."
            )
        return tokens
