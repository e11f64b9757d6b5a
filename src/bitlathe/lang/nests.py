"""What the generators of schedules share: a procedure's nests as the solver sees them, and tiles as steps."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from bitlathe.analysis.access_patterns import accesses_of, nominal
from bitlathe.analysis.accesses import Scope, statements
from bitlathe.analysis.nest import Nest
from bitlathe.errors import ScheduleError
from bitlathe.ir.expr import Expr, Var
from bitlathe.ir.stmt import Allocate, Block, For, If, LoopKind, Store
from bitlathe.ir.walk import loads, walk
from bitlathe.lang.primitives import Scheduled, kernel_of


@dataclass(frozen=True, slots=True)
class LoopNest:
    """A store, with the loops around it."""

    store: Store
    loops: dict[Var, Expr]

    @staticmethod
    def of(block: Block) -> "LoopNest | None":
        """The nest of the store that runs most often, the last if several tie. None unless all its loops are serial."""
        found = [LoopNest(s, dict(scope.loops)) for s, scope, _ in statements(block, Scope()) if isinstance(s, Store)]
        hottest = max(reversed(found), key=lambda each: math.prod(map(nominal, each.loops.values())), default=None)
        plain = {node.var for node in walk(*block) if isinstance(node, For) and node.kind is LoopKind.SERIAL}
        return hottest if hottest and hottest.loops and plain.issuperset(hottest.loops) else None

    @property
    def names(self) -> list[str]:
        return [var.name for var in self.loops]

    def nest(self) -> Nest:
        """The nest as the solver sees it. A symbolic extent is taken at a usual size."""
        places = [place for place in loads(self.store) if place.indices]
        accesses = accesses_of([*self.loops], places, self.store.place, exact=False)
        extents = (max(int(nominal(extent)), 1) for extent in self.loops.values())
        return Nest(tuple(self.names), tuple(extents), tuple(dict.fromkeys(accesses)))


def isolated(p: Scheduled, hottest_of: Callable[[Scheduled], LoopNest | None]) -> tuple[Scheduled, LoopNest]:
    """Fission the loops around the store that `hottest_of` picks until they hold nothing else, and return its nest."""
    while True:
        if (hottest := hottest_of(p)) is None:
            raise ScheduleError(
                f"{kernel_of(p).name} has no plain loops to tile. Start from a procedure with no schedule."
            )
        outermost = next(iter(hottest.loops))
        body: Block = tuple(
            node for node in walk(*kernel_of(p).body) if isinstance(node, For) and node.var is outermost
        )
        while len(body) == 1 and isinstance(layer := body[0], For | If):
            body = layer.body if isinstance(layer, For) else layer.then
        if len(body) < 2:
            return p, hottest
        if allocation := next((stmt for stmt in body if isinstance(stmt, Allocate)), None):
            p = p.lift(allocation.buffer.name, outermost.name, expand=True)
        else:
            before = next(position for position, stmt in enumerate(body) if hottest.store in walk(stmt))
            p = p.fission(outermost.name, after=max(before, 1))


def tiled(
    p: Scheduled, loops: dict[str, int], cuts: Sequence[tuple[str, int]]
) -> tuple[Scheduled, list[str | None], list[str]]:
    """Split loops by `cuts`, each a loop and a side. Also returns each cut's loop, if any, and the loops inside."""
    sides, made = dict(loops), list[str | None]()
    for name, side in cuts:
        if side >= sides[name]:
            made.append(None)
            continue
        made.append(name if side == 1 else unused(p, f"{name}o"))
        p = p if side == 1 else p.split(name, side, names=(unused(p, f"{name}o"), name))
        sides[name] = side
    return p, made, [name for name in loops if name not in made]


def unused(p: Scheduled, name: str) -> str:
    return name if name not in p.loops else unused(p, f"{name}o")


def attempted(p: Scheduled, step: Callable[[Scheduled], Scheduled]) -> Scheduled:
    with suppress(ScheduleError):
        return step(p)
    return p
