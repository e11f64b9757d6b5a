"""What the scheduler knows of a request: its tokens, and how many of them are in the cache."""

import hashlib
from abc import ABC, abstractmethod
from array import array
from typing import Final

from bitlathe.llm.blocks import Prefix

# A later prompt is likely to part from this one so many tokens before its end: where a chat template opens the reply,
# which it may write otherwise in the next turn, and where the question on a document starts.
_LIKELY_TAILS: Final = (16, 256)


class Sequence(ABC):
    """A request's tokens. They are only appended, so their cache blocks can be recomputed at any time."""

    def __init__(self, tokens: list[int], shares_prefix: bool) -> None:
        self.tokens, self.shares_prefix = list(tokens), shares_prefix
        self.branches = {len(tokens) - tail for tail in _LIKELY_TAILS}  # Positions from which others may go on.
        self.computed = 0  # The positions that are in its blocks.
        self.reused: int | None = None  # How many of them it found there, when it was first admitted.
        self.is_cancelled = False  # Any thread may set this. The next step frees its blocks.
        self.is_long = False  # It has outgrown LongRoPE's short frequencies.
        self._prefixes: list[Prefix] = []

    def become_long(self) -> None:
        """Its keys will differ from those of a short sequence with the same tokens, so its prefixes get new names."""
        self.is_long, self._prefixes = True, []

    def prefixes(self, page_size: int) -> list[Prefix]:
        """For each full page of its tokens, the name of the prefix that ends with that page."""
        known = self._prefixes
        for end in range((len(known) + 1) * page_size, len(self.tokens) + 1, page_size):
            page = array("q", self.tokens[end - page_size : end]).tobytes()
            before = known[-1] if known else b"\0" if self.is_long else b""
            known.append(hashlib.sha256(before + page).digest())
        return known

    @property
    @abstractmethod
    def wanted(self) -> int:
        """The first position whose outputs this sequence still needs."""

    @property
    @abstractmethod
    def is_complete(self) -> bool: ...

    @property
    def is_over(self) -> bool:
        return self.is_cancelled or self.is_complete
