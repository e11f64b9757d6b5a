"""The KV cache's block manager: reference counts, prefix caching and LRU eviction."""

from collections import Counter, OrderedDict
from itertools import count
from typing import Final, TypeAlias

# The name of the prefix before a block, and the block's own tokens. A name is never given twice, and keys are compared
# in full, so neither equal hashes nor a block that was recycled can make two prefixes seem the same.
_Key: TypeAlias = tuple[int, tuple[int, ...]]
_EMPTY_PREFIX: Final = 0


class Blocks:
    """Allocates the cache's blocks. A full one is immutable, so sequences share it, and it stays until evicted."""

    def __init__(self, total: int, size: int) -> None:
        self.total, self.size = total, size
        self._holders = Counter[int]()
        self._untouched = 0  # No block from this one on was ever used, so their memory is not resident.
        self._blank: list[int] = []
        self._idle = OrderedDict[int, None]()  # Free, and worth keeping. The first is the next to be evicted.
        self._remembered: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}
        self._names: dict[int, int] = {}  # Of the prefix that each full block ends.
        self._new_names = count(_EMPTY_PREFIX + 1)

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    def needed(self, positions: int) -> int:
        return -(-positions // self.size)

    def find(self, tokens: list[int], limit: int) -> list[int]:
        """The blocks of the longest remembered prefix that has at most `limit` tokens."""
        found: list[int] = []
        while len(found) < limit // self.size:
            if (block := self._remembered.get(self._key(tokens, found, len(found)))) is None:
                break
            found.append(block)
        return found

    def take(self, shared: list[int], fresh: int) -> list[int] | None:
        """Hold the `shared` blocks and some fresh ones, or nothing if there is no room for all."""
        if fresh + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        taken = shared + [self._fresh() for _ in range(fresh)]
        self._holders.update(taken)
        return taken

    def remember(self, tokens: list[int], blocks: list[int], index: int) -> None:
        """Enter the full `blocks[index]` in the prefix cache. If an equal block is there already, that one stays."""
        key, block = self._key(tokens, blocks, index), blocks[index]
        if (twin := self._remembered.setdefault(key, block)) == block:
            self._keys[block], self._names[block] = key, next(self._new_names)
        else:
            self._names[block] = self._names[twin]

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # A block is of no use without those before it, so it is evicted before them.
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _key(self, tokens: list[int], blocks: list[int], index: int) -> _Key:
        before = self._names[blocks[index - 1]] if index else _EMPTY_PREFIX
        return before, tuple(tokens[index * self.size : (index + 1) * self.size])

    def _fresh(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._untouched < self.total:
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._idle.popitem(last=False)
        del self._remembered[self._keys.pop(block)]
        return block
