"""Drafting by lookup: what followed the latest longest match of a text's end."""

import sys
from collections.abc import Iterable
from typing import Final, NamedTuple

LONGEST_MATCH: Final = 64  # A longer one predicts no better.


class Lookup(NamedTuple):
    """A text, with the latest longest match of its end. A token is one character, so Python's own search serves."""

    text: str
    end: int  # Of the match, and so the place of the token that followed it.
    length: int  # Zero if the last token is new.

    @staticmethod
    def of(text: str) -> "Lookup":
        """Each search goes on from the last one's place, so together they make one pass."""
        end, length = len(text) - 1, 0
        while length < LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        return Lookup(text, end, length)

    @property
    def token(self) -> int | None:
        return ord(self.text[self.end]) if self.length else None

    def extended(self, tokens: Iterable[int]) -> "Lookup":
        """With more tokens. While they follow the match, no other can become longer."""
        added = as_text(tokens)
        text = self.text + added
        if self.length and text.startswith(added, self.end):
            return Lookup(text, self.end + len(added), min(self.length + len(added), LONGEST_MATCH))
        return Lookup.of(text)


def as_text(tokens: Iterable[int]) -> str:
    """An id beyond Unicode's range wraps, which can only spoil a guess."""
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])
