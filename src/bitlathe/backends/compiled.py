"""A graph compiled in two stages: the early one depends on its constants alone, and the late one runs at each call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

from bitlathe.backends.preparation import Preparation, taken_by
from bitlathe.backends.registry import backend_for
from bitlathe.backends.shared_constants import Origin, Shared, claim
from bitlathe.decode.decoder import Decoder
from bitlathe.graph.graph import Graph
from bitlathe.graph.passes.constants import is_static
from bitlathe.graph.pipeline import PLAIN, Lowering, lower
from bitlathe.graph.plan_cache import cached_plan
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.progress import Progress, silent
from bitlathe.runtime.device import Stream
from bitlathe.runtime.program import Arrays, Program
from bitlathe.runtime.sizes import NO_SIZES
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


def compile_graph(
    graph: Graph, name: str, target: Cpu | Gpu, given: Lowering = PLAIN, progress: Progress = silent
) -> "Compiled":
    """Unless `given.constants` is None, `prepare` the result with their arrays before calling it."""
    backend = backend_for(target)
    plan = (cached_plan if given.is_cached and not backend.device else lower)(graph, backend, given, name)
    decoders = {weight: decoder for weight, decoder in plan.weights.items() if weight not in plan.stages.weights}
    unfolded = cache(
        partial(
            compile_graph, graph, name, target, replace(given, decoders=decoders, folds_scales=False, is_cached=False)
        )
    )
    compiled = Compiled(backend.program(plan, progress), decoders, early := Preparation(plan, backend), unfolded)
    if early.results and given.constants is None:  # They are made from indices alone, as a mask is.
        compiled.prepare({})
    return compiled


@dataclass(slots=True)
class Compiled:
    program: Program  # The late stage.
    weights: Mapping[Buffer, Decoder]  # The graph's packed inputs, whose planes count as constants.
    _early: Preparation
    _unfolded: Callable[[], "Compiled"]  # The same graph, with no scales folded into its weights.
    _prepared: Mapping[Buffer, Shared] = field(default_factory=dict)  # Keeps them available to other graphs.
    _unbound: Arrays = field(default_factory=dict)  # The constants whose shapes are symbolic.
    _token: object = field(default_factory=object)  # Identifies its constants if the caller gives no origins.

    def fork(self) -> "Compiled":
        """The same code, for another set of constants."""
        return Compiled(self.program.fork(), self.weights, self._early, self._unfolded)

    def prepare(
        self, arrays: Arrays, threads: int = 1, stream: Stream = 0, origins: Mapping[Buffer, Origin] | None = None
    ) -> None:
        """Take an array for each constant, for all later calls. Those may go on reading some of them.

        What is prepared from constants whose `origins` are given is shared with every graph that prepares the same.
        """
        origins = origins or {buffer: Origin((self._token, buffer), object()) for buffer in arrays}
        self._prepared = results = claim(self.program, self._early.derivations, origins)
        given = {buffer: array for buffer, array in arrays.items() if is_static(buffer)}
        self._unbound = {buffer: array for buffer, array in arrays.items() if buffer not in given}
        constants = given | {buffer: shared.array for buffer, shared in results.items()}
        if not self._early.fill(constants, threads, stream):
            other = self._unfolded()
            self._early, self.program = other._early, other.program.fork()
            self.prepare(arrays, threads, stream, origins)
            return
        for weight in self._early.quantized:
            codes = weight.decoder.planes[0]
            versions = [origins[source].version for source in self._early.derivations[codes].sources]
            if results[codes].versions != versions:
                weight.fill(constants, threads, stream)
                results[codes].versions = versions
        self.program.bind(taken_by(self.program, given))

    def __call__(self, arrays: Arrays, threads: int, stream: Stream = 0, sizes: Mapping[Expr, int] = NO_SIZES) -> None:
        """Run with an array for every other input and output. `sizes` has any that no array's shape gives."""
        self.program({**self._unbound, **arrays}, threads, stream, sizes)
