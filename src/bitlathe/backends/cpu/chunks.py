"""How many rows go through a whole program in one call."""

from typing import Final

from bitlathe.backends.cpu.cost import peak_operations
from bitlathe.schedule.caches import usable_bytes
from bitlathe.targets.cpu import Cpu

_PATIENCE: Final = 10**11  # A native call cannot be interrupted. So many products take a fraction of a second.
_PAYBACK: Final = 4  # The arithmetic of a call takes at least so many times as long as reading its weights.


def rows_per_call(products: int, row_bytes: float, weight_bytes: int, cpu: Cpu) -> int:
    """Each row takes `products`, and has `row_bytes` of temporaries, which should stay in the last cache."""
    rate = cpu.cores * max(peak_operations(instruction, cpu) for instruction in cpu.family.instructions) / 2
    balanced = weight_bytes / cpu.levels[-1].bandwidth / (products / rate)
    return round(max(min(usable_bytes(cpu.levels[-2]) / row_bytes, _PATIENCE / products), _PAYBACK * balanced, 1))
