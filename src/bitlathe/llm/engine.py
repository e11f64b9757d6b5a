"""A model found, compiled and ready to generate."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlathe.api.arrays import as_numpy
from bitlathe.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG, Checkpoint
from bitlathe.checkpoints.locate import locate
from bitlathe.errors import BitlatheError
from bitlathe.ir.expr import Buffer
from bitlathe.llm.models import build_network, read_architecture
from bitlathe.llm.network import Network
from bitlathe.llm.precision import Precision
from bitlathe.llm.runner import Runner
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.tokenizer import Tokenizer
from bitlathe.locks import fork_safe_lock
from bitlathe.progress import Progress, silent
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.host import find_target


class Engine:
    """Making one finds the model and reads its config. The slow work comes later, so a bad prompt need not wait."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        precision: Precision,
        target: str | None = None,
        threads: int | None = None,
        progress: Progress = silent,
    ) -> None:
        self.target, self.threads = find_target(target), thread_count(threads)
        self._precision, self._progress = precision, progress
        self.checkpoint = locate(model, read_architecture, progress)
        self._architecture = read_architecture(self.checkpoint)
        self.geometry = self._architecture.geometry
        self.tokenizer = Tokenizer(self.checkpoint)
        self.stop_tokens = _stop_tokens(self.checkpoint)
        self._runner: Runner | None = None
        self._lock = fork_safe_lock()  # There is one KV cache.

    def load(self) -> Runner:
        """Compile the model and pack its weights, unless that is done already."""
        if self._runner is None:
            self._runner = self.runner(self._precision)
        return self._runner

    def runner(self, precision: Precision) -> Runner:
        net, logits = self.network(precision)
        return Runner(net, [logits], self.threads, self._progress)

    def network(self, precision: Precision) -> tuple[Network, Buffer]:
        return build_network(self._architecture, self.checkpoint.tensors, precision, self.target)

    def checked_tokens(self, tokens: Any) -> list[int]:
        if isinstance(tokens, str | bytes):
            raise BitlatheError(f"token ids are needed here, not {type(tokens).__name__}. Pass a list of them.")
        ids = as_numpy(tokens, "the prompt")
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise BitlatheError(f"the prompt is {ids.dtype} of shape {ids.shape}. Pass one flat list of token ids.")
        if len(ids) > self.geometry.context:
            raise BitlatheError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {self.geometry.context}. Shorten it."
            )
        if (unknown := ids[(ids < 0) | (ids >= self.geometry.vocabulary)]).size:
            raise BitlatheError(
                f"token id {unknown[0]} is outside the model's vocabulary of {self.geometry.vocabulary}. "
                "Use the model's own tokenizer."
            )
        return list(map(int, ids))

    def logits(self, tokens: Any) -> NDArray[np.float32]:
        ids = self.checked_tokens(tokens)
        with self._lock:
            return self.load().outputs(ids)[0]

    def generate(self, prompt: Any, sampling: Sampling) -> Iterator[int]:
        """Tokens up to and including one that ends the text, or until `max_tokens` or the end of the context."""
        ids = self.checked_tokens(prompt)
        if not ids:
            raise BitlatheError("the prompt is empty. Give at least one token.")
        return self._tokens(self.load(), ids, sampling)

    def _tokens(self, runner: Runner, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
        random = np.random.default_rng(sampling.seed)
        pending, position, progress = prompt, 0, self._progress
        with self._lock:
            for _ in range(min(sampling.max_tokens, self.geometry.context - len(prompt) + 1)):
                token = sampling.choose(runner.last_logits(pending, position, progress), random)
                yield token
                if token in self.stop_tokens and not sampling.ignore_eos:
                    return
                pending, position, progress = [token], position + len(pending), silent


def _stop_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    for file in (GENERATION_CONFIG, CONFIG):
        settings = checkpoint.settings(file, optional=True)
        if (value := settings.values.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(isinstance(token, int) for token in ids):
                raise settings.invalid("eos_token_id", "a token id or a list of them")
            return frozenset(ids)
    return frozenset()
