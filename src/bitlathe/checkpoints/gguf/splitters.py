"""How byte-level BPE cuts text into words. A GGUF file only names the rule, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True, slots=True)
class Splitter:
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    prefers_whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # Unless the file says.


_GPT2: Final = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD: Final = r"[^\r\n\p{L}\p{N}]?"
_SPACES: Final = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER: Final = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER: Final = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN: Final = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


def _gpt4(digits: int) -> str:
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


_FAMILIES: Final = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): Splitter((_gpt4(3),), prefers_whole_words=True, adds_bos=True),
    ("tekken", "pixtral"): Splitter((_TEKKEN,), prefers_whole_words=True, adds_bos=True),
    ("dbrx", "smaug-bpe"): Splitter((_gpt4(3),)),
    ("qwen2", "deepseek-r1-qwen", "stablelm2"): Splitter((_gpt4(1),)),
    ("gpt-2", "phi-2", "mpt", "olmo"): Splitter((_GPT2,)),
    ("smollm", "starcoder", "refact", "command-r"): Splitter((r"\p{N}", _GPT2)),
    ("deepseek-coder",): Splitter(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
    ),
}
SPLITTERS: Final = {name: splitter for names, splitter in _FAMILIES.items() for name in names}
