"""What a CPU's templates tell the cost model and `explain` about a kernel."""

from dataclasses import dataclass, field

from bitlathe.analysis.access_patterns import gathers, operations
from bitlathe.analysis.nest import Nest
from bitlathe.backends.cpu.cost import cycles
from bitlathe.ir.expr import Node
from bitlathe.ir.walk import loads
from bitlathe.schedule.policy import Candidates
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction


@dataclass(frozen=True, slots=True)
class Summary:
    """What a kernel does at some sizes."""

    kind: str
    instruction: Instruction
    decoder: str
    tiles: dict[str, dict[str, int]]  # By the tile's name, its sides.
    chosen: Candidates  # The one schedule, for the policy to predict.
    bounded: Nest  # With no padding, and nothing that might overstate a bound.
    operations: float
    choices: dict[str, str] = field(default_factory=dict)


def vector_cycles(cpu: Cpu, *roots: Node) -> float:
    """The cycles to evaluate and store a vector of the `roots`. A gather or a scatter takes its lanes one at a time."""
    scattered = gathers(*roots) * cpu.lanes
    return cycles(operations(*roots) + 3 * scattered, len(loads(*roots)) + 1 + 2 * scattered, 1, cpu)
