"""The token sequences that a model is calibrated on: windows of a user's text, or what the model itself writes."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Final

import numpy as np

from bitlathe.errors import ModelError
from bitlathe.formats.names import cache_format
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.corpus import windows_of
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.models import media_tokens
from bitlathe.llm.precision import Precision
from bitlathe.llm.sampling import Sampling
from bitlathe.progress import silent

SEQUENCES: Final = 96
LENGTH: Final = 128  # Many short samples are more varied than a few long ones.

_WINDOW_TOKENS: Final = 512
_MOST_WINDOWS: Final = 64
_TOP_P: Final = 0.95  # The rarest tokens derail a small model into noise.
_CACHE_BYTES: Final = 1 << 29


def read_samples(engine: Engine, path: str | os.PathLike[str]) -> list[list[int]]:
    """Spread evenly over the text."""
    windows = windows_of(engine, path, _WINDOW_TOKENS)
    return [windows[at] for at in np.linspace(0, len(windows) - 1, min(len(windows), _MOST_WINDOWS), dtype=int)]


def written_samples(engine: Engine, on_step: Callable[[float], None]) -> list[list[int]]:
    """Sampled, each from a random token, by a quick copy of the model in 4 bits."""
    stored, vocabulary = engine.checkpoint.tensors.main_format(), engine.geometry.vocabulary
    precision = Precision() if stored and stored.is_scaled else Precision.parse("int4_g32", method="nearest")
    length = min(LENGTH, engine.geometry.context)
    net, logits = engine.network(replace(precision, cache=cache_format("int8")), length)
    one = sum(demand.nbytes * demand.useful for demand in net.caches.demands().values())
    batcher = Batcher(net, [logits], engine.threads, Limits(max(_CACHE_BYTES, 4 * one)), silent)
    start = engine.tokenizer.encode_document("")[0] if engine.tokenizer.exists else []
    # Vocabularies list common words early, after their bytes and special tokens.
    words = np.setdiff1d(np.arange(vocabulary // 50, vocabulary // 4 + 1), [*media_tokens(engine.checkpoint.config)])
    sequences = [
        batcher.continuation(
            prompt, Sampling(length - len(prompt), 1, top_p=_TOP_P, seed=seed, ignore_eos=True), shares_prefix=False
        )
        for seed, word in enumerate(np.random.default_rng(0).choice(words, SEQUENCES).tolist())
        for prompt in [[*start, word][: length - 1]]
    ]
    with batcher.serving(sequences):
        while not all(sequence.is_complete for sequence in sequences):
            batcher.step()
            on_step(sum(len(sequence.tokens) for sequence in sequences) / (SEQUENCES * length))
    if any(sequence.has_overflowed for sequence in sequences):
        raise ModelError("the model overflows as it writes its own calibration text. Give one with --calibrate.")
    return [sequence.tokens for sequence in sequences]
