"""The predicted time of a model's step, in the bytes that memory could deliver meanwhile. Nothing is timed."""

from collections import Counter
from functools import cache
from typing import Final

from bitlathe.formats.format import F32, Format
from bitlathe.llm.network import Network
from bitlathe.schedule.policy import overlapped

_OVERHEAD_BYTES: Final = 8e6  # Python's part of a step, and the threads' barriers.
_MANY_ROWS: Final = 64


class StepCost:
    def __init__(self, net: Network) -> None:
        self._backend, self._attended = net.backend, Counter(net.attended)
        self._nbytes = Counter[tuple[Format, float]]()  # By format, and by the share of rows that a matrix takes.
        routed = {each: stack.choices / len(stack.members) for stack in net.stacks.values() for each in stack.members}
        for matrix, share in (dict.fromkeys((*net.inputs, *net.rearranged), 1.0) | routed).items():
            assert matrix.format
            self._nbytes[matrix.format, share] += matrix.format.nbytes(*matrix.extents)
        self.of_rows = cache(self._of_rows)
        self._per_product = 4 / _MANY_ROWS / net.backend.streaming_share(F32, _MANY_ROWS)

    def _of_rows(self, rows: int) -> float:
        """The time of all but attention. Each row is taken to choose its experts at random."""
        total = _OVERHEAD_BYTES
        for (format, share), nbytes in self._nbytes.items():
            touched = 1 - (1 - share) ** rows
            total += nbytes * touched * overlapped(1, 1 / self._backend.streaming_share(format, rows * share / touched))
        return total

    def of_attention(self, length: int) -> tuple[float, float]:
        """For a sequence of this length: reading its cache, and the arithmetic of each of its rows."""
        reading = arithmetic = 0.0
        for layer, count in self._attended.items():
            positions = count * min(length, layer.window or length)
            reading += positions * layer.nbytes
            arithmetic += positions * layer.products * self._per_product
        return reading, arithmetic
