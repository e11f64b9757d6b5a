"""The engine's limits on memory and on the size of a batch."""

from dataclasses import dataclass
from numbers import Integral
from typing import Final

from bitlathe.errors import BitlatheError, DeviceMemoryError
from bitlathe.targets.cores import usable_memory

FEWER_BITS: Final = "Give its weights fewer bits, as with --weights int4_g128, or free some of the GPU's memory."
_USUAL_CACHE_BYTES: Final = 1 << 30
_MOST_OF_A_GPU: Final = 0.9  # The rest is for kernels, graphs and what the driver's allocator wastes.


@dataclass(frozen=True, slots=True)
class Limits:
    """The KV cache's bytes, and a step's tokens and sequences. None stands for what suits the model and the machine."""

    cache_bytes: int | None = None
    step_tokens: int | None = None
    sequences: int = 64  # In one step.

    def __post_init__(self) -> None:
        if self.cache_bytes is not None and not isinstance(self.cache_bytes, Integral):
            raise BitlatheError(f"cache_bytes is {self.cache_bytes!r:.40}. Use a whole number, such as 2**30.")

    def pages(self, page_bytes: int, context_pages: int, room: int | None = None) -> int:
        """The KV cache's pages. On a GPU, `room` is the free memory that the weights and the largest step leave.

        By default they hold a whole context, if that takes at most half of the host's memory or nine tenths of the
        room. They take at least 1 GiB of the host's, or half of the room.
        """
        if room is None:
            least, most = _USUAL_CACHE_BYTES, usable_memory() // 2
        else:
            least, most = max(room // 2, page_bytes), int(_MOST_OF_A_GPU * room)
        if room is not None and most < page_bytes:
            raise DeviceMemoryError(f"the model leaves no room on the GPU for a KV cache. {FEWER_BITS}")
        usual = min(max(context_pages * page_bytes, least), most)
        allowed = usual if self.cache_bytes is None else int(self.cache_bytes)
        if allowed < page_bytes:
            raise BitlatheError(f"a KV cache of {allowed} bytes is too small: one page takes {page_bytes}. Allow more.")
        pages = min(allowed // page_bytes, self.sequences * context_pages)
        if room is not None and pages * page_bytes > room:
            raise DeviceMemoryError(
                f"the KV cache would take {pages * page_bytes:,} bytes, but the model leaves {room:,} on the GPU. "
                "Lower cache_bytes (--cache-bytes), or leave it out."
            )
        return pages


DEFAULT_LIMITS: Final = Limits()
