"""Task mappings, as their users see them."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import drawing
from bitlathe.frontends.kernels.ranges import Tasks
from bitlathe.ir import layout as algebra
from bitlathe.ir.layout import Axis


@dataclass(frozen=True, slots=True, repr=False)
class Layout:
    """Which worker takes which element of a tile, and in what order. Make one with `repeat` and `spatial`."""

    _layout: algebra.Layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def workers(self) -> int:
        return self._layout.extent(Axis.THREAD)

    def repeat(self, *shape: int) -> "Layout":
        return self * repeat(*shape)

    def spatial(self, *shape: int) -> "Layout":
        return self * spatial(*shape)

    def __mul__(self, inner: "Layout") -> "Layout":
        """The layout in which each element of this one becomes a whole tile of `inner`."""
        if len(self.shape) != len(unwrapped(inner).shape):
            raise KernelError(f"layouts of {self.shape} and {inner.shape} do not compose. Give them as many axes.")
        return Layout(self._layout * inner._layout)

    def on(self, worker: Any) -> Any:
        """The elements that a worker takes: a list of them, or in a kernel a loop over them. Each is a tuple."""
        if not isinstance(worker, Integral):
            return Tasks(self._layout, worker)
        steps = range(self._layout.extent(Axis.STEP) if 0 <= int(worker) < self.workers else 0)
        return [self._layout.coordinates({Axis.THREAD: int(worker), Axis.STEP: step}) for step in steps]

    def __repr__(self) -> str:
        return drawing.spelled(self._layout)

    def __str__(self) -> str:
        return drawing.as_text(self._layout)

    def _repr_html_(self) -> str:
        return drawing.as_html(self._layout)

    def __rich__(self) -> Any:
        return drawing.in_colour(self._layout)


def repeat(*shape: int) -> Layout:
    """One worker takes all of a tile, in row-major order."""
    return Layout(algebra.repeat(*_extents(shape)))


def spatial(*shape: int) -> Layout:
    """Each element of a tile goes to a worker of its own, in row-major order."""
    return Layout(algebra.spatial(*_extents(shape), axis=Axis.THREAD))


def unwrapped(layout: Any) -> algebra.Layout:
    if not isinstance(layout, Layout):
        raise KernelError(f"a {type(layout).__name__} is no layout. Make one with lang.repeat and lang.spatial.")
    return layout._layout


def _extents(shape: tuple[Any, ...]) -> list[int]:
    if not shape or not all(isinstance(extent, Integral) and int(extent) > 0 for extent in shape):
        raise KernelError(f"a layout cannot have the extents {shape}. Give positive constants, one for each axis.")
    return [*map(int, shape)]
