"""Scheduling primitives. Each returns a kernel that computes the same, or refuses with the statement and the reason.

Only the order of a reduction's terms may change, and with it how floats round. A loop that is marked independent is
taken at its word. For any other, `analysis.dependences` decides.
"""

from bitlathe.schedule.primitives.block import block
from bitlathe.schedule.primitives.loops import fission, fuse, reorder, split
from bitlathe.schedule.primitives.mapping import bind_to_threads, parallel, unroll
from bitlathe.schedule.primitives.memory import lift_allocation, stage
from bitlathe.schedule.primitives.pipeline import pipeline
from bitlathe.schedule.primitives.replace import replace_by
from bitlathe.schedule.primitives.vectorize import vectorize

__all__ = [
    "bind_to_threads",
    "block",
    "fission",
    "fuse",
    "lift_allocation",
    "parallel",
    "pipeline",
    "reorder",
    "replace_by",
    "split",
    "stage",
    "unroll",
    "vectorize",
]
