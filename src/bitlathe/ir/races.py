"""The interpreter's race detector: which iteration of a parallel loop has touched each element."""

from typing import Final

import numpy as np

from bitlathe.errors import InvalidIRError
from bitlathe.formats.codec import Array
from bitlathe.ir.expr import Buffer, Load
from bitlathe.ir.printer import show
from bitlathe.ir.stmt import For
from bitlathe.ir.walk import allocated, written

_NONE: Final = -1


class Races:
    def __init__(self, loop: For) -> None:
        self.iteration = 0
        self._name = loop.var.name
        self._shared = set(written(loop)).difference(allocated(loop))
        self._first: dict[tuple[Buffer, bool], Array] = {}  # The earliest iteration to write each element, or read it.

    def record(self, place: Load, shape: tuple[int, ...], where: tuple[Array, ...], is_write: bool) -> None:
        if place.buffer not in self._shared:
            return
        for wrote in (True, False) if is_write else (True,):
            earlier = self._earliest(place.buffer, wrote, shape)[where].ravel().tolist()
            if others := [iteration for iteration in earlier if iteration not in (_NONE, self.iteration)]:
                raise InvalidIRError(
                    f"{show(place)} is {'written' if is_write else 'read'} at {self._name}={self.iteration} and "
                    f"{'written' if wrote else 'read'} at {self._name}={others[0]}, which run side by side"
                )
        earliest = self._earliest(place.buffer, is_write, shape)
        earliest[where] = np.where(earliest[where] == _NONE, self.iteration, earliest[where])

    def _earliest(self, buffer: Buffer, is_write: bool, shape: tuple[int, ...]) -> Array:
        if (buffer, is_write) not in self._first:
            self._first[buffer, is_write] = np.full(shape, _NONE)
        return self._first[buffer, is_write]
