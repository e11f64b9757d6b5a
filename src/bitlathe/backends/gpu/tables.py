"""A plan's launches at the sizes of one call, as the table that a device takes.

Steps that run one group at the same sizes, as a model's layers do, are solved once and share their words. Where each
argument lies in the table depends only on the kernels' parameters, so new sizes seldom change it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Final

import numpy as np
from numpy.typing import NDArray

from bitlathe.backends.gpu.launch import MOST_BLOCKS, PARTIALS, TICKETS, Launch
from bitlathe.backends.gpu.launches import launches_of
from bitlathe.codegen.emit_gpu import grid_loops
from bitlathe.errors import ShapeError
from bitlathe.graph.groups import Group
from bitlathe.graph.plan import Plan
from bitlathe.ir.expr import Buffer, Expr, round_up, static
from bitlathe.ir.stmt import Kernel, Parameter
from bitlathe.runtime.device import FIRST_ARGUMENT, Device, LaunchTable
from bitlathe.runtime.memory import allocate
from bitlathe.runtime.sizes import evaluate
from bitlathe.targets.ptx import TENSOR_MAP_BYTES

_MAP_WORDS: Final = TENSOR_MAP_BYTES // 8


@dataclass(frozen=True, slots=True)
class Solved:
    """One of a group's launches, with the value of every size that it knows."""

    group: int  # Its number among the plan's distinct ones.
    launch: Launch
    sizes: Mapping[Expr, int]


@dataclass(slots=True)
class TensorMap:
    """Words of a table that describe the matrix whose address is at `source`."""

    words: NDArray[np.int64]
    source: int
    element_bytes: int
    shape: tuple[int, int]
    box_rows: int
    address: int | None = None  # The one that it was last encoded for.


@dataclass(frozen=True, slots=True)
class _Arrangement:
    """A table's words are the arrays' addresses, then each solved launch's shape and sizes, and then tensor maps."""

    places: NDArray[np.intp]
    maps: dict[tuple[int, Buffer, int], int]  # By a solved launch, its parameter and its matrix's place: the map's.
    length: int


class Tables:
    def __init__(self, plan: Plan, device: Device) -> None:
        """The first words are the addresses of the plan's regions, in order. `place_of` gives any array's."""
        self._device, self._arrangements = device, dict[object, _Arrangement]()
        self.place_of = {buffer: place for place, region in enumerate(plan.regions) for buffer in region}
        self._groups: list[tuple[Group, dict[Expr, Expr]]] = []  # Each with what stands for its sizes.
        self._steps: list[tuple[int, dict[Parameter, Buffer]]] = []  # A group's number, and what stands for its arrays.
        numbers: dict[object, int] = {}
        for step in (step for wave in plan.waves for step in wave):
            group, parameters = plan.groups[step.digest]
            given = dict(zip(parameters, step.parameters, strict=True))
            sizes: dict[Expr, Expr] = {p: a for p, a in given.items() if isinstance(p, Expr) and isinstance(a, Expr)}
            if (key := (step.digest, *sizes.values())) not in numbers:
                numbers[key] = len(self._groups)
                self._groups.append((group, sizes))
            self._steps.append((numbers[key], {p: a for p, a in given.items() if isinstance(a, Buffer)}))
        self.taken = dict.fromkeys(b for _, arrays in self._steps for b in arrays.values() if b not in self.place_of)
        others = (*self.taken, PARTIALS, TICKETS)
        self.place_of |= {buffer: place for place, buffer in enumerate(others, len(plan.regions))}
        self.address_count = len(plan.regions) + len(others)

    def solve(self, sizes: Mapping[Expr, int]) -> list[Solved]:
        solved = []
        for number, (group, symbols) in enumerate(self._groups):
            own = {parameter: sizes[symbol] for parameter, symbol in symbols.items()}
            for launch in launches_of(group, partial(evaluate, sizes=own), self._device.gpu):
                solved.append(Solved(number, launch, {**own, **launch.sizes}))
        return solved

    def table(self, solved: list[Solved], addresses: NDArray[np.int64]) -> tuple[LaunchTable, list[TensorMap]]:
        """The table, whose first words are these `addresses`, and its tensor maps, which are yet to be encoded."""
        functions, scalars = set(), list[int]()
        for each in solved:
            kernel, sizes = each.launch.kernel, each.sizes
            grid, threads, symbols = _signature(kernel)
            if (blocks := evaluate(grid, sizes)) >= MOST_BLOCKS:
                raise ShapeError(
                    f"a kernel would need {blocks:,} blocks, too many for one launch. Take the rows in parts."
                )
            functions.add(function := self._device.function(kernel))
            scalars += function.handle, blocks, threads, function.shared_bytes
            scalars += [sizes.get(symbol, 0) for symbol in symbols]

        key = tuple((each.group, each.launch.kernel.parameters, *_matrices(each.launch)) for each in solved)
        if (arrangement := self._arrangements.get(key)) is None:
            arrangement = self._arrangements[key] = self._arranged(solved)
        words = allocate((arrangement.length,), np.int64)
        words[: len(addresses)], words[len(addresses) :][: len(scalars)] = addresses, scalars
        maps = []
        for (number, parameter, source), place in arrangement.maps.items():
            boxes, sizes = solved[number].launch.tensor_maps[parameter], solved[number].sizes
            rows, columns = (evaluate(extent, sizes) for extent in boxes.matrix.shape)
            own = words[place : place + _MAP_WORDS]
            maps.append(TensorMap(own, source, boxes.matrix.dtype.nbytes, (rows, columns), boxes.rows))
        return LaunchTable(words, arrangement.places, functions), maps

    def _arranged(self, solved: list[Solved]) -> _Arrangement:
        starts, end = defaultdict[int, dict[int, int]](dict), self.address_count
        for number, each in enumerate(solved):
            starts[each.group][number] = end
            end += FIRST_ARGUMENT + len(_signature(each.launch.kernel)[2])
        first_map, maps = round_up(end, _MAP_WORDS), dict[tuple[int, Buffer, int], int]()

        def row(number: int, start: int, arrays: Mapping[Parameter, Buffer]) -> list[int]:
            launch, scalars = solved[number].launch, iter(range(start, end))
            places, rest = [next(scalars) for _ in range(FIRST_ARGUMENT)], list[int]()
            for parameter in launch.kernel.parameters:
                if not isinstance(parameter, Buffer):
                    places.append(next(scalars))
                elif boxes := launch.tensor_maps.get(parameter):
                    source = self.place_of[arrays[boxes.matrix]]
                    places.append(maps.setdefault((number, parameter, source), first_map + len(maps) * _MAP_WORDS))
                    rest += range(places[-1] + 1, places[-1] + _MAP_WORDS)
                else:
                    places.append(self.place_of[arrays.get(parameter, parameter)])
            return places + rest

        rows = [row(number, start, arrays) for group, arrays in self._steps for number, start in starts[group].items()]
        width = max(map(len, rows), default=FIRST_ARGUMENT)
        places = np.array([each + each[:1] * (width - len(each)) for each in rows], np.intp).reshape(-1, width)
        return _Arrangement(places, maps, first_map + len(maps) * _MAP_WORDS)


@lru_cache(maxsize=1024)
def _signature(kernel: Kernel) -> tuple[Expr, int, list[Expr]]:
    """A kernel's number of blocks, its threads in each, and the sizes among its parameters."""
    blocks, threads = grid_loops(kernel)
    return blocks.extent, static(threads.extent), [each for each in kernel.parameters if not isinstance(each, Buffer)]


def _matrices(launch: Launch) -> list[Buffer]:
    return [boxes.matrix for boxes in launch.tensor_maps.values()]
