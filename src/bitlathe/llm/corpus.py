"""A text file as windows of tokens, for calibration and evaluation.

Tokenising takes fifty times a text's size in memory, so only as much of a long one is tokenised as is needed.
"""

import os
from typing import Final

import numpy as np

from bitlathe.checkpoints.files import read_user_text
from bitlathe.errors import BitlatheError
from bitlathe.llm.engine import Engine

_LONG_TOKEN: Final = 16  # Characters. Few texts have a mean above a third of this.


def first_windows(engine: Engine, path: str | os.PathLike[str], length: int, count: int) -> list[list[int]]:
    text, end = read_user_text(path), (count + 1) * length * _LONG_TOKEN
    # A spare window keeps the cut, which may split a token, out of the others.
    while len(windows := _windows(engine, text[:end], length)) <= count and end < len(text):
        end *= 4
    return _checked(engine, windows[:count], path)


def spread_windows(engine: Engine, path: str | os.PathLike[str], length: int, count: int) -> list[list[int]]:
    """Up to `count` windows, spread evenly over the text."""
    text, span = read_user_text(path), length * _LONG_TOKEN
    if len(text) > 2 * count * span:
        starts = np.linspace(0, len(text) - span, count, dtype=int)
        text = "\n".join(text[start : start + span] for start in starts)
    windows = _windows(engine, text, length)
    chosen = np.linspace(0, len(windows) - 1, min(len(windows), count), dtype=int)
    return _checked(engine, [windows[at] for at in chosen], path)


def _windows(engine: Engine, text: str, length: int) -> list[list[int]]:
    """Cut a text as llama-perplexity does: each window starts as a prompt would. A short text is one short window."""
    start, tokens = engine.tokenizer.encode_document(text)
    tokens, length = start + tokens, min(length, engine.geometry.context)
    firsts = range(0, max(len(tokens) - length + 1, 1), length)
    return [start + tokens[first + len(start) : first + length] for first in firsts]


def _checked(engine: Engine, windows: list[list[int]], path: str | os.PathLike[str]) -> list[list[int]]:
    if len(windows[0]) < 4:
        raise BitlatheError(f"{path} gives only {len(windows[0])} tokens to a window. Use a longer text.")
    return [*map(engine.checked_tokens, windows)]
