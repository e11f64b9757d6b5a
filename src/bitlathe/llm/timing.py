"""Tokens per second of the engine, measured as llama-bench does: random tokens, and nothing found in the cache."""

import time

import numpy as np

from bitlathe.llm.batcher import Batcher
from bitlathe.llm.continuation import Continuation
from bitlathe.llm.sampling import Sampling


def prompt_rate(batcher: Batcher, count: int) -> float:
    (tokens,) = random_prompts(batcher, 1, count)
    start = time.perf_counter()
    batcher.logits(tokens, first=count - 1)
    return count / (time.perf_counter() - start)


def decode_rate(batcher: Batcher, count: int, depth: int = 0, sequences: int = 1) -> float:
    """Tokens per second over all `sequences`, each plainly decoding `count` tokens after `depth` untimed ones."""
    prompts = random_prompts(batcher, sequences, depth + 1)
    decoding = [batcher.continuation(prompt, Sampling(count), shares_prefix=depth > 0) for prompt in prompts]
    with batcher.serving(decoding):
        while any(sequence.computed < depth and not sequence.is_complete for sequence in decoding):
            batcher.step(drafts=False)
        before, start = sum(len(sequence.tokens) for sequence in decoding), time.perf_counter()
        while not all(sequence.is_complete for sequence in decoding):
            batcher.step(drafts=False)
    return (sum(len(sequence.tokens) for sequence in decoding) - before) / (time.perf_counter() - start)


def answer_rate(batcher: Batcher, sequence: Continuation) -> float:
    """Tokens per second after a sequence's first. With drafts, it depends on the text."""
    with batcher.serving([sequence]):
        while len(sequence.tokens) == sequence.prompt_length and not sequence.is_complete:
            batcher.step()
        before, start = len(sequence.tokens), time.perf_counter()
        while not sequence.is_complete:
            batcher.step()
    return (len(sequence.tokens) - before) / (time.perf_counter() - start)


def streamed_bytes(batcher: Batcher) -> int:
    """What one token reads: the matrices that multiply, and so not an embedding that is only gathered from."""
    matrices = batcher.runner.net.active_matrices
    return sum(matrix.format.nbytes(*matrix.extents) for matrix in matrices if matrix.format)


def random_prompts(batcher: Batcher, count: int, length: int) -> list[list[int]]:
    rows = np.random.default_rng(0).integers(batcher.runner.geometry.vocabulary, size=(count, length))
    return [row.tolist() for row in rows]
