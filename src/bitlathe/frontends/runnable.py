"""A traced graph, compiled, with the checks of its accesses."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitlathe.analysis.bounds_checks import Check
from bitlathe.backends.compiled import Compiled, compile_graph
from bitlathe.frontends.placement import Placement
from bitlathe.frontends.repeats import Served
from bitlathe.frontends.trace import Trace
from bitlathe.frontends.weight import Weight
from bitlathe.graph.pipeline import Lowering
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


@dataclass(frozen=True, slots=True)
class Runnable:
    compiled: Compiled
    checks: Sequence[Check]
    constants: Collection[Buffer] = ()  # Arguments that it was given when it was prepared.

    @staticmethod
    def of(trace: Trace, name: str, target: Cpu | Gpu) -> "Runnable":
        arrays = trace.captured_arrays
        compiled = compile_graph(trace.graph, name, target, Lowering(arrays, folds_scales=False))
        compiled.prepare(arrays, thread_count(None))
        return Runnable(compiled, trace.checks, arrays)

    def run(self, place: Placement, arguments: Mapping[Buffer, Any], sizes: Mapping[Expr, int]) -> Served | None:
        """Run, and raise if an access was out of bounds. Returns the call if it has no checks, so may be repeated."""
        decoders = self.compiled.weights
        flags = {check.flag: np.zeros((), np.int32) for check in self.checks}
        arrays = {
            buffer: value
            for buffer, value in arguments.items()
            if not (isinstance(value, Weight) or buffer in self.constants)
        }
        weights = {decoders[buffer]: value for buffer, value in arguments.items() if buffer in decoders}
        given = place.run(self.compiled.program, arrays | flags, weights, sizes=sizes)
        for check in self.checks:
            if flags[check.flag] > 0:
                raise check.error()
        return None if self.checks else Served(place, self.compiled.program, given)
