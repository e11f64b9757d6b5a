"""The register tile: how many rows and vectors fit, and how long a step on them takes."""

from bitlathe.targets.target import Instruction, Target


def most_rows(vectors: int, instruction: Instruction, decodes: bool, target: Target) -> int:
    """Beside the sums there are the weight vectors, one broadcast activation, and a decoder's words and mask."""
    spare = target.family.registers - vectors - 1 - instruction.temporaries - (vectors + 1 if decodes else 0)
    return spare // vectors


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
