"""A compiled graph, on any back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Self, TypeAlias

from bitlathe.formats.codec import Array
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.runtime.device import DeviceArray, Stream
from bitlathe.runtime.sizes import NO_SIZES

Arrays: TypeAlias = Mapping[Buffer, Array | DeviceArray]
# Makes a call again, with other addresses, threads and stream. False if the program has forgotten it, and did nothing.
Replay: TypeAlias = Callable[[Iterable[int], int, Stream], bool]


class Program(ABC):
    """Runs a plan's kernels in order, and owns the memory between them."""

    @abstractmethod
    def fork(self) -> Self:
        """The same kernels, to which other arrays can be bound."""

    @abstractmethod
    def takes(self, buffer: Buffer) -> bool:
        """Whether any kernel has the buffer as an argument."""

    @abstractmethod
    def bind(self, arrays: Arrays) -> None:
        """Give some buffers, such as weights, their arrays for all later calls."""

    @abstractmethod
    def reserve(
        self, state: Sequence[Buffer], huge_pages: bool = False, sizes: Mapping[Expr, int] = NO_SIZES
    ) -> Arrays:
        """Give some buffers zeroed memory of their own for all later calls."""

    @abstractmethod
    def __call__(
        self, arrays: Arrays, threads: int = 1, stream: Stream = 0, sizes: Mapping[Expr, int] = NO_SIZES
    ) -> None:
        """Run with an array for every input and output that is not bound. `sizes` has any that no shape gives."""

    def prepared(self, arrays: Arrays, threads: int) -> Callable[[], None]:
        """A call that may be repeated for as long as the caller keeps the arrays."""
        return partial(self, arrays, threads)

    @abstractmethod
    def replay(self, arrays: Arrays, count: int, is_indirect: bool) -> Replay | None:
        """What repeats the call just made, with other addresses for the first `count` arrays. None if nothing can.

        It checks nothing, and keeps no array alive. If it `is_indirect`, it takes the addresses of NumPy's objects.
        """

    def free_bytes(self) -> int | None:
        """The free memory of its device, or None if its arrays lie in the host's."""
        return None

    @abstractmethod
    def temporary_bytes(self, sizes: Mapping[Expr, int]) -> int:
        """The memory between its kernels. Any other symbolic size is taken at 1."""
