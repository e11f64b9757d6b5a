"""Tokens per second, measured as llama-bench does: random tokens, an empty cache, and no sampling."""

import time

import numpy as np

from bitlathe.llm.runner import Runner


def prompt_rate(runner: Runner, count: int) -> float:
    tokens = _random_tokens(runner, count)
    start = time.perf_counter()
    runner.last_logits(tokens, 0)
    return count / (time.perf_counter() - start)


def decode_rate(runner: Runner, count: int) -> float:
    tokens = _random_tokens(runner, count)
    start = time.perf_counter()
    for position, token in enumerate(tokens):
        runner.last_logits([token], position)
    return count / (time.perf_counter() - start)


def _random_tokens(runner: Runner, count: int) -> list[int]:
    return list(map(int, np.random.default_rng(0).integers(runner.geometry.vocabulary, size=count)))
