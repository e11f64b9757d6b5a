"""An old folder's vocab.json and merges.txt, as the tokenizer.json that transformers would make of them."""

from typing import Final

from bitlathe.checkpoints.checkpoint import Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.tokenizer import Json, Kind, Vocabulary
from bitlathe.errors import ModelError

VOCABULARY: Final = "vocab.json"
MERGES: Final = "merges.txt"
ADDED_TOKENS: Final = "added_tokens.json"

# The files do not say how text is cut into words and normalised. The tokenizer's class does.
_CLASSES: Final = {"GPT2Tokenizer": ("gpt-2", None), "Qwen2Tokenizer": ("qwen2", {"type": "NFC"})}
_USUAL_CLASSES: Final = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_END: Final = "<|endoftext|>"  # Special to both classes.


def has_byte_pairs(checkpoint: Checkpoint) -> bool:
    has_files = checkpoint.has(VOCABULARY) and checkpoint.has(MERGES)
    return has_files and checkpoint.config.text("model_type") in _USUAL_CLASSES


def byte_pair_tokenizer(checkpoint: Checkpoint) -> Json:
    settings = checkpoint.tokenizer_settings()
    for key in ("add_prefix_space", "add_bos_token", "add_eos_token"):
        settings.require(key, False)
    usual = {"tokenizer_class": _USUAL_CLASSES[checkpoint.config.text("model_type")]}
    classes = {name + suffix: entry for name, entry in _CLASSES.items() for suffix in ("", "Fast")}
    splitter, normalizer = settings.with_defaults(usual).choose("tokenizer_class", classes)

    added, special = _added_tokens(checkpoint, settings)
    ids = {**checkpoint.settings(VOCABULARY).values, **added}
    if not all(type(token) is int for token in ids.values()) or sorted(ids.values()) != list(range(len(ids))):
        raise ModelError(f"{checkpoint.origin(VOCABULARY)} does not number its tokens from 0 up. Download it again.")
    tokens = sorted(ids, key=ids.__getitem__)
    kinds = dict.fromkeys(added, Kind.USER_DEFINED) | dict.fromkeys(special, Kind.CONTROL)
    values = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": tokens,
        "token_type": [int(kinds.get(text, Kind.NORMAL)) for text in tokens],
        "merges": [line for line in checkpoint.text(MERGES).split("\n") if line and not line.startswith("#version")],
    }
    return Vocabulary(Config(checkpoint.origin(VOCABULARY), values)).tokenizer() | {"normalizer": normalizer}


def _added_tokens(checkpoint: Checkpoint, settings: Config) -> tuple[dict[str, int], set[str]]:
    """The tokens that no merge makes, with their ids, and the texts of all special tokens."""
    added, special = dict(checkpoint.settings(ADDED_TOKENS, optional=True).values), {_END}
    named = [value for key, value in settings.values.items() if key.endswith("_token")]
    if isinstance(others := settings.values.get("additional_special_tokens"), list):
        named += others
    texts = (each.get("content") if isinstance(each, dict) else each for each in named)
    special |= {text for text in texts if isinstance(text, str)}
    entries = settings.section("added_tokens_decoder")
    for number in entries.values:
        entry = entries.section(number)
        for key in ("lstrip", "rstrip", "single_word"):
            entry.require(key, False)
        if not (number.isdecimal() and len(number) < 10):
            raise settings.invalid("added_tokens_decoder", "an object whose keys are token ids")
        added[entry.text("content")] = int(number)
        if entry.flag("special", False):
            special.add(entry.text("content"))
    return added, special
