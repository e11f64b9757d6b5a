"""Everything that is not a template: its plain loops, rewritten by rule with the scheduling primitives."""

from contextlib import suppress
from dataclasses import dataclass

from bitlathe.dsl.compute import Compute, loop_nest
from bitlathe.dsl.schedule import parallel, reorder, split, vectorize
from bitlathe.errors import ScheduleError
from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Buffer, Const, Expr, Reduce, Size, Var, iota
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.walk import loads, substitute, variables, walk
from bitlathe.kernels.nests import (
    Sizes,
    Summary,
    accesses_of,
    at_sizes,
    gathers,
    needed_once,
    operations,
    vector_cycles,
)
from bitlathe.solver.nest import Nest
from bitlathe.solver.policy import SAMPLED_ROWS, Candidates
from bitlathe.solver.rules import Body, RuleSchedule, rule_candidates, solve_rule
from bitlathe.targets.cpu import Cpu


@dataclass(frozen=True, slots=True)
class _Vectorized:
    kernel: Kernel
    axes: list[Var]  # Its independent loops.
    spread: dict[Var, int]  # The loop in the lanes, if any could be, and their number.
    body: Body


@dataclass(frozen=True, slots=True)
class ByRule(Composite):
    definition: Compute

    @property
    def name(self) -> str:
        return self.definition.output.name

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.definition.output,)

    def build(self, cpu: Cpu) -> Kernel:
        vectorized = self._vectorized(cpu)
        if not vectorized.axes:
            return vectorized.kernel
        schedule, others = self._schedule(vectorized, cpu), list(vectorized.axes)
        kernel, tasks, steps = split(vectorized.kernel, others.pop(schedule.loop), schedule.steps)
        order = (tasks, *others, steps) if schedule.is_blocked else (tasks, steps, *others)
        return parallel(reorder(kernel, *order), tasks)

    def summary(self, sizes: Sizes, cpu: Cpu) -> Summary:
        vectorized, nest = self._vectorized(cpu), self.nest(sizes)
        tiles = {"registers": {var.name: lanes for var, lanes in vectorized.spread.items()}}
        chosen, choices = Candidates(nest, (), (), nest.iterations * vectorized.body.cycles), {}
        if vectorized.axes:
            s = self._schedule(vectorized, cpu)
            chosen = rule_candidates(nest, vectorized.body, s.loop, s.steps, s.is_blocked)
            tiles["task"] = {nest.loops[s.loop]: min(s.steps * vectorized.body.units[s.loop], nest.extents[s.loop])}
            choices["order"] = (
                f"tasks ({nest.loops[s.loop]}), then {', '.join(nest.loops[c.axis[0]] for c in chosen.inner_cuts)}"
            )
        scattered = gathers(*self._spread(vectorized.spread))
        reading = f"{scattered} of its accesses go lane by lane" if scattered else "read a vector at a time"
        work = nest.iterations * (operations(self.definition.value) + self.definition.reduces)
        decoder = reading if vectorized.spread else "not vectorised"
        return Summary("rule", cpu.fma, decoder, tiles, chosen, self.nest(sizes, exact=True), work, choices)

    def nest(self, sizes: Sizes, exact: bool = False) -> Nest:
        loops, definition = self._loops(), self.definition
        places = loads(definition.place, definition.value)
        accesses = tuple(dict.fromkeys(accesses_of([*loops], places, definition.place, exact)))
        term = definition.value
        while isinstance(term, Reduce):
            term = term.body
        if exact and any(isinstance(node, Reduce) for node in walk(term)):  # Then its loops are no perfect nest.
            accesses = needed_once(accesses)
        return Nest(tuple(var.name for var in loops), tuple(at_sizes(e, sizes) for e in loops.values()), accesses)

    def _loops(self) -> dict[Var, Expr]:
        reductions = (node for node in walk(self.definition.value) if isinstance(node, Reduce))
        axes = dict(zip(self.definition.axes, self.definition.shape, strict=True))
        return axes | {reduction.axis: reduction.extent for reduction in reductions}

    def _spread(self, lanes: dict[Var, int]) -> tuple[Expr, Expr]:
        vectors = {var: var * count + iota(count) for var, count in lanes.items()}
        return substitute((self.definition.place, self.definition.value), vectors)

    def _vectorized(self, cpu: Cpu) -> _Vectorized:
        """The loop that walks memory most nearly in order goes in the lanes.

        That may reorder a sum, so it is decided from the accesses alone, and never from a predicted time.
        """
        plain, axes, loops = loop_nest(self.definition, "rule"), list(self.definition.axes), self._loops()

        def cost(var: Var) -> tuple[bool, int]:
            # A symbolic extent is often 1, as a batch is when decoding, and would leave the other lanes idle.
            is_short = not isinstance(loops[var], Const) or bounds(loops[var]).high <= 1
            return is_short, gathers(*self._spread({var: cpu.lanes}))

        for var in sorted([*reversed(axes), *(var for var in loops if var not in axes)], key=cost):
            # Each trip of a reduction ends by folding its lanes, so it takes as many vectors as an addition has cycles.
            most = cpu.lanes if var in axes else cpu.lanes * cpu.fma.latency
            lanes = 1 << max(int(min(bounds(loops[var]).high, most)) - 1, 1).bit_length()
            with suppress(ScheduleError):  # Then the next best loop is tried.
                kernel, outer, inner = split(plain, var, lanes)
                order = [outer if axis is var else axis for axis in axes]
                kernel = vectorize(reorder(kernel, *order, inner) if var in axes else kernel, inner)
                cycles = vector_cycles(cpu, *self._spread({var: cpu.lanes})) / min(lanes, cpu.lanes)
                body = Body(tuple(lanes if axis is var else 1 for axis in axes), cycles)
                return _Vectorized(kernel, order, {var: lanes}, body)
        return _Vectorized(plain, axes, {}, Body((1,) * len(axes), vector_cycles(cpu, *self._spread({}))))

    def _schedule(self, vectorized: _Vectorized, cpu: Cpu) -> RuleSchedule:
        symbols = [var.name for var in variables(*self._loops().values()) if isinstance(var, Size)]
        samples = [self.nest(dict.fromkeys(symbols, rows)) for rows in SAMPLED_ROWS[: None if symbols else 1]]
        return solve_rule(samples, vectorized.body, cpu)
