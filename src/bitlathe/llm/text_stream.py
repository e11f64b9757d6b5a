"""Incremental detokenisation."""

from collections.abc import Sequence

from bitlathe.llm.tokenizer import INVALID, Tokenizer


class TextStream:
    """The text of tokens as they come, never splitting a character."""

    def __init__(self, tokenizer: Tokenizer, is_midway: bool = False) -> None:
        """With `is_midway`, the text continues another, and keeps the leading space that some tokenizers drop."""
        self._decode, self._is_special = tokenizer.decode, tokenizer.is_special
        # The last piece's tokens. They decide such things as the next one's leading space.
        self._shown = tokenizer.encode("a") if is_midway else []
        self._pending: list[int] = []

    def add(self, tokens: Sequence[int], is_last: bool = False) -> str:
        # Special tokens have no text. Left pending, a run of them would be decoded again for each one.
        self._pending += (token for token in tokens if not self._is_special(token))
        before, after = self._decode(self._shown), self._decode(self._shown + self._pending)
        # With byte fallback, one invalid byte spoils the whole run of bytes that it is in, shown or not.
        piece = after.removeprefix(before) if after.startswith(before) else self._decode(self._pending)
        if not is_last and (not piece or piece.endswith(INVALID)):
            return ""
        self._shown, self._pending = self._pending, []
        return piece
