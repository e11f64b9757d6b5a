"""The back end for CPUs."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

from bitlathe.analysis.access_patterns import Sizes, gathers, is_computed
from bitlathe.analysis.findings import KernelFindings
from bitlathe.backends.cpu.activations import allocate_activations, derive_layout
from bitlathe.backends.cpu.attention.segments import with_attention_kernels
from bitlathe.backends.cpu.cost import peak_operations
from bitlathe.backends.cpu.findings import findings_of
from bitlathe.backends.cpu.gemm.dots import use_dots
from bitlathe.backends.cpu.passes.any_sizes import for_any_sizes
from bitlathe.backends.cpu.passes.needless_copies import skip_needless_copies
from bitlathe.backends.cpu.passes.share_tiles import share_tiles
from bitlathe.backends.cpu.passes.unfrozen import choose_layouts_around
from bitlathe.backends.cpu.passes.wide_bytes import widen_bytes
from bitlathe.backends.cpu.passes.winograd import use_winograd
from bitlathe.backends.cpu.program import CpuProgram
from bitlathe.backends.cpu.recipes import derive_recipe, packing_for, streaming_share
from bitlathe.backends.cpu.table import Launch
from bitlathe.backends.cpu.templates import build_kernel
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.pipeline import llvm_module
from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.grid import BYTE_PEAK
from bitlathe.decode.packing import Packing
from bitlathe.formats.format import F32, Format, Shape
from bitlathe.formats.names import activation_format, parse_format
from bitlathe.graph.backend import Backend
from bitlathe.graph.fusion.contractions import Match
from bitlathe.graph.fusion.find_attention import find_attention
from bitlathe.graph.fusion.split_reductions import RESULTS_PER_UNIT, result_count
from bitlathe.graph.graph import Graph
from bitlathe.graph.groups import Group, Grouped, RowBlock
from bitlathe.graph.passes.pack_weights import Packer, laid_out, stored_type, with_converted
from bitlathe.graph.plan import Plan
from bitlathe.ir.affine import bounds
from bitlathe.ir.compute import Compute, reductions_in
from bitlathe.ir.expr import Buffer, Cast, Const, Expr, Intrinsic, Reduce, iota, static
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.loops import Loops
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import DType
from bitlathe.ir.walk import loads, substitute, variables
from bitlathe.progress import Progress
from bitlathe.runtime import probe
from bitlathe.runtime.loader import load_kernels
from bitlathe.runtime.program import Program
from bitlathe.schedule.caches import usable_bytes
from bitlathe.schedule.reductions import suits_lanes
from bitlathe.targets.cpu import Cpu

_PATIENCE: Final = 10**11  # A native call cannot be interrupted. So many products take a fraction of a second.
_SUM_IN_LANES: Final = 64  # A shorter one does not repay joining its lanes.
_PAYBACK: Final = 12  # The arithmetic of a call takes at least so many times as long as reading its weights.


@dataclass(frozen=True)
class CpuBackend(Backend):
    cpu: Cpu

    keeps_sum_order = True
    task_elements = 4096  # Few enough to stay in the nearest cache.
    private_elements = math.inf
    quantised_activations = activation_format("int8_g32")
    spelling = "llvm"

    @property
    def target(self) -> Cpu:
        return self.cpu

    @property
    def units(self) -> int:
        return self.cpu.cores

    @property
    def page_size(self) -> int:
        """The fewest positions that fill whole vectors, and whole cache lines even at a byte each."""
        return math.lcm(self.cpu.line_bytes, self.cpu.lanes)

    @property
    def description(self) -> str:
        return f"{self.cpu.family.name}, {self.cpu.cores} cores, taken to run at {self.cpu.gigahertz:g} GHz"

    def save_products(self, graph: Graph) -> Graph:
        return use_winograd(graph, self.cpu)

    def fuse(self, graph: Graph) -> Graph:
        return find_attention(skip_needless_copies(graph), self.page_size)

    def pack_layer(self, packer: Packer, layer: Match) -> Compute:
        if not layer.columns.variables:
            return laid_out(layer, packer.stages).rebuilt()
        operand = derive_recipe(packer.format_of(layer), self.cpu).instruction.activations.element
        is_native = isinstance(layer.x, Cast) and stored_type(layer.x) == operand
        # A convolution reads each pixel many times, so what it computes of one is stored.
        is_reread = not layer.is_linear and is_computed(layer.x)
        converts = packer.activations != F32 or is_native or is_reread or packer.format_of(layer).rotation
        converted = with_converted(packer.g, layer, packer.activations) if converts else None
        return packer.with_weight(converted or layer, layer).rebuilt()

    def lay_out(self, graph: Graph, unfrozen: Collection[Buffer]) -> Graph:
        return choose_layouts_around(widen_bytes(graph, self.cpu), unfrozen, self.cpu)

    def row_blocks(self, graph: Graph) -> Sequence[RowBlock]:
        return share_tiles(graph, self.cpu)

    def prefers_loops(self, product: Match) -> bool:
        """Where the template would transpose a matrix that it reads only once.

        That is so if only the batch walks memory in order, as a depthwise convolution's channels do when they are last.
        It is also so for a matrix by a vector, if the sum does.
        """

        def is_in_order(loops: Loops) -> bool:
            spread = (substitute((product.x, product.w), {var: iota(self.cpu.lanes)}) for var in loops.variables)
            return any(not gathers(*factors) for factors in spread)

        rows, columns, depth = product.rows, product.columns, product.depth
        if not columns.variables and is_in_order(product.batch) and not is_in_order(rows):
            return True
        is_plain = not (product.runs or any(load.buffer.format for load in loads(product.x, product.w)))
        is_long = len(depth.variables) == 1 and bounds(depth.size).high >= _SUM_IN_LANES
        is_by_a_vector = not (rows.variables and columns.variables) and product.x.dtype.is_float
        return is_by_a_vector and is_plain and is_long and is_in_order(depth)

    def should_split(self, reduction: Reduce, definition: Compute) -> bool:
        """If results are too few to share out. Or if each walks down a column, which is best done in blocks of rows."""
        is_down_columns = not reductions_in(reduction.body) and not suits_lanes(reduction)
        reuses = any(not variables(load) >= set(definition.axes) for load in loads(reduction.body))
        return result_count(definition) < RESULTS_PER_UNIT * self.units or (is_down_columns and not reuses)

    def should_fuse_rows(self, rows: Expr, length: int, reduces: bool) -> bool:
        """Unless a few long rows would leave cores idle."""
        return not isinstance(rows, Const) or rows.value >= self.units or length <= 4 * self.task_elements

    def finish(self, grouped: Grouped, runs_once: bool) -> Grouped:
        return with_attention_kernels(for_any_sizes(grouped, self.cpu) if runs_once else use_dots(grouped, self.cpu))

    def packing(self, shape: Shape, format: Format) -> Packing:
        return packing_for(shape, format, self.cpu)

    def streaming_share(self, format: Format, rows: float = 1) -> float:
        return streaming_share(format, self.activations_for(format), self.cpu, rows)

    def activations_for(self, weight: Format) -> Format:
        """Rotated inputs have no outliers, and can spare a bit if that lets 16-bit sums last a whole group."""
        usual = self.quantised_activations
        if not weight.rotation or weight.element.bits > 6:
            return usual
        recipe = derive_recipe(weight, self.cpu)
        if not (recipe.grid and recipe.instruction.is_integer):
            return usual
        is_short = recipe.grid.safe_run(recipe.instruction, BYTE_PEAK - 1) < min(32, weight.group_width or 32)
        return activation_format("int7_g32") if is_short else usual

    def activation_layout(
        self, packing: Packing, format: Format, was_narrow: DType | None, columns: int | None
    ) -> ActivationLayout:
        """16-bit floats stay as they are if the weight's instruction takes them."""
        is_native = was_narrow == packing.recipe.instruction.activations.element
        return derive_layout(packing, parse_format(str(was_narrow)) if is_native else format, self.cpu, columns)

    def allocate(self, matrix: Buffer, layout: ActivationLayout) -> Activations:
        return allocate_activations(matrix, layout, self.cpu)

    @property
    def runs_meanings(self) -> bool:
        return self.cpu.emulator is not None

    def spelled(self, instruction: Intrinsic, text: str) -> Callable[..., Expr]:
        llvm = re.sub(r"\{\w+\}|[{}]", lambda found: found[0] if found[0][1:] else 2 * found[0], text)  # LLVM's own.
        return Intrinsic(instruction.name, instruction.operands, instruction.result, llvm, instruction.meaning)

    def failure_of(self, kernel: Kernel) -> str | None:
        sizes = [static(each.nbytes) for each in kernel.parameters if isinstance(each, Buffer)]
        return probe.failure_of(llvm_module(kernel, self.cpu, Dump(kernel.name))[0], self.cpu, sizes)

    def kernels(self, group: Group, sizes: Sizes) -> list[Kernel]:
        return [build_kernel(group, fingerprint(group).parameters, self.cpu)]

    def findings(self, group: Group, calls: int, sizes: Sizes) -> list[KernelFindings]:
        return findings_of(group, calls, sizes, self.cpu)

    def program(self, plan: Plan, progress: Progress) -> Program:
        def build(digest: str) -> Kernel:
            return build_kernel(*plan.groups[digest], self.cpu)

        kernels = load_kernels({digest: partial(build, digest) for digest in plan.groups}, self.cpu, progress)
        launches = [[Launch(kernels[step.digest], step.parameters) for step in wave] for wave in plan.waves]
        return CpuProgram(launches, plan.regions, plan.repeats)

    def rows_per_call(self, products: int, row_bytes: float, weight_bytes: int) -> int:
        """So many that their temporaries stay in the last cache, unless that would not pay for reading the weights."""
        cpu = self.cpu
        rate = cpu.cores * max(peak_operations(instruction, cpu) for instruction in cpu.family.instructions) / 2
        balanced = weight_bytes / cpu.levels[-1].bandwidth / (products / rate)
        return round(max(min(usable_bytes(cpu.levels[-2]) / row_bytes, _PATIENCE / products), _PAYBACK * balanced, 1))
