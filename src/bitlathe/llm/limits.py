"""The engine's limits on memory and on the size of a batch."""

from dataclasses import dataclass
from numbers import Integral
from typing import Final

from bitlathe.errors import BitlatheError
from bitlathe.targets.cores import usable_memory

_USUAL_CACHE_BYTES: Final = 1 << 30


@dataclass(frozen=True, slots=True)
class Limits:
    """The KV cache's bytes, and a step's tokens and sequences. None stands for what suits the model and the machine."""

    cache_bytes: int | None = None
    step_tokens: int | None = None
    sequences: int = 64  # In one step.

    def __post_init__(self) -> None:
        if self.cache_bytes is not None and not isinstance(self.cache_bytes, Integral):
            raise BitlatheError(f"cache_bytes is {self.cache_bytes!r:.40}. Use a whole number, such as 2**30.")

    def pages(self, page_bytes: int, context_pages: int) -> int:
        """The KV cache's pages. By default, a whole context and at least 1 GiB, but at most half the usable memory."""
        usual = min(max(context_pages * page_bytes, _USUAL_CACHE_BYTES), usable_memory() // 2)
        allowed = usual if self.cache_bytes is None else int(self.cache_bytes)
        if allowed < page_bytes:
            raise BitlatheError(f"a KV cache of {allowed} bytes is too small: one page takes {page_bytes}. Allow more.")
        return min(allowed // page_bytes, self.sequences * context_pages)


DEFAULT_LIMITS: Final = Limits()
