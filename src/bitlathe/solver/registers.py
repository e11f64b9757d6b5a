"""The register tile: how many rows and vectors fit, and how long a step on them takes."""

from bitlathe.targets.target import Instruction, Target


def most_rows(vectors: int, instruction: Instruction, decodes: bool, target: Target) -> int:
    """The rows whose sums fit beside all else that the inner loop holds."""
    operands = vectors + 1  # The weights, and one broadcast activation.
    helpers = instruction.temporaries + (instruction.widen is not None)  # Widening holds a constant.
    decoder = vectors + 1 if decodes else 0  # The packed words, and a mask.
    return (target.family.registers - operands - helpers - decoder) // vectors


def cycles(operations: float, loads: float, chain: float, target: Target) -> float:
    """The time of straight-line code: that of its busiest resource, or of its longest chain of dependences."""
    family = target.family
    issued = (operations + loads) / family.issue_width
    busiest = max(operations / family.vector_ports, loads / family.load_ports, issued, chain)
    return busiest + issued / 8  # Real cores never overlap perfectly, so fewer instructions are still better.


def step_cycles(rows: int, vectors: int, instruction: Instruction, decode: float, target: Target) -> float:
    """One step of k on a tile, where each weight vector takes `decode` operations to make."""
    operations = vectors * (rows * instruction.operations + decode)
    return cycles(operations, rows + vectors, instruction.latency, target)


def row_tiles(rows: int) -> list[int]:
    """A tile's rows, then the powers of two that make up any remainder. No row is ever computed in vain."""
    return [rows, *(1 << bit for bit in reversed(range((rows - 1).bit_length())))]


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
