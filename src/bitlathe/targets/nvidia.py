"""NVIDIA's GPUs from Ampere on: their multiprocessors, memories and tensor cores."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Final

from bitlathe.formats.elements import Element, Float, Int
from bitlathe.formats.names import GROUP_MULTIPLE
from bitlathe.ir.expr import Expr, Load, fma
from bitlathe.ir.layout import Axis, Layout, spatial
from bitlathe.ir.types import DType, bf16, f16, f32, i8, i32, u8
from bitlathe.locks import cached_property
from bitlathe.targets import ptx
from bitlathe.targets.instruction import Instruction, InstructionOperand
from bitlathe.targets.target import Level, Target

MOST_TILE_ROWS: Final = 128  # Of activations. A strip's sums for them take as many of each thread's registers.
REGISTERS: Final = 1 << 16  # Of a multiprocessor.
RESERVED_SHARED_BYTES: Final = 1024  # What the driver takes for each block.
_THREADS: Final = spatial(8, 4, axis=Axis.THREAD)  # A warp, over the rows and the depth of an operand.


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpInstruction(Instruction):
    """A warp's product. `per_cycle` is the multiplications that a multiprocessor makes with it in a cycle."""

    types: str  # PTX's names for the sums and the two operands. Empty if it takes no tensor core.
    inputs: Element  # Of both operands.
    multiply: Callable[[Expr, Expr, Expr], Expr] = field(repr=False)  # A thread's sums, weights and activations.
    # So many words of activations for each thread. Each word is a matrix in shared memory, and each thread names a row.
    load: Callable[[Load, int], Expr] = field(default=ptx.load_matrices, repr=False)

    @property
    def warp(self) -> int:
        """The threads that hold its operands."""
        return self.weights.layout.extent(Axis.THREAD)


@dataclass(frozen=True, kw_only=True)
class Gpu(Target):
    """Its name is LLVM's, with "emulate:" before it if it is emulated.

    Its multiply-add takes a *strip* of a weight's rows by a *run* of columns, of which each thread holds a block.
    Weights are packed and decoded in that layout for every instruction, so all must arrange their threads alike.
    """

    architecture: str
    instructions: tuple[WarpInstruction, ...]  # The first is the f32 multiply-add.
    warp_group: int = 0  # The warps that share a `wgmma`, if it has that and the copy engine that feeds it.
    device: int | None = None  # The driver's number for the card. None if there is no card.

    def __post_init__(self) -> None:
        super().__post_init__()
        threads = self.fma.weights.layout.only(Axis.THREAD)
        for each in self.instructions[1:]:
            for layout in (each.weights.layout, each.activations.layout):
                assert layout == layout.only(Axis.LANE) * threads * layout.only(Axis.SLOT), "a word is not a matrix"
            rows = each.sums.layout.only(Axis.THREAD).contents()[1]
            assert (rows == threads.contents()[0]).all(), "a thread's sums are not those of its own weights"

    def __hash__(self) -> int:
        return hash(self.name)  # Every launch that is planned looks it up in several caches.

    @property
    def fma(self) -> WarpInstruction:
        return self.instructions[0]

    @cached_property
    def warp(self) -> int:
        """The threads that run an instruction together."""
        return self.fma.warp

    @property
    def bank_row(self) -> int:
        """The bytes that shared memory's banks hold side by side, and so give in one cycle."""
        return int(self.levels[0].bandwidth)

    @cached_property
    def swizzle_bytes(self) -> int:
        """The row of a tile for `wgmma`: a granule for each of the rows that are read together, if the banks allow."""
        wanted = min(self.instructions[-1].height * self.levels[0].granule, self.bank_row)
        return next((width for width in ptx.SWIZZLES if width <= wanted), ptx.SWIZZLES[-1])

    @cached_property
    def multiprocessors(self) -> int:
        return self.copies(0)

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before the one ahead of it has ended, and wait for it only when it must."""
        return int(self.architecture.removeprefix("sm_").rstrip("af")) >= 90

    @property
    def is_emulated(self) -> bool:
        return self.name != self.architecture

    def on_card(self, device: int, multiprocessors: int, shared_bytes: int) -> "Gpu":
        shared, cache, memory = self.levels
        cache = replace(
            cache, units=multiprocessors, bandwidth=cache.bandwidth * multiprocessors / self.multiprocessors
        )
        return replace(self, levels=(replace(shared, capacity=shared_bytes), cache, memory), device=device)


def multiply_add(per_cycle: int, threads: Layout = _THREADS, rows: int = 4) -> WarpInstruction:
    """Each thread takes some rows of the weight by the columns of the least group. A row's threads share its sum."""
    weights = threads.spatial(rows, 1).spatial(1, GROUP_MULTIPLE, axis=Axis.SLOT)
    a, b, c = (InstructionOperand(f32, each) for each in (spatial(1, weights.shape[0]), weights, weights.without(0)))
    return WarpInstruction(
        "fma", a, b, c, "", per_cycle=per_cycle, types="", inputs=Float(8, 23), multiply=lambda s, w, x: fma(w, x, s)
    )


def _tensor_cores(half_rate: int, has_fp8: bool) -> tuple[WarpInstruction, ...]:
    """Weights are PTX's operand A, 16 rows by 32 bytes, and 8 rows of activations are B."""

    def product(types: str, element: DType, inputs: Element) -> WarpInstruction:
        row = _THREADS.spatial(1, 4 // element.nbytes, axis=Axis.SLOT)
        sums = (
            spatial(1, 2).spatial(1, 8, axis=Axis.THREAD).spatial(4, 1, axis=Axis.THREAD).spatial(2, 1, axis=Axis.SLOT)
        )
        return WarpInstruction(
            f"mma.{types}",
            InstructionOperand(i32 if element == i8 else f32, sums),
            InstructionOperand(element, spatial(1, 2).spatial(2, 1) * row),
            InstructionOperand(element, spatial(1, 2) * row),
            "",
            per_cycle=half_rate * 2 // element.nbytes,
            types=types,
            inputs=inputs,
            multiply=partial(ptx.mma, 2 * row.shape[1], types),
        )

    fp8 = {"e4m3": Float(4, 3), "e5m2": Float(5, 2)}
    return (
        product("f32.f16.f16", f16, Float(5, 10)),
        product("f32.bf16.bf16", bf16, Float(8, 7)),
        product("f32.tf32.tf32", f32, Float(8, 23)),
        product("s32.s8.s8", i8, Int(8)),
        *(product(f"f32.{name}.{name}", u8, element) for name, element in fp8.items() if has_fp8),
    )


def _levels(multiprocessors: int, shared_kib: int, cache_mib: int, memory_bytes_per_cycle: int) -> tuple[Level, ...]:
    return (
        Level("shared", shared_kib << 10, 128, granule=16),
        Level("L2", cache_mib << 20, 32 * multiprocessors, units=multiprocessors, granule=32),
        Level("memory", None, memory_bytes_per_cycle),
    )


# With the sizes of an A100, an RTX 4090 and an H100. A card's own replace them.
GPUS: Final = {
    name: Gpu(
        name, levels, gigahertz, architecture=name, instructions=instructions, warp_group=4 if name == "sm_90a" else 0
    )
    for name, levels, gigahertz, instructions in [
        ("sm_80", _levels(108, 164, 40, 1100), 1.41, (multiply_add(64), *_tensor_cores(1024, False))),
        ("sm_89", _levels(128, 100, 72, 400), 2.5, (multiply_add(128), *_tensor_cores(256, True))),
        ("sm_90a", _levels(132, 228, 50, 1750), 1.75, (multiply_add(128), *_tensor_cores(2048, True))),
    ]
}


def architectures_for(capability: tuple[int, int]) -> list[str]:
    """Those whose code a card can run, the best first. The "a" in a name ties it to one generation."""
    runs = {"sm_90a": capability == (9, 0), "sm_89": capability >= (8, 9), "sm_80": capability >= (8, 0)}
    return [name for name, does in runs.items() if does]
