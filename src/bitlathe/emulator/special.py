"""The special registers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TypeAlias

from bitlathe.emulator.types import WARP, Array


@dataclass(frozen=True, slots=True)
class Position:
    """Where a block's threads are in a launch. Each tuple has x, y and z."""

    threads: Array
    block: tuple[int, ...]
    index: tuple[int, ...]
    grid: tuple[int, ...]
    dynamic_shared_bytes: int


_Special: TypeAlias = Callable[[Position], Array | int]


def _along(axis: int) -> dict[str, _Special]:
    name = "xyz"[axis]
    return {
        f"%tid.{name}": lambda p: p.threads // (1, p.block[0], p.block[0] * p.block[1])[axis] % p.block[axis],
        f"%ntid.{name}": lambda p: p.block[axis],
        f"%ctaid.{name}": lambda p: p.index[axis],
        f"%nctaid.{name}": lambda p: p.grid[axis],
    }


SPECIAL_REGISTERS: Final[dict[str, _Special]] = {
    **_along(0),
    **_along(1),
    **_along(2),
    "%laneid": lambda p: p.threads % WARP,
    "%warpid": lambda p: p.threads // WARP,
    "%lanemask_eq": lambda p: 1 << p.threads % WARP,
    "%lanemask_lt": lambda p: (1 << p.threads % WARP) - 1,
    "%lanemask_le": lambda p: (2 << p.threads % WARP) - 1,
    "%lanemask_ge": lambda p: -(1 << p.threads % WARP),
    "%lanemask_gt": lambda p: -(2 << p.threads % WARP),
    "%dynamic_smem_size": lambda p: p.dynamic_shared_bytes,
    "WARP_SZ": lambda p: WARP,
}
