"""What the compiler knows of a CPU: its instructions, its registers and its caches."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.ir.expr import Intrinsic
from bitlathe.ir.layout import Axis, Layout, replicate, spatial
from bitlathe.ir.types import DType, i32
from bitlathe.targets.target import Level, Target

_MOST_LEAVES: Final = 4  # The tables of more shuffles than this do not stay in registers.


@dataclass(frozen=True, slots=True)
class Operand:
    """A matrix in one register."""

    element: DType
    layout: Layout

    @property
    def vector(self) -> DType:
        return self.element.vector(self.layout.extent(Axis.LANE) * self.layout.extent(Axis.SLOT))


@dataclass(frozen=True, eq=False)
class Instruction:
    """`sums[m, n] += activations[m, k] * weights[n, k]`, on one tile of each.

    A lane of `sums` may have several slots. Each then takes the products of its own share of k, and `widen` adds them.
    """

    name: str
    sums: Operand
    weights: Operand
    activations: Operand
    llvm: str  # Spelled as for an `Intrinsic`, with the operands in the order above.
    operations: int = 1  # What it costs the vector units.
    per_cycle: float = 2  # The most that a core can start.
    latency: int = 4  # Cycles until its sums can be added to again.
    temporaries: int = 0  # Registers that it needs besides its operands.
    saturation: int | None = None  # The largest magnitude that two neighbouring products may add up to.
    widen_llvm: str | None = None

    @property
    def rows(self) -> int:
        """Rows of the weight that it takes at once."""
        return self.weights.layout.shape[0]

    @property
    def depth(self) -> int:
        return self.weights.layout.shape[1]

    @property
    def slots(self) -> int:
        return self.sums.layout.extent(Axis.SLOT)

    @property
    def is_integer(self) -> bool:
        return self.sums.element.is_integer

    @cached_property
    def apply(self) -> Intrinsic:
        operands = (self.sums.vector, self.weights.vector, self.activations.vector)
        return Intrinsic(self.name, operands, self.sums.vector, self.llvm, self._multiply_add)

    @cached_property
    def widen(self) -> Intrinsic | None:
        if self.widen_llvm is None:
            return None
        return Intrinsic("widen", (self.sums.vector,), i32.vector(self.rows), self.widen_llvm, self._add_slots)

    def _multiply_add(self, sums: Array, weights: Array, activations: Array) -> Array:
        exact = np.int64 if self.is_integer else np.float64
        products = weights.astype(exact) * activations
        if self.saturation is not None:
            products = products.reshape(-1, 2).sum(axis=1).clip(-self.saturation - 1, self.saturation)
        return np.asarray(sums + products.reshape(len(sums), -1).sum(axis=1)).astype(sums.dtype)  # Integer sums wrap.

    def _add_slots(self, sums: Array) -> Array:
        return np.asarray(sums.reshape(self.rows, self.slots).sum(axis=1, dtype=np.int32))


def lanewise(
    lanes: int, depth: int, sums: DType, weights: DType, activations: DType, slots: int = 1
) -> tuple[Operand, Operand, Operand]:
    """The operands of an instruction whose every lane takes its own row of the weight and the same activations."""
    return (
        Operand(sums, spatial(1, lanes) * replicate(2, slots, Axis.SLOT)),
        Operand(weights, spatial(lanes, 1).spatial(1, depth, axis=Axis.SLOT)),
        Operand(activations, replicate(2, lanes).spatial(1, depth, axis=Axis.SLOT)),
    )


@dataclass(frozen=True, slots=True)
class Shuffle:
    """Each lane takes an entry of a table in a register, by the low bits of its index.

    The table repeats to fill the vector. Indices are below 128.
    """

    name: str
    element: DType
    entries: int
    llvm: str  # Spelled as for an `Intrinsic`: {table} is a constant vector, and {0} the indices.
    operations: int = 1


@dataclass(frozen=True, slots=True)
class Family:
    """An instruction set, and the cores that typically have it."""

    name: str
    baseline: str  # LLVM's name for the least CPU of the architecture.
    features: tuple[str, ...]  # All that generated code may use beyond the baseline.
    vector_bytes: int
    registers: int
    instructions: tuple[Instruction, ...]  # The first is the f32 multiply-add.
    converts_f16: bool
    fuses_multiply_add: bool
    shuffles: tuple[Shuffle, ...] = ()
    widen_halves: Intrinsic | None = None  # From a whole vector of f16 to two of f32.
    multiply_bytes: Intrinsic | None = None  # Unsigned by signed. Each pair of products is summed, in 16 bits.
    vector_ports: int = 2
    loads_per_cycle: float = 2
    issue_width: int = 4
    streams: int = 4  # The number of prefetched streams at which a core reads memory fastest.
    widest_panel: int = 4  # In vectors. A wider one saves no loads that matter, and its prefetches come in bursts.
    prefetch_bytes: int = 6144  # Bytes that must be on their way to cover memory's latency.
    unrolled_steps: int = 8  # Steps of an instruction that hide the cost of a loop's own branch and counters.
    line_bytes: int = 64
    spin_hint: str = ""  # Assembly that tells the core that it is in a spin loop.


@dataclass(frozen=True, slots=True)
class Caches:
    """The KiB and the ways of a core's two private data caches, and of the one that the cores share."""

    kib: tuple[int, int, int]
    ways: tuple[int, int, int] = (8, 8, 16)


@dataclass(frozen=True, kw_only=True)
class Cpu(Target):
    """A target that code is generated for. Its name is LLVM's, and steers only the order of instructions."""

    triple: str
    family: Family

    @staticmethod
    def of(name: str, triple: str, family: Family, caches: Caches, cores: int) -> "Cpu":
        """Bandwidths and the clock are typical ones. Schedules depend on their ratios, which vary little."""

        def cache(index: int, bandwidth: float, units: int = 1) -> Level:
            capacity, ways = caches.kib[index] << 10, caches.ways[index]
            return Level(f"L{index + 1}", capacity, bandwidth, units=units, granule=family.line_bytes, ways=ways)

        first = cache(0, family.loads_per_cycle * family.vector_bytes)
        levels = (first, cache(1, 32), cache(2, 12 * cores, cores), Level("memory", None, 5 * min(cores, 8)))
        return Cpu(name, levels, gigahertz=3, triple=triple, family=family)

    def one_core(self) -> "Cpu":
        """A single core, with its share of what the cores have in common."""
        *private, shared, memory = self.levels
        capacity = max(self.capacity(-2) // self.cores, self.capacity(-3))
        shared = replace(shared, capacity=capacity, bandwidth=shared.bandwidth / self.cores, units=1)
        return replace(self, levels=(*private, shared, replace(memory, bandwidth=memory.bandwidth / self.cores)))

    @property
    def cores(self) -> int:
        return self.copies(0)

    @property
    def lanes(self) -> int:
        """The f32 values in a vector."""
        return self.family.vector_bytes // 4

    @property
    def fma(self) -> Instruction:
        return self.family.instructions[0]

    def occupancy(self, instruction: Instruction) -> float:
        """What it costs the vector units, counting those that must stay idle because they cannot run it."""
        return max(instruction.operations, self.family.vector_ports / instruction.per_cycle)

    def shuffle(self, element: DType, entries: int) -> Shuffle | None:
        """The one to look a table up with, unless a gather is cheaper."""
        usable = (s for s in self.family.shuffles if s.element == element and entries <= _MOST_LEAVES * s.entries)
        return next(usable, None)

    def shuffle_operations(self, element: DType, entries: int) -> int | None:
        """A longer table takes several shuffles, the selections that join them, and a shift for each level of those."""
        if not (shuffle := self.shuffle(element, entries)):
            return None
        leaves = max(entries // shuffle.entries, 1)
        return leaves * shuffle.operations + leaves - 1 + leaves.bit_length() - 1

    def lookup_operations(self, element: DType, entries: int) -> int:
        return self.shuffle_operations(element, entries) or 2 * self.family.vector_bytes // element.nbytes
