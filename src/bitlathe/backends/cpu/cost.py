"""The register tile: how many rows and vectors fit, and how long a step on them takes."""

from typing import Final

from bitlathe.ir.expr import ceil_div
from bitlathe.schedule.policy import overlapped
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

FEW_ROWS: Final = 4  # With no more than these, reading the weight takes longer than the arithmetic.
_SLACK: Final = 1.1  # With just enough accumulators to cover an instruction's latency, no delay is ever made up.


def most_rows(vectors: int, instruction: Instruction, decodes: bool, target: Cpu, reserved: int = 0) -> int:
    """The most rows of a register tile whose accumulators fit beside all else that the inner loop holds."""
    if unit := instruction.tiles:
        return unit.side * instruction.height * (vectors <= unit.side)
    weights = vectors * instruction.weights.vectors
    operands = weights + instruction.activations.vectors
    helpers = instruction.temporaries + (instruction.widen is not None)  # Widening holds a constant.
    decoder = weights + 1 if decodes else 0  # The packed words, and a mask.
    spare = max(target.family.registers - operands - helpers - decoder - reserved, 0)
    return spare // (vectors * instruction.sums.vectors) * instruction.height


def cycles(operations: float, accesses: float, chain: float, target: Cpu) -> float:
    """The time of straight-line code, from its arithmetic, its use of memory and its longest chain of dependences."""
    family = target.family
    issue = (operations + accesses) / family.issue_width
    return max(overlapped(operations / family.vector_ports, accesses / family.loads_per_cycle, issue), chain)


def step_cycles(rows: int, vectors: int, instruction: Instruction, decode: float, target: Cpu) -> float:
    """The cycles of one step of k on a register tile, whose every operand of weights takes `decode` operations."""
    bands = rows // instruction.height
    accesses = bands * instruction.activations.vectors + vectors * instruction.weights.vectors
    if instruction.tiles:  # The unit works beside the vector units, but waits for what they decode to be stored.
        waiting = 2 * vectors * instruction.weights.vectors * bool(decode)
        return cycles(vectors * decode, accesses, bands * vectors / instruction.per_cycle, target) + waiting
    # Beside a decoder, the ports that cannot multiply do not make up for the ones that can.
    operations = vectors * (bands * (target.occupancy(instruction) if decode else instruction.operations) + decode)
    operations *= instruction.odd_drag if bands * vectors % 2 else 1
    busy = bands * vectors / instruction.per_cycle
    return cycles(operations, accesses, max(busy, _SLACK * instruction.latency), target)


def peak_operations(instruction: Instruction, target: Cpu) -> float:
    """The most operations that one core can do in a cycle. A multiplication and an addition are two."""
    products = instruction.height * instruction.rows * instruction.depth
    return 2 * products * target.family.vector_ports / target.occupancy(instruction)


def row_tiles(rows: int, is_exact: bool) -> list[int]:
    """A tile's rows, then those of the smaller tiles that make up any remainder. No row is ever computed in vain.

    They are powers of two, unless the remainder `is_exact`: it takes one tile where a second would read or decode the
    weight again.
    """
    if is_exact:
        return [*range(rows, 0, -1)]
    return [rows, *(1 << bit for bit in reversed(range((rows - 1).bit_length())))]


def even_tiles(count: int, rows: int, instruction: Instruction) -> tuple[int, int] | None:
    """How many tiles of `rows`, and how many of one fewer, make `count` rows, if any do. Then none is thin."""
    short = -count % rows
    whole = ceil_div(count, rows) - short
    return (whole, short) if whole > 0 and instruction.height == 1 else None
