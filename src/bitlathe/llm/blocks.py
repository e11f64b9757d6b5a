"""The block manager of one pool of cache: reference counts, prefix caching and LRU eviction."""

from collections import Counter, OrderedDict
from typing import TypeAlias

Prefix: TypeAlias = bytes  # The SHA-256 digest that names some first pages of a sequence's tokens.


class Blocks:
    """Allocates a pool's blocks. A remembered one is immutable, so sequences share it, and it stays until evicted."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.clear()

    def clear(self) -> None:
        self.remembered: dict[Prefix, int] = {}
        self._prefixes: dict[int, Prefix] = {}  # The inverse of `remembered`.
        self._holders = Counter[int]()
        self._untouched = 0  # No block from this one on was ever used, so their memory is not resident.
        self._blank: list[int] = []
        self._idle = OrderedDict[int, None]()  # Free, and worth keeping. The first is the next to be evicted.

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    def is_shared(self, block: int) -> bool:
        """Whether another sequence holds it or may come to, so that it must not be written."""
        return block in self._prefixes or self._holders[block] > 1

    def has_room(self, shared: list[int], fresh: int) -> bool:
        return fresh + sum(block in self._idle for block in shared) <= self.free

    def take(self, shared: list[int], fresh: int) -> list[int]:
        """Hold the `shared` blocks and some fresh ones. There must be room for them."""
        for block in shared:
            self._idle.pop(block, None)
        taken = shared + [self._fresh() for _ in range(fresh)]
        self._holders.update(taken)
        return taken

    def remember(self, prefix: Prefix, block: int) -> None:
        """Enter the block that ends a prefix in the prefix cache. If an equal one is there already, that one stays."""
        if self.remembered.setdefault(prefix, block) == block:
            self._prefixes[block] = prefix

    def forget(self, prefix: Prefix) -> None:
        """Take a block out of the prefix cache, so that it is reused before any is evicted."""
        if (block := self.remembered.pop(prefix, None)) is not None:
            del self._prefixes[block]
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # A block is of no use without those before it, so it is evicted before them.
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._prefixes:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _fresh(self) -> int:
        if not self._blank and self._untouched < self.total:
            self._untouched += 1
            return self._untouched - 1
        if not self._blank:
            self.forget(self._prefixes[next(iter(self._idle))])
        return self._blank.pop()
