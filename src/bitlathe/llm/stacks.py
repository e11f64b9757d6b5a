"""The weights of the graph that hold several matrices: a projection of all of a layer's experts, or of its heads."""

from collections.abc import Callable
from dataclasses import dataclass

from bitlathe.formats.codec import Array
from bitlathe.ir.expr import Buffer


@dataclass(frozen=True, slots=True)
class Stack:
    members: tuple[Buffer, ...]  # Each expert's own matrix, as the checkpoint names it.
    choices: int  # The experts that a token takes.
    # For calibration: [tokens, choices] with the experts as floats, and [tokens, choices * columns] with their inputs.
    chosen: Buffer
    inputs: Buffer


@dataclass(frozen=True, slots=True)
class Rearranged:
    source: Buffer  # A matrix, as the checkpoint names it.
    arrange: Callable[[Array], Array]  # From its values to [heads, outputs, inputs].
