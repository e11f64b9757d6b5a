"""NVIDIA's GPUs from Ampere on: their multiprocessors, memories and tensor cores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Final

from bitlathe.formats.elements import E8M0, Element, Float, Int
from bitlathe.formats.format import Format
from bitlathe.formats.names import GROUP_MULTIPLE
from bitlathe.ir.expr import Expr, Load, fma
from bitlathe.ir.layout import Axis, Layout, replicate, spatial
from bitlathe.ir.types import DType, bf16, f16, f32, i8, i32, u8
from bitlathe.locks import cached_property
from bitlathe.targets import ptx
from bitlathe.targets.instruction import Instruction, InstructionOperand
from bitlathe.targets.target import Level, Target

MOST_TILE_ROWS: Final = 128  # Of activations. A strip's sums for them take as many of each thread's registers.
REGISTERS: Final = 1 << 16  # Of a multiprocessor.
MOST_REGISTERS: Final = 255  # Of a thread.
RESERVED_SHARED_BYTES: Final = 1024  # What the driver takes for each block.
_THREADS: Final = spatial(8, 4, axis=Axis.THREAD)  # A warp, over the rows and the depth of an operand.


@dataclass(frozen=True, slots=True)
class BlockScales:
    """The scales that an instruction applies itself. Each thread gives it one word of their codes for each operand."""

    format: Format  # Of both operands.
    weights: Layout  # The word's row, among those that the thread holds of the operand, and its groups.
    activations: Layout  # The word's row, among all of the operand's, and its groups.

    @property
    def group(self) -> int:
        assert isinstance(self.format.group, int)
        return self.format.group


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpInstruction(Instruction):
    """A warp's product. `per_cycle` is the multiplications that a multiprocessor makes with it in a cycle."""

    types: str  # PTX's names for the sums and the two operands. Empty if it takes no tensor core.
    inputs: Element  # Of both operands.
    multiply: Callable[..., Expr] = field(repr=False)  # A thread's sums, weights and activations, and any scales.
    scales: BlockScales | None = None
    # So many words of activations for each thread. Each word is a matrix in shared memory, and each thread names a row.
    load: Callable[[Load, int], Expr] = field(default=ptx.load_matrices, repr=False)

    @property
    def warp(self) -> int:
        """The threads that hold its operands."""
        return self.weights.layout.extent(Axis.THREAD)

    @property
    def fields(self) -> int:
        """The activations in each stored element: two to a byte, if they have four bits."""
        return self.activations.layout.extent(Axis.FIELD)

    @cached_property
    def activation_bytes(self) -> float:
        """The bytes of an activation in shared memory, with its share of the scales."""
        return self.inputs.bits / 8 + (1 / self.scales.group if self.scales else 0)


@dataclass(frozen=True, kw_only=True)
class Gpu(Target):
    """An NVIDIA GPU. Its name is LLVM's, with "emulate:" before it if it is emulated.

    Its multiply-add takes a *strip* of a weight's rows by a *run* of columns, of which each thread holds a block.
    Weights are packed and decoded in that layout for every instruction, so all must arrange their threads alike.
    """

    architecture: str
    instructions: tuple[WarpInstruction, ...]  # The first is the f32 multiply-add.
    warp_group: int = 0  # The warps that share a `wgmma`, if it has that and the copy engine that feeds it.
    ptx_version: int = 84  # The first that has all it needs, times ten.
    most_tile_rows: int = MOST_TILE_ROWS  # Fewer where ptxas would spill with so many.
    device: int | None = None  # The driver's number for the card. None if there is no card.

    def __post_init__(self) -> None:
        super().__post_init__()
        threads = self.fma.weights.layout.only(Axis.THREAD)
        for each in self.instructions[1:]:
            for layout in (each.weights.layout, each.activations.layout):
                assert layout == layout.only(Axis.LANE) * threads * layout.only(Axis.SLOT, Axis.FIELD), (
                    "a word is no matrix"
                )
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
        return self.capability >= (9, 0)

    @cached_property
    def capability(self) -> tuple[int, int]:
        """The least compute capability of a card that runs its code."""
        return divmod(int(self.architecture.removeprefix("sm_").removesuffix("a")), 10)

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


def _product(types: str, element: DType, inputs: Element, half_rate: int) -> WarpInstruction:
    """Weights are PTX's operand A, 16 rows by 32 bytes, and 8 rows of activations are B."""
    row = _THREADS.spatial(1, 4 // element.nbytes, axis=Axis.SLOT).spatial(
        1, element.bits // inputs.bits, axis=Axis.FIELD
    )
    sums = spatial(1, 2).spatial(1, 8, axis=Axis.THREAD).spatial(4, 1, axis=Axis.THREAD).spatial(2, 1, axis=Axis.SLOT)
    return WarpInstruction(
        f"mma.{types}",
        InstructionOperand(i32 if element == i8 else f32, sums),
        InstructionOperand(element, spatial(1, 2).spatial(2, 1) * row),
        InstructionOperand(element, spatial(1, 2) * row),
        "",
        per_cycle=half_rate * 16 // inputs.bits,
        types=types,
        inputs=inputs,
        multiply=partial(ptx.mma, 2 * row.shape[1], types),
    )


def _tensor_cores(half_rate: int, has_fp8: bool) -> tuple[WarpInstruction, ...]:
    forms: list[tuple[str, DType, Element]] = [
        ("f32.f16.f16", f16, Float(5, 10)),
        ("f32.bf16.bf16", bf16, Float(8, 7)),
        ("f32.tf32.tf32", f32, Float(8, 23)),
        ("s32.s8.s8", i8, Int(8)),
        *[("f32.e4m3.e4m3", u8, Float(4, 3)), ("f32.e5m2.e5m2", u8, Float(5, 2))] * has_fp8,
    ]
    return tuple(_product(*form, half_rate) for form in forms)


def _block_scaled(half_rate: int) -> Iterator[WarpInstruction]:
    """The block-scaled `mma` instructions, for MXFP8, MXFP4 and NVFP4."""
    for kind, name, inputs, group, scale_name, scale in [
        ("mxf8f6f4", "e4m3", Float(4, 3), 32, "ue8m0", E8M0),
        ("mxf8f6f4", "e5m2", Float(5, 2), 32, "ue8m0", E8M0),
        ("mxf4nvf4", "e2m1", Float(2, 1), 32, "ue8m0", E8M0),
        ("mxf4nvf4", "e2m1", Float(2, 1), 16, "ue4m3", Float(4, 3)),
    ]:
        plain = _product(f"f32.{name}.{name}.f32.{scale_name}", u8, inputs, half_rate)
        groups = spatial(1, plain.depth // group, axis=Axis.SLOT)
        of_weights = replicate(2, 16, Axis.THREAD).spatial(2, 1, axis=Axis.THREAD) * groups
        of_activations = spatial(8, 1, axis=Axis.THREAD) * replicate(2, 4, Axis.THREAD) * groups
        form = f"kind::{kind}.block_scale.scale_vec::{groups.length}X.{plain.types}"
        scales = BlockScales(Format(inputs, group, Format(scale)), of_weights, of_activations)
        yield replace(plain, multiply=partial(ptx.scaled_mma, plain.depth, form), scales=scales)


def _levels(multiprocessors: int, shared_kib: int, cache_mib: int, memory_bytes_per_cycle: int) -> tuple[Level, ...]:
    return (
        Level("shared", shared_kib << 10, 128, granule=16),
        Level("L2", cache_mib << 20, 32 * multiprocessors, units=multiprocessors, granule=32),
        Level("memory", None, memory_bytes_per_cycle),
    )


def _gpu(name: str, levels: tuple[Level, ...], gigahertz: float, *instructions: WarpInstruction, **more: int) -> Gpu:
    return Gpu(name, levels, gigahertz, architecture=name, instructions=instructions, **more)


# With the sizes of an A100, an RTX 3090, an RTX 4090, an H100, a B200 and an RTX 5090. A card's own replace them.
_FMA: Final = multiply_add(128)
GPUS: Final = {
    gpu.name: gpu
    for gpu in [
        _gpu("sm_80", _levels(108, 164, 40, 1100), 1.41, multiply_add(64), *_tensor_cores(1024, False)),
        _gpu("sm_86", _levels(82, 100, 6, 550), 1.7, _FMA, *_tensor_cores(256, False)),
        _gpu("sm_89", _levels(128, 100, 72, 400), 2.5, _FMA, *_tensor_cores(256, True)),
        _gpu("sm_90a", _levels(132, 228, 50, 1750), 1.75, _FMA, *_tensor_cores(2048, True), warp_group=4),
        _gpu("sm_100", _levels(148, 228, 126, 4000), 1.95, _FMA, *_tensor_cores(1024, True), ptx_version=86),
        _gpu("sm_120a", _levels(170, 100, 96, 740), 2.4, _FMA, *_tensor_cores(256, True), *_block_scaled(512),
             ptx_version=87, most_tile_rows=64),
    ]
}  # fmt: skip


def architectures_for(capability: tuple[int, int]) -> list[str]:
    """The architectures whose code a card can run, the best first. The "a" in a name ties it to one generation."""
    return [
        name
        for name, gpu in reversed(GPUS.items())
        if gpu.capability == capability or (gpu.capability < capability and not name.endswith("a"))
    ]
