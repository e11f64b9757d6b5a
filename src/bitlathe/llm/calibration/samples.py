"""The token sequences that a model is calibrated on: windows of a user's text, or what the model itself writes."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Final

import numpy as np

from bitlathe.errors import BitlatheError, ModelError
from bitlathe.formats.names import cache_format
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.corpus import spread_windows
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.models import media_tokens
from bitlathe.llm.precision import Precision
from bitlathe.llm.runner import Runner
from bitlathe.llm.sampling import Sampling
from bitlathe.progress import silent

SEQUENCES: Final = 64
LENGTH: Final = 128  # Many short samples are more varied than a few long ones.

_WINDOW_TOKENS: Final = 512
_MOST_WINDOWS: Final = 64
_TOP_P: Final = 0.95  # The rarest tokens derail a small model into noise.
_CACHE_BYTES: Final = 1 << 29
# Left to start from nothing, a model soon writes noise. These only set it going, on many kinds of text.
_OPENINGS: Final = (
    "The town was founded in",
    "She is best known for her",
    "The species is found in",
    "During the war, the",
    "The album was released in",
    "In the second half of the season,",
    "The film received",
    "He was born on",
    "The river rises in",
    "Officials said on Tuesday that",
    "The company reported",
    "Abstract\n\nWe study",
    "Patients who",
    "The court held that",
    "The main difference between",
    "To install it, first",
    "Ingredients:\n",
    "It was late when",
    '"I never thought that',
    "Last week I",
    "Question: Why do",
    "Theorem 2. Let",
    "Problem: A shop sells",
    "import os\n\ndef",
    "#include <stdio.h>\n\n",
    "export function",
    "SELECT name,",
    "| Year | Name |",
    "La ciudad de",
    "Im Jahr",
)
_REQUESTS: Final = ("Tell me about {}.", "Write a short program or a plan that has to do with {}.")


def read_samples(engine: Engine, path: str | os.PathLike[str]) -> list[list[int]]:
    return spread_windows(engine, path, _WINDOW_TOKENS, _MOST_WINDOWS)


def written_samples(engine: Engine, on_step: Callable[[float], None]) -> list[list[int]]:
    """Sequences that the model writes. For speed it runs in 4 bits, unless it is quantised already."""
    stored = engine.checkpoint.tensors.main_format()
    precision = Precision() if stored and stored.is_scaled else Precision.parse("int4_g32", method="nearest")
    length = min(LENGTH, engine.geometry.context)
    net, logits = engine.network(replace(precision, cache=cache_format("int8")), length)
    one = sum(demand.nbytes * demand.useful for demand in net.caches.demands().values())
    limits = Limits(max(_CACHE_BYTES, 4 * one))
    batcher = Batcher(Runner(net, [logits], engine.threads, limits, silent), limits)
    sequences = [
        batcher.continuation(prompt, Sampling(length - len(prompt), 1, top_p=_TOP_P, seed=seed, ignore_eos=True))
        for seed, prompt in enumerate(_prompts(engine, max(length // 2, 1)))
    ]
    with batcher.serving(sequences):
        while not all(sequence.is_complete for sequence in sequences):
            batcher.step()
            on_step(sum(len(sequence.tokens) for sequence in sequences) / (SEQUENCES * length))
    if any(sequence.failure for sequence in sequences):
        raise ModelError("the model overflows as it writes its own calibration text. Give one with --calibrate.")
    return [sequence.tokens for sequence in sequences]


def _prompts(engine: Engine, most: int) -> Iterator[list[int]]:
    """A random word and then an opening, or for a chat model, now and then a request about that word.

    Attention rests on a text's first token, so the samples must have many different ones.
    """
    tokenizer, vocabulary = engine.tokenizer, engine.geometry.vocabulary
    # Vocabularies list common words early, after their bytes and special tokens.
    words = np.setdiff1d(np.arange(vocabulary // 50, vocabulary // 4 + 1), [*media_tokens(engine.checkpoint.config)])
    for word, text in zip(np.random.default_rng(0).choice(words, SEQUENCES).tolist(), cycle((*_OPENINGS, *_REQUESTS))):
        if not tokenizer.exists:
            yield [word]
            continue
        text = text.format(tokenizer.decode([word]).strip())
        start, tokens = tokenizer.encode_document(f"\n\n{text}")
        tokens = [*start, word, *tokens]
        if not text.startswith(_OPENINGS):
            with suppress(BitlatheError):  # It has no chat template.
                tokens = [*tokenizer.encode_chat([{"role": "user", "content": text}])]
        yield engine.checked_tokens(tokens[:most])
