"""The pools of cache that sequences share, and the table of blocks that a running sequence holds in each.

Layers that remember as much share a pool: pages for all positions, pages for a sliding window, or recurrent states.
"""

import math
from abc import ABC, abstractmethod
from typing import Final

from bitlathe.llm.blocks import Blocks, Prefix
from bitlathe.llm.sequences import Sequence

ZERO_STATE: Final = -1  # It is no block of its pool, and is never written.


class Table(ABC):
    """The blocks of one pool that a running sequence holds."""

    held: list[int]

    def grow(self) -> bool:
        """Take the blocks without which the sequence cannot go on, or else return False."""
        return True

    @abstractmethod
    def reserve(self, end: int) -> int:
        """Take any free blocks that a step up to `end` can use, and return how far the step may go."""

    @abstractmethod
    def advance(self, start: int) -> None:
        """After a step from `start`, remember what other sequences can use, and release what this one cannot."""


class Pool(Blocks, ABC):
    def __init__(self, total: int, page_size: int) -> None:
        super().__init__(total)
        self.page_size = page_size

    @property
    def longest(self) -> int | None:
        """The most positions that a sequence can have, if there is a limit."""
        return None

    @abstractmethod
    def first_needed(self, position: int) -> int:
        """The number of the first page whose block a token at this position reads."""

    @abstractmethod
    def fresh_needed(self, start: int, length: int) -> int:
        """The new blocks that a sequence of `length` tokens is admitted with, if it reuses `start` of them."""

    @abstractmethod
    def table(self, sequence: Sequence, held: list[int]) -> Table: ...

    def resumes(self, prefixes: list[Prefix], pages: int) -> bool:
        """Whether it has all that a sequence needs to go on after so many pages."""
        return all(prefixes[page] in self.remembered for page in reversed(self._reused(pages)))

    def request(self, sequence: Sequence, pages: int) -> tuple[list[int], int]:
        """The shared blocks, and the number of fresh ones, with which a sequence goes on after so many pages."""
        shared = [self.remembered[sequence.prefixes(self.page_size)[page]] for page in self._reused(pages)]
        return shared, self.fresh_needed(pages * self.page_size, len(sequence.tokens))

    def _reused(self, pages: int) -> range:
        return range(self.first_needed(pages * self.page_size), pages)


def pages_of_window(window: int, page_size: int) -> int:
    """The most pages that one token's window touches."""
    return math.ceil((window - 1) / page_size) + 1


class PagePool(Pool):
    """Keys and values, a page of positions to a block. With a `window`, a sequence gives up those behind it."""

    def __init__(self, total: int, page_size: int, window: int | None = None) -> None:
        super().__init__(total, page_size)
        self.window = window

    @property
    def longest(self) -> int | None:
        slides = self.window and self.total >= pages_of_window(self.window, self.page_size)
        return None if slides else self.total * self.page_size

    def first_needed(self, position: int) -> int:
        return max(position + 1 - self.window, 0) // self.page_size if self.window else 0

    def fresh_needed(self, start: int, length: int) -> int:
        return self.last_needed(start, length) - start // self.page_size

    def last_needed(self, start: int, length: int) -> int:
        """The page after those that a sequence must hold: all its tokens', or as many as a window can touch."""
        pages = math.ceil(length / self.page_size)
        if not self.window:
            return pages
        return min(pages, self.first_needed(start) + pages_of_window(self.window, self.page_size))

    def table(self, sequence: Sequence, held: list[int]) -> "PageTable":
        return PageTable(self, sequence, held)


class PageTable(Table):
    def __init__(self, pool: PagePool, sequence: Sequence, held: list[int]) -> None:
        self.pool, self.sequence, self.held = pool, sequence, held
        self.first = pool.first_needed(sequence.computed)  # The number of the page in `held[0]`.

    def grow(self) -> bool:
        pages = self.pool.last_needed(self.sequence.computed, len(self.sequence.tokens))
        return self._extend(pages) >= pages

    def reserve(self, end: int) -> int:
        return min(end, self._extend(math.ceil(end / self.pool.page_size)) * self.pool.page_size)

    def advance(self, start: int) -> None:
        pool, sequence, size = self.pool, self.sequence, self.pool.page_size
        for page in range(start // size, sequence.computed // size) if sequence.shares_prefix else ():
            pool.remember(sequence.prefixes(size)[page], self.held[page - self.first])
        if behind := pool.first_needed(sequence.computed) - self.first:
            pool.release(self.held[:behind])
            self.held, self.first = self.held[behind:], self.first + behind

    def _extend(self, pages: int) -> int:
        """Take free blocks for up to so many pages, and return how many the table then reaches."""
        if (lacking := pages - self.first - len(self.held)) > 0:
            self.held += self.pool.take([], min(lacking, self.pool.free))
        return self.first + len(self.held)


class StatePool(Pool):
    """The recurrent layers' state at one position, in each block. A remembered one is a snapshot at a page's end."""

    def first_needed(self, position: int) -> int:
        return max(position // self.page_size - 1, 0)

    def fresh_needed(self, start: int, length: int) -> int:
        return 1

    def table(self, sequence: Sequence, held: list[int]) -> "StateTable":
        return StateTable(self, sequence, held)


class StateTable(Table):
    """A step reads the state from `source`, and updates it in the last block held.

    Keeping a state costs no copy: the step leaves it in that block, and goes on in a fresh one. It is kept before each
    token of a draft, which may be rejected. If a block is free, it is also kept as a snapshot for other sequences,
    before each of the sequence's branches and before its end.
    """

    def __init__(self, pool: StatePool, sequence: Sequence, held: list[int]) -> None:
        self.pool, self.sequence, self.held = pool, sequence, held
        self.source = held[0] if sequence.computed else ZERO_STATE
        self._kept: dict[int, int] = {}  # The blocks of the states that the coming step keeps, by position in order.
        self._latest: Prefix | None = None  # Of the last snapshot that is at no branch. The next replaces it.

    def targets(self, end: int) -> list[int]:
        """The block that gets the state after each token of the coming step."""
        blocks: list[int] = []
        for position, block in (*self._kept.items(), (end, self.held[-1])):
            blocks += [block] * (position - self.sequence.computed - len(blocks))
        return blocks

    def reserve(self, end: int) -> int:
        pool, sequence, size, known = self.pool, self.sequence, self.pool.page_size, len(self.sequence.tokens)
        if sequence.shares_prefix and end // size > sequence.computed // size:
            for position in sorted(self._page_ends(*sequence.branches, known)):
                if sequence.computed < position <= end and pool.free and self._prefix(position) not in pool.remembered:
                    self._keep(position)
        for position in range(known, end):
            is_safe = position in self._kept or (position == sequence.computed and self.source != self.held[-1])
            if not (is_safe or pool.free):
                return position
            if not is_safe:
                self._keep(position)
        if sequence.shares_prefix and end > known and end % size == 0 and pool.free:
            self._keep(end)
        return end

    def advance(self, start: int) -> None:
        pool, sequence, size = self.pool, self.sequence, self.pool.page_size
        for position, block in self._kept.items():
            if sequence.shares_prefix and start < position <= sequence.computed and position % size == 0:
                pool.remember(self._prefix(position), block)
                if position not in self._page_ends(*sequence.branches):
                    if self._latest:
                        pool.forget(self._latest)
                    self._latest = self._prefix(position)
        if sequence.computed > start:
            self.source = self._kept.get(sequence.computed, self.held[-1])
        kept = [self.source, self.held[-1]] if pool.is_shared(self.source) else [self.source]
        pool.release([block for block in self.held if block not in kept])
        self.held, self._kept = kept, {}

    def _keep(self, position: int) -> None:
        self._kept[position] = self.held[-1]
        self.held += self.pool.take([], 1)

    def _page_ends(self, *positions: int) -> set[int]:
        return {position - position % self.pool.page_size for position in positions}

    def _prefix(self, position: int) -> Prefix:
        return self.sequence.prefixes(self.pool.page_size)[position // self.pool.page_size - 1]
