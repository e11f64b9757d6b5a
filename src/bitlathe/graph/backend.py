"""What the pipeline and the front ends ask of a kind of target. `backends/` has one of these for each kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import ClassVar

from bitlathe.analysis.access_patterns import Sizes
from bitlathe.analysis.findings import KernelFindings
from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.packing import Packing
from bitlathe.formats.format import F32, Format, Shape
from bitlathe.graph.fusion.contractions import Match
from bitlathe.graph.graph import Graph
from bitlathe.graph.groups import Encode, Group, Grouped, RowBlock
from bitlathe.graph.passes.pack_weights import Packer
from bitlathe.graph.plan import Plan
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Expr, Intrinsic, Reduce
from bitlathe.ir.stmt import Block, Kernel
from bitlathe.ir.types import DType
from bitlathe.progress import Progress
from bitlathe.runtime.device import Device
from bitlathe.runtime.program import Program
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


class Backend(ABC):
    """A target's own passes, operands, templates, cost model and runtime."""

    keeps_sum_order: ClassVar[bool]  # Whether a sum's bits are the same however it is shared among threads.
    transposes_keys: ClassVar[bool] = True  # Whether a page of a KV cache holds each element of its keys as a row.
    task_elements: ClassVar[int]  # The elements of fused rows that pay for a task.
    private_elements: ClassVar[float]  # The longest row that such a task can keep to itself.
    quantised_activations: ClassVar[Format]  # What a model rounds the inputs of quantised weights to, by default.
    float_activations: ClassVar[Format] = F32  # Likewise of 16-bit weights, and of attention.
    spelling: ClassVar[str]  # The language that a user spells an instruction in: "llvm" or "ptx".

    @property
    @abstractmethod
    def target(self) -> Cpu | Gpu: ...

    @property
    @abstractmethod
    def units(self) -> int:
        """The cores or multiprocessors."""

    @property
    @abstractmethod
    def page_size(self) -> int:
        """The positions in a page of a KV cache, which is also one step of the online softmax."""

    @property
    @abstractmethod
    def description(self) -> str:
        """The machine in a line, for `explain`."""

    # Its own passes, in the order in which `lower` runs them.

    def legalize(self, graph: Graph) -> Graph:
        """Rewrite what its templates cannot take."""
        return graph

    def save_products(self, graph: Graph) -> Graph:
        """Take fewer multiplications in a network's layers, at some cost in their last digits."""
        return graph

    def fuse(self, graph: Graph) -> Graph:
        """Fuse what only it has a template for."""
        return graph

    @abstractmethod
    def pack_layer(self, packer: Packer, layer: Match) -> Compute:
        """A product with a constant factor, in the form that its template takes best."""

    @property
    def section_lanes(self) -> int:
        """The neighbouring columns that a product's epilogue can combine. If there are none, no products are merged."""
        return 0

    def lay_out(self, graph: Graph, unfrozen: Collection[Buffer]) -> Graph:
        """Choose the order of each temporary's axes. The `unfrozen` inputs are weights that are read in place."""
        return graph

    def row_blocks(self, graph: Graph) -> Sequence[RowBlock]:
        """The runs of products that should share a block of rows."""
        return ()

    def accept(self, product: Match) -> Match | None:
        """As much of a product as its contraction template can take."""
        return product

    def prefers_loops(self, product: Match) -> bool:
        """Whether an accepted product, with its epilogue, runs better as plain loops."""
        return False

    @abstractmethod
    def should_split(self, reduction: Reduce, definition: Compute) -> bool:
        """Whether the blocks of a long reduction should get a kernel of their own."""

    @abstractmethod
    def should_fuse_rows(self, rows: Expr, length: int, reduces: bool) -> bool:
        """Whether kernels that work row by row should become one."""

    def finish(self, grouped: Grouped, runs_once: bool) -> Grouped:
        """Its last changes to the groups. If they run once, compiling them costs more than running them."""
        return grouped

    # Operands.

    @abstractmethod
    def packing(self, shape: Shape, format: Format) -> Packing: ...

    @abstractmethod
    def streaming_share(self, format: Format, rows: float = 1) -> float:
        """The predicted rate at which some rows decode and multiply a weight, over that at which memory reads it."""

    def activations_for(self, weight: Format) -> Format:
        """What a model rounds the inputs of a quantised weight to, by default."""
        return self.quantised_activations

    @abstractmethod
    def activation_layout(
        self, packing: Packing, format: Format, was_narrow: DType | None, columns: int | None
    ) -> ActivationLayout:
        """How activations in a format meet a weight: a row of them meets all of its columns, or else so many.

        `was_narrow` is the 16-bit type that f32 activations were widened from, if they were.
        """

    @abstractmethod
    def allocate(self, matrix: Buffer, layout: ActivationLayout) -> Activations: ...

    @property
    def encoding_steps(self) -> Callable[[Encode], Sequence[Compute]] | None:
        """What encodes activations by index expressions. None if it has a template, which a product can also apply."""
        return None

    def decode_tiles(self, body: Block, decoder_of: Callable[[Buffer], Decoder]) -> Block:
        """Rewrite the reads of packed weights in a user's kernel that it can do better than an element at a time."""
        return body

    def for_weights(self, peaks: Iterable[tuple[float, float]]) -> "Backend":
        """A back end whose instructions can hold weights whose rows' largest magnitudes lie in these ranges."""
        return self

    # A user's own instructions.

    @property
    def runs_meanings(self) -> bool:
        """Whether an instruction's meaning runs in the place of its spelling."""
        return False

    @abstractmethod
    def spelled(self, instruction: Intrinsic, text: str) -> Callable[..., Expr]:
        """An instruction with a spelling, in which `{0}`, `{1}`, ... are its operands and `{out}` is its result."""

    def failure_of(self, kernel: Kernel) -> str | None:
        """Why a kernel with such spellings would end the process that compiled or ran it, if it would."""
        return None

    # Kernels, and running them.

    @abstractmethod
    def kernels(self, group: Group, sizes: Sizes) -> list[Kernel]:
        """The code that runs for a group at some sizes."""

    @abstractmethod
    def findings(self, group: Group, calls: int, sizes: Sizes) -> list[KernelFindings]:
        """What the cost model says of that code."""

    @abstractmethod
    def program(self, plan: Plan, progress: Progress) -> Program: ...

    @property
    def device(self) -> Device | None:
        """Where its programs' arrays lie, unless that is the host's memory."""
        return None

    @abstractmethod
    def rows_per_call(self, products: int, row_bytes: float, weight_bytes: int) -> int:
        """The rows to take through a model at once. Each has so many products, and bytes of temporaries."""
