"""How byte-level BPE cuts text into words. A GGUF file only names the rule, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True, slots=True)
class Splitter:
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    prefers_whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # Unless the file says.


GENERIC: Final = "default"  # For a file that does not name its rule.

_GPT2: Final = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION: Final = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD: Final = r"[^\r\n\p{L}\p{N}]?"
_SPACES: Final = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER: Final = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER: Final = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CJK: Final = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# DeepSeek LLM lists the letters that have a case, less those of some scripts and of mathematics.
_CASED: Final = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c6-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua78f-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)
_DEEPSEEK_V3: Final = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _gpt4(digits: int, letters: str = r"\p{L}") -> str:
    words = rf"{_CONTRACTION}|{_LEAD}[{letters}]+"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _o200k(digits: int, ending: str = "") -> str:
    """Unlike GPT-4's rule, it cuts a word before a capital."""
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FAMILIES: Final = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"): Splitter(
        (_gpt4(3),), prefers_whole_words=True, adds_bos=True
    ),
    ("tekken", "pixtral"): Splitter((_o200k(1),), prefers_whole_words=True, adds_bos=True),
    ("gpt-4o", "llama4", "kanana2"): Splitter((_o200k(3, f"{_CONTRACTION}?"),)),
    ("dbrx", "smaug-bpe"): Splitter((_gpt4(3),)),
    ("glm4",): Splitter((_gpt4(3),), prefers_whole_words=True),
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "kormo"): Splitter((_gpt4(1),)),
    ("qwen35",): Splitter((_gpt4(1, r"\p{L}\p{M}"),)),
    ("gpt-2", "phi-2", "mpt", "olmo", "granite-docling", "gigachat", "mellum", "trillion"): Splitter((_GPT2,)),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): Splitter((r"\p{N}", _GPT2)),
    ("falcon",): Splitter((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    (GENERIC,): Splitter((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    ("deepseek-coder",): Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    ("deepseek-llm",): Splitter(
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _CJK,
            r"\p{N}+",
        )
    ),
    ("deepseek-v3",): Splitter((r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)),
}
SPLITTERS: Final = {name: splitter for names, splitter in _FAMILIES.items() for name in names}
