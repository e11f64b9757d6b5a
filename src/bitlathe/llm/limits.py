"""The engine's limits on memory and on the size of a batch."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Final

from bitlathe.errors import BitlatheError, DeviceMemoryError
from bitlathe.targets.cores import usable_memory

FEWER_BITS: Final = "Give its weights fewer bits, as with --weights int4_g128, or free some of the GPU's memory."
_USUAL_CACHE_BYTES: Final = 1 << 30
_MOST_OF_A_GPU: Final = 0.9  # The rest is for kernels, graphs and what the driver's allocator wastes.


@dataclass(frozen=True, slots=True)
class Demand:
    """The blocks that one sequence takes from a pool of cache."""

    nbytes: int  # Of a block.
    least: int  # To run at all.
    needed: int  # For a whole context.
    useful: int  # At most.


@dataclass(frozen=True, slots=True)
class Limits:
    """The KV cache's bytes, and a step's tokens and sequences. None stands for what suits the model and the machine."""

    cache_bytes: int | None = None
    step_tokens: int | None = None
    sequences: int = 64  # In one step.

    def __post_init__(self) -> None:
        if self.cache_bytes is not None and not isinstance(self.cache_bytes, Integral):
            raise BitlatheError(f"cache_bytes is {self.cache_bytes!r:.40}. Use a whole number, such as 2**30.")

    def blocks(self, demands: Sequence[Demand], room: int | None = None) -> list[int]:
        """The blocks of each pool of cache. On a GPU, `room` is the memory that the weights and the largest step leave.

        The first pool remembers most. If there is a second, that gets a third of the bytes, or what one sequence needs.
        """
        smallest, parts = sum(each.least * each.nbytes for each in demands), len(demands) + 1
        allowed = self._bytes(sum(each.needed * each.nbytes for each in demands) * parts // 2, smallest, room)

        def counts(pages: int) -> list[int]:
            shares = (
                max(min(pages, d.needed), d.least + (allowed - smallest) // parts // d.nbytes) for d in demands[1:]
            )
            return [min(n, self.sequences * each.useful) for n, each in zip((pages, *shares), demands, strict=True)]

        def nbytes(pages: int) -> int:
            return sum(count * each.nbytes for count, each in zip(counts(pages), demands, strict=True))

        choices = range(demands[0].least, self.sequences * demands[0].useful + 1)
        pages = choices[bisect_right(choices, allowed, key=nbytes) - 1]
        if room is not None and nbytes(pages) > room:
            raise DeviceMemoryError(
                f"the KV cache would take {nbytes(pages):,} bytes, but the model leaves {room:,} on the GPU. "
                "Lower cache_bytes (--cache-bytes), or leave it out."
            )
        return counts(pages)

    def _bytes(self, whole_context: int, smallest: int, room: int | None) -> int:
        """By default a whole context's, up to half of the host's memory or nine tenths of the room.

        The default is at least 1 GiB of the host's, or half of the room.
        """
        if room is None:
            least, most = _USUAL_CACHE_BYTES, usable_memory() // 2
        else:
            least, most = max(room // 2, smallest), int(_MOST_OF_A_GPU * room)
        if room is not None and most < smallest:
            raise DeviceMemoryError(f"the model leaves no room on the GPU for a KV cache. {FEWER_BITS}")
        allowed = min(max(whole_context, least), most) if self.cache_bytes is None else int(self.cache_bytes)
        if allowed < smallest:
            raise BitlatheError(
                f"a KV cache of {allowed} bytes is too small: a sequence of one page takes {smallest}. Allow more."
            )
        return allowed


DEFAULT_LIMITS: Final = Limits()
