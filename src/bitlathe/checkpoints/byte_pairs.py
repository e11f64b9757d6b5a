"""An old folder's vocab.json and merges.txt as a tokenizer.json, which the tokenizer's config then completes."""

from typing import Final

from bitlathe.checkpoints.checkpoint import Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.tokenizer import Json, Vocabulary
from bitlathe.errors import ModelError

VOCABULARY: Final = "vocab.json"
MERGES: Final = "merges.txt"

# The files do not say how text is cut into words. The tokenizer's class does.
_SPLITTERS: Final = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}


def has_byte_pairs(checkpoint: Checkpoint) -> bool:
    return checkpoint.has(VOCABULARY) and checkpoint.has(MERGES) and checkpoint.tokenizer_class() in _SPLITTERS


def byte_pair_tokenizer(checkpoint: Checkpoint) -> Json:
    settings, ids = checkpoint.tokenizer_settings(), checkpoint.settings(VOCABULARY).values
    if not all(type(token) is int for token in ids.values()) or sorted(ids.values()) != list(range(len(ids))):
        raise ModelError(f"{checkpoint.origin(VOCABULARY)} does not number its tokens from 0 up. Download it again.")
    values: Json = {
        "model": "gpt2",
        "pre": _SPLITTERS[checkpoint.tokenizer_class()],
        "tokens": sorted(ids, key=ids.__getitem__),
        "merges": [line for line in checkpoint.text(MERGES).split("\n") if line and not line.startswith("#version")],
    }
    for role in ("bos", "eos"):  # transformers follows these only where there is no tokenizer.json.
        if settings.flag(f"add_{role}_token", False):
            token = settings.values.get(f"{role}_token", "<|endoftext|>")
            text = token.get("content") if isinstance(token, dict) else token
            if not (isinstance(text, str) and text in ids):
                raise settings.invalid(f"{role}_token", f"a token of {VOCABULARY}, since add_{role}_token is set")
            values |= {f"add_{role}_token": True, f"{role}_token_id": ids[text]}
    return Vocabulary(Config(checkpoint.origin(VOCABULARY), values)).tokenizer() | {"added_tokens": []}
