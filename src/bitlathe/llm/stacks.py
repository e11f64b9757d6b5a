"""What the engine knows of the one weight that holds a projection of all of a layer's experts."""

from dataclasses import dataclass

from bitlathe.ir.expr import Buffer


@dataclass(frozen=True, slots=True)
class Stack:
    members: tuple[Buffer, ...]  # Each expert's own matrix, as the checkpoint names it.
    choices: int  # The experts that a token takes.
    # For calibration: [tokens, choices] with the experts as floats, and [tokens, choices * columns] with their inputs.
    chosen: Buffer
    inputs: Buffer
