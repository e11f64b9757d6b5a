"""What the names in a kernel stand for. One that changes in a loop or a branch of the kernel's becomes a variable."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels.snapshots import Namespace
from bitlathe.frontends.kernels.tile import Tile, as_item
from bitlathe.frontends.kernels.values import (
    Item,
    Values,
    assign,
    broadcast_shape,
    common_type,
    fresh,
    is_settled,
    settled,
)
from bitlathe.frontends.kernels.writer import Point, writer
from bitlathe.ir.layout import Layout
from bitlathe.ir.types import DType


@dataclass(frozen=True, slots=True)
class Room:
    """The type, shape and layout of a variable."""

    dtype: DType
    shape: Point
    layout: Layout | None

    @staticmethod
    def for_all(*items: Item) -> "Room | None":
        """The least room that holds each of the items, or None if their shapes do not broadcast."""
        blocks = [item for item in items if isinstance(item, Values)]
        dtype = common_type(*items)
        try:
            shape = broadcast_shape(*(block.shape for block in blocks))
        except KernelError:
            return None
        return Room(dtype, shape, next((x.layout for x in blocks if x.layout and x.shape == shape), None))


class Outgrown(BaseException):
    """Raised when a variable cannot hold a value. The statement that declared it is read again, with this room."""

    def __init__(self, name: str, room: Room | None) -> None:
        self.name, self.room = name, room


class Names:
    def __init__(self) -> None:
        self.bound = Namespace()  # The globals of every expression, so that its lambdas see them too.
        self.variables: dict[str, Values] = {}  # Of the loops and branches that are open.
        self.lost: set[str] = set()

    def bind(self, name: str, value: Any) -> None:
        if (variable := self.variables.get(name)) is None:
            self.bound[name] = held(value, name)
            return
        item = holdable(value)
        room = None if item is None else Room.for_all(variable, item)
        if item is None or room != Room.for_all(variable):
            raise Outgrown(name, room)
        assign(variable, item)

    def declare(self, name: str, room: Room) -> None:
        variable = fresh(name, room.dtype, room.shape, layout=room.layout)
        assign(variable, as_item(self.bound.get(name, 0)))
        self.variables[name] = variable
        self.refresh()

    def refresh(self) -> None:
        """Bind each variable's name to what the variable holds at this point of the kernel."""
        self.bound |= {name: Tile(replace(each, place=None, is_view=False)) for name, each in self.variables.items()}

    def forget(self, name: str) -> None:
        self.bound.pop(name, None)
        self.lost.add(name)


def holdable(value: Any) -> Item | None:
    """A Python value as the number or block that a variable would hold. None for a view, or any other object."""
    item = as_item(value) if isinstance(value, Tile | bool | int | float | np.number | np.bool_) else None
    return None if isinstance(item, Values) and item.is_view else item


def held(value: Any, name: str) -> Any:
    """The value, with copies in the place of tiles that a later store could change."""
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [held(item, name) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else getattr(value, "_make", tuple)(items)
    # These change in place, for their other names to see. One from outside an open loop or branch may not change.
    if type(value) in (list, dict) and not any(watch.before.reaches(value) for watch in writer().watches):
        for key in range(len(value)) if type(value) is list else value:
            value[key] = held(value[key], name)
    item = holdable(value)
    return Tile(settled(item, name)) if isinstance(item, Values) and not is_settled(item) else value
