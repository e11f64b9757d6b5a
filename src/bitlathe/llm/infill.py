"""The prompt with which a model fills in the middle of a text."""

from typing import Final

from bitlathe.errors import BitlatheError
from bitlathe.llm.tokenizer import Prompt, Tokenizer

_PREFIX, _SUFFIX = range(2)
# Each is a row of special tokens, and of the places of the two texts.
_LAYOUTS: Final[tuple[tuple[str | int, ...], ...]] = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, Granite 4 and CodeGemma.
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # Granite 3.
    ("<\uff5cfim\u2581begin\uff5c>", _PREFIX, "<\uff5cfim\u2581hole\uff5c>", _SUFFIX, "<\uff5cfim\u2581end\uff5c>"),
    ("\u2581<PRE>", _PREFIX, "\u2581<SUF>", _SUFFIX, "\u2581<MID>"),  # Code Llama.
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral.
)
_ENDS: Final = ("<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|file_separator|>", "<|endoftext|>", "\u2581<EOT>")


def infill_prompt(tokenizer: Tokenizer, prefix: object, suffix: object) -> Prompt:
    """Both texts stay text, whatever tokens they spell."""
    if not (isinstance(prefix, str) and isinstance(suffix, str)):
        raise BitlatheError("a suffix goes with a prompt of text, and is text itself. Pass two strings.")
    (start, before), (_, after) = map(tokenizer.encode_document, (prefix, suffix))
    for layout in _LAYOUTS:
        parts = [[tokenizer.token_id(each)] if isinstance(each, str) else (before, after)[each] for each in layout]
        tokens = [token for part in parts for token in part if token is not None]
        if len(tokens) == sum(map(len, parts)):
            ends = (tokenizer.token_id(text) for text in (*_ENDS, *layout) if isinstance(text, str))
            return Prompt([*start, *tokens], ends=(token for token in ends if token is not None))
    raise BitlatheError(
        "this model has no tokens for filling in the middle. Leave the suffix out, or use a code model."
    )
