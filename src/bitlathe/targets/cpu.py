"""What the compiler knows of a CPU: its instructions, its registers and its caches."""

from dataclasses import dataclass, field, replace
from typing import Final

from bitlathe.ir.expr import Intrinsic
from bitlathe.ir.types import DType
from bitlathe.locks import cached_property
from bitlathe.targets.instruction import Instruction, Shuffle
from bitlathe.targets.target import Level, Target

_MOST_LEAVES: Final = 4  # The tables of more shuffles than this do not stay in registers.


@dataclass(frozen=True, slots=True)
class Architecture:
    name: str  # As a triple starts.
    baseline: str = ""  # LLVM's name for its least CPU.
    spin_hint: str = ""  # LLVM that tells a core that it is in a spin loop.
    shifts_bytes: bool = False
    # Where a multiplication can take one lane of a register, the constraint that names such a register in LLVM.
    lane_register: str | None = None


@dataclass(frozen=True, slots=True)
class Family:
    """An instruction set, and the cores that typically have it."""

    name: str
    architecture: Architecture
    features: tuple[str, ...]  # All that generated code may use beyond the baseline.
    vector_bytes: int
    registers: int
    instructions: tuple[Instruction, ...]  # Those that take one row of activations. The first is the f32 fma.
    converts_f16: bool
    fuses_multiply_add: bool
    tall_instructions: tuple[Instruction, ...] = ()  # Each can stand for one of the others, the deepest first.
    shuffles: tuple[Shuffle, ...] = ()
    widen_halves: Intrinsic | None = None  # From a whole vector of f16 to two of f32.
    multiply_bytes: Intrinsic | None = None  # Unsigned by signed. Each pair of products is summed, in 16 bits.
    extracts_lanes: bool = False  # Whether a gather takes its indices out of their vector, and not from the stack.
    vector_ports: int = 2
    loads_per_cycle: float = 2
    issue_width: int = 4
    segment_cycles: int = 4  # A scaled segment's loop, its prefetches and the wait for its last sums.
    streams: int = 4  # The number of prefetched streams at which a core reads memory fastest.
    widest_panel: int = 4  # In vectors. A wider one saves no loads that matter, and its prefetches come in bursts.
    prefetch_bytes: int = 6144  # Bytes that must be on their way to cover memory's latency.
    unrolled_steps: int = 8  # Steps of an instruction that hide the cost of a loop's own branch and counters.
    line_bytes: int = 64


@dataclass(frozen=True, slots=True)
class Caches:
    """The KiB and the ways of a core's two private data caches, and of the one that the cores share."""

    kib: tuple[int, int, int]
    ways: tuple[int, int, int] = (8, 8, 16)


@dataclass(frozen=True, kw_only=True)
class Cpu(Target):
    """A target that code is generated for. Its name is LLVM's, and steers only the order of instructions."""

    triple: str
    family: Family = field(hash=False)  # A target is hashed in every call, and its name says enough.
    emulator: "Cpu | None" = None  # What runs its code, with each instruction replaced by its meaning.

    @staticmethod
    def of(name: str, triple: str, family: Family, caches: Caches, cores: int) -> "Cpu":
        """A CPU with typical bandwidths and clock. Schedules depend on their ratios, which vary little."""

        def cache(index: int, bandwidth: float, units: int = 1) -> Level:
            capacity, ways = caches.kib[index] << 10, caches.ways[index]
            return Level(f"L{index + 1}", capacity, bandwidth, units=units, granule=family.line_bytes, ways=ways)

        first = cache(0, family.loads_per_cycle * family.vector_bytes)
        levels = (first, cache(1, 32), cache(2, 12 * cores, cores), Level("memory", None, 5 * min(cores, 8)))
        return Cpu(name, levels, gigahertz=3, triple=triple, family=family)

    def with_cores(self, cores: int) -> "Cpu":
        caches = self.levels[:-1]
        sizes = Caches(*zip(*(((level.capacity or 0) >> 10, level.ways) for level in caches), strict=True))
        return replace(self, levels=Cpu.of(self.name, self.triple, self.family, sizes, cores).levels)

    def one_core(self) -> "Cpu":
        """A single core, with its share of what the cores have in common."""
        *private, shared, memory = self.levels
        capacity = max(self.capacity(-2) // self.cores, self.capacity(-3))
        shared = replace(shared, capacity=capacity, bandwidth=shared.bandwidth / self.cores, units=1)
        return replace(self, levels=(*private, shared, replace(memory, bandwidth=memory.bandwidth / self.cores)))

    @property
    def machine(self) -> "Cpu":
        """The CPU that LLVM compiles for: the emulator's if this one is emulated."""
        return self.emulator or self

    @cached_property
    def cores(self) -> int:
        return self.copies(0)

    @property
    def lanes(self) -> int:
        """The f32 values in a vector."""
        return self.family.vector_bytes // 4

    @property
    def line_bytes(self) -> int:
        """The granule in which data moves into the nearest cache."""
        return self.levels[0].granule

    @property
    def fma(self) -> Instruction:
        return self.family.instructions[0]

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        return *self.family.instructions, *self.family.tall_instructions

    def occupancy(self, instruction: Instruction) -> float:
        """An instruction's cost in vector ports, counting those that stay idle because they cannot run it."""
        return max(instruction.operations, self.family.vector_ports / instruction.per_cycle)

    def shuffle(self, element: DType, entries: int) -> Shuffle | None:
        """The cheapest shuffle for a table of `entries`, or None if a gather is cheaper."""
        usable = (s for s in self.family.shuffles if s.element == element and entries <= _MOST_LEAVES * s.entries)
        return min(usable, key=lambda shuffle: _tree_operations(shuffle, entries), default=None)

    def shuffle_operations(self, element: DType, entries: int) -> int | None:
        shuffle = self.shuffle(element, entries)
        return _tree_operations(shuffle, entries) if shuffle else None

    def lookup_operations(self, element: DType, entries: int) -> int:
        return self.shuffle_operations(element, entries) or 2 * self.family.vector_bytes // element.nbytes


def _tree_operations(shuffle: Shuffle, entries: int) -> int:
    """A look-up's cost. A long table takes several shuffles, the selects that join them, and a shift per level."""
    leaves = max(entries // shuffle.entries, 1)
    return leaves * shuffle.operations + leaves - 1 + leaves.bit_length() - 1
