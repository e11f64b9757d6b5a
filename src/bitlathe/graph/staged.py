"""A graph in two stages: what depends on its constants alone, and the rest."""

from collections.abc import Collection, Mapping

from bitlathe.formats.codec import Array
from bitlathe.formats.format import Format
from bitlathe.graph.compile import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.runtime.device import DeviceArray, Stream
from bitlathe.runtime.gpu_program import GpuProgram
from bitlathe.runtime.program import Program
from bitlathe.runtime.sizes import NO_SIZES
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


class Staged:
    def __init__(self, program: Program | GpuProgram) -> None:
        self._program = program
        self._constants: dict[Buffer, Array | DeviceArray] = {}

    def prepare(self, arrays: Mapping[Buffer, Array | DeviceArray], threads: int = 1, stream: Stream = 0) -> None:
        """Take an array for each constant, for all later calls. Those may go on reading some of them."""
        self._constants = dict(arrays)

    def __call__(
        self,
        arrays: Mapping[Buffer, Array | DeviceArray],
        threads: int,
        stream: Stream = 0,
        sizes: Mapping[Expr, int] = NO_SIZES,
    ) -> None:
        """Run with an array for every other input and output. `sizes` has any that no array's shape gives."""
        if isinstance(self._program, GpuProgram):
            self._program({**self._constants, **arrays}, threads, stream, sizes)
        else:
            self._program({**self._constants, **arrays}, threads, sizes)  # type: ignore[dict-item]


def compile_staged(
    graph: Graph,
    constants: Collection[Buffer],
    name: str,
    target: Cpu | Gpu,
    weights: Format | None = None,
    activations: Format | None = None,
) -> Staged:
    return Staged(compile_graph(graph, name, target).program)
