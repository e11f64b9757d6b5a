"""The back end for GPUs."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

from bitlathe.analysis.access_patterns import Sizes
from bitlathe.analysis.findings import KernelFindings
from bitlathe.backends.gpu.activations import allocate_for_warps, derive_warp_layout
from bitlathe.backends.gpu.dot.weights import decode_factors
from bitlathe.backends.gpu.encode import encoding_steps
from bitlathe.backends.gpu.findings import findings_of, launches_at
from bitlathe.backends.gpu.program import GpuProgram, device_of
from bitlathe.backends.gpu.recipes import packing_for, streaming_share
from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.packing import Packing
from bitlathe.errors import TargetError
from bitlathe.formats.format import BF16, F16, Format, Shape
from bitlathe.formats.names import parse_format
from bitlathe.graph.backend import Backend
from bitlathe.graph.fusion.contractions import Match, match_contraction
from bitlathe.graph.fusion.find_attention import find_attention
from bitlathe.graph.fusion.side_by_side import put_side_by_side
from bitlathe.graph.fusion.split_reductions import RESULTS_PER_UNIT, WORTH_SHARING, result_count, term_count
from bitlathe.graph.graph import Graph
from bitlathe.graph.groups import Encode, Group, Grouped, SideBySide
from bitlathe.graph.loop import LoopEdge
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.pack_weights import Packer, laid_out, with_converted
from bitlathe.graph.plan import Plan
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Const, Expr, Intrinsic, Load, Reduce
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Block, Kernel
from bitlathe.ir.types import DType, f32, u32
from bitlathe.ir.walk import applied, variables
from bitlathe.progress import Progress
from bitlathe.runtime.device import Device
from bitlathe.runtime.program import Program
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.ptx import inline

_STEP_ROWS: Final = 2048  # Of a model, in one call. More would only take more memory.
_DENSE_PAGE: Final = 64  # The most positions in a step of attention over arrays.
_HALF_NORMALS: Final = 2**-14, 65504


@dataclass(frozen=True)
class GpuBackend(Backend):
    gpu: Gpu

    keeps_sum_order = False
    transposes_keys = False
    task_elements = 1  # A team of threads takes each row.
    private_elements = 1  # Every thread of the team has it in a register.
    quantised_activations = float_activations = BF16  # It has f32's range, so nothing overflows.
    spelling = "ptx"

    @property
    def target(self) -> Gpu:
        return self.gpu

    @property
    def units(self) -> int:
        return self.gpu.multiprocessors

    @property
    def page_size(self) -> int:
        """Each thread of a warp takes one position."""
        return self.gpu.warp

    @property
    def description(self) -> str:
        return f"{self.units} multiprocessors, taken to run at {self.gpu.gigahertz:g} GHz"

    def legalize(self, graph: Graph) -> Graph:
        """The template reads converted activations only as a run of rows, along one loop.

        So a grouped product's rows are gathered as they are converted, and a convolution does without them.
        """
        if any(isinstance(operation, LoopEdge) for operation in graph.operations):
            raise TargetError("recurrent layers are implemented only for CPUs. Leave out the target.")
        conversions = {op.output: op for op in graph.computes if op.output.format}
        g = Graph([], set(graph.temporaries))

        def exact(load: Load) -> Expr:
            return conversions[load.buffer].at(*load.indices)[1] if load.buffer in conversions else load

        def legal(operation: Operation) -> Operation:
            found = None if conversions.keys().isdisjoint(operation.reads) else match_contraction(operation, graph)
            if not found or self.accept(found):
                return operation
            if not found.runs or (x := found.converted) is None:
                return operation.with_loads(exact)
            loops = found.rows + found.depth
            assert x.buffer.format
            rows = g.compute("gathered", loops.extents, lambda *at: applied(exact(x), loops.variables, at))
            return replace(found, x=nn.convert(g, rows, x.buffer.format)[loops.variables]).rebuilt()

        for operation in graph.operations:
            g.operations.append(legal(operation))
        return g

    def fuse(self, graph: Graph) -> Graph:
        return find_attention(graph, _DENSE_PAGE)

    def pack_layer(self, packer: Packer, layer: Match) -> Compute:
        if not layer.columns.variables or not (layer.is_linear or packer.weights):
            return laid_out(layer, packer.stages).rebuilt()
        packed = packer.with_weight(layer, layer)
        if not layer.is_linear:
            return packed.rebuilt()
        converted = with_converted(packer.g, layer, packer.activations)
        assert isinstance(packed.w, Load) and converted and isinstance(converted.x, Load)
        y = nn.linear(packer.g, converted.x.buffer, packed.w.buffer)
        return replace(layer.definition, value=y[converted.x.indices[0], packed.w.indices[0]])

    @property
    def section_lanes(self) -> int:
        """A thread holds the sums of so many neighbouring rows of the weight."""
        return self.gpu.fma.weights.layout.fragment.shape[0]

    def accept(self, product: Match) -> Match | None:
        """Sums are in f32, and only rows may be symbolic. A weight stays packed only beside a run of converted rows."""
        if product.x.dtype != f32 or not (product.batch + product.columns + product.depth).is_static:
            return None
        if (x := product.converted) is None:
            return replace(product, weight=None)
        first_row = simplify(product.fixed(x.indices[0] - product.rows.position))
        is_run = variables(first_row).isdisjoint((product.rows + product.depth).variables)
        is_aligned = product.first_strip(self.gpu.fma.rows) is not None
        return product if is_run and is_aligned and len(product.depth.variables) == 1 else None

    def should_split(self, reduction: Reduce, definition: Compute) -> bool:
        most = RESULTS_PER_UNIT * self.units if isinstance(reduction.extent, Const) else 1
        return result_count(definition) <= most and term_count(reduction) >= WORTH_SHARING

    def should_fuse_rows(self, rows: Expr, length: int, reduces: bool) -> bool:
        """A team for each row pays only for a reduction."""
        return reduces

    def finish(self, grouped: Grouped, runs_once: bool) -> Grouped:
        return grouped if runs_once else put_side_by_side(grouped)

    def packing(self, shape: Shape, format: Format) -> Packing:
        return packing_for(shape, format, self.gpu)

    def streaming_share(self, format: Format, rows: float = 1) -> float:
        return streaming_share(format, self.gpu, rows)

    def activation_layout(
        self, packing: Packing, format: Format, was_narrow: DType | None, columns: int | None
    ) -> ActivationLayout:
        """16-bit floats stay as they are."""
        return derive_warp_layout(packing, parse_format(str(was_narrow)) if was_narrow else format, self.gpu)

    def allocate(self, matrix: Buffer, layout: ActivationLayout) -> Activations:
        return allocate_for_warps(matrix, layout)

    @property
    def encoding_steps(self) -> Callable[[Encode], Sequence[Compute]]:
        return partial(encoding_steps, gpu=self.gpu)

    def decode_tiles(self, body: Block, decoder_of: Callable[[Buffer], Decoder]) -> Block:
        return decode_factors(body, decoder_of, self.gpu)

    def for_weights(self, peaks: Iterable[tuple[float, float]]) -> Backend:
        """f16's tensor cores round each weight to f16, so they are left out if a row lies beyond its range."""
        if all(least >= _HALF_NORMALS[0] and greatest <= _HALF_NORMALS[1] for least, greatest in peaks):
            return self
        others = (each for each in self.gpu.instructions if each.inputs != F16.element)
        return GpuBackend(replace(self.gpu, instructions=tuple(others)))

    def spelled(self, instruction: Intrinsic, text: str) -> Callable[..., Expr]:
        def in_registers(dtype: DType) -> DType:
            if dtype.nbytes % 4 or dtype.bits == 1 or (dtype.is_float and dtype.bits == 64):
                raise TargetError(
                    f"{instruction.name} has an operand of {dtype}. For PTX, make each fill registers of 32 bits."
                )
            return dtype if dtype.bits >= 32 else u32.vector(dtype.nbytes // 4)

        *words, word = map(in_registers, (*instruction.operands, instruction.result))
        call = inline(re.sub(r"\{(\w+)\}", r"#\1", " ".join(text.split())), *words, result=word)
        return lambda *vectors: call(*map(Expr.bitcast, vectors, words)).bitcast(instruction.result)

    def kernels(self, group: Group, sizes: Sizes) -> list[Kernel]:
        return [launch.kernel for launch in launches_at(group, sizes, self.gpu)]

    def findings(self, group: Group, calls: int, sizes: Sizes) -> list[KernelFindings]:
        if not isinstance(group, SideBySide):
            return [findings_of(group, calls, sizes, self.gpu)]
        shared = {"launches": f"{len(launches_at(group, sizes, self.gpu))}, for {group.name}"}
        return [replace(findings_of(member, calls, sizes, self.gpu), choices=shared) for member in group.members]

    def program(self, plan: Plan, progress: Progress) -> Program:
        """Its kernels are compiled as the sizes of calls come to need them."""
        return GpuProgram(plan, self.gpu)

    @property
    def device(self) -> Device:
        return device_of(self.gpu)

    def rows_per_call(self, products: int, row_bytes: float, weight_bytes: int) -> int:
        return _STEP_ROWS
