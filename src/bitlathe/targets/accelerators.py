"""Machines that are scheduled and simulated, and never run."""

from typing import Final

from bitlathe.targets.target import Level, Target

# Gemmini's default: a 16 x 16 systolic array, a scratchpad of 256 KiB and an accumulator of 64 KiB, behind a 128-bit
# bus. Its loops double-buffer, so a tile gets half of each. A cycle moves a row of each operand and one of sums.
GEMMINI: Final = Target(
    "gemmini",
    [
        Level("scratchpad", 128 << 10, 16 + 16 + 64, units=(16, 16), output_capacity=32 << 10, granule=16),
        Level("DRAM", None, 16),
    ],
)

ACCELERATORS: Final = {GEMMINI.name: GEMMINI}
