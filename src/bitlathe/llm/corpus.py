"""A text file as windows of tokens, for calibration and evaluation."""

import os

from bitlathe.checkpoints.files import read_user_text
from bitlathe.errors import BitlatheError
from bitlathe.llm.engine import Engine


def windows_of(engine: Engine, path: str | os.PathLike[str], length: int) -> list[list[int]]:
    """Cut a text as llama-perplexity does: each window starts as a prompt would. A short text is one short window."""
    start, tokens = engine.tokenizer.encode_document(read_user_text(path))
    tokens, length = start + tokens, min(length, engine.geometry.context)
    if min(len(tokens), length) < 4:
        raise BitlatheError(f"{path} gives only {min(len(tokens), length)} tokens to a window. Use a longer text.")
    firsts = range(0, max(len(tokens) - length + 1, 1), length)
    return [engine.checked_tokens(start + tokens[first + len(start) : first + length]) for first in firsts]
