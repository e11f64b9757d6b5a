"""What the scheduler knows of a request: its tokens, and how many of them are in the cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass


class Sequence(ABC):
    """A request's tokens and cache blocks. Tokens are only appended, so the blocks can be recomputed at any time."""

    def __init__(self, tokens: list[int], shares_prefix: bool) -> None:
        self.tokens, self.shares_prefix = list(tokens), shares_prefix
        self.blocks: list[int] = []  # Empty while it waits.
        self.computed = 0  # The positions whose keys and values are in its blocks.
        self.reused: int | None = None  # How many of them it found there, when it was first admitted.
        self.is_cancelled = False  # Any thread may set this. The next step frees its blocks.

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


@dataclass(frozen=True, slots=True)
class Chunk:
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    picked: int  # How many of the last ones' outputs are wanted.
