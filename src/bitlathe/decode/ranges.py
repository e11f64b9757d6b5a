"""Which integer instruction can multiply a format's codes, and how long its sums may run. All of it is derived."""

from bitlathe.formats.codec import code_range
from bitlathe.formats.format import Int
from bitlathe.targets.cpu import Cpu, Instruction

ACTIVATION_PEAK = code_range(Int(8))[1]


def code_bias(element: Int, instruction: Instruction) -> int:
    """What is added to a code in storage. A code that is never negative is unpacked by a shift and a mask alone."""
    return -element.lowest if instruction.weights.element.holds(0, element.highest - element.lowest) else 0


def accepts(instruction: Instruction, element: Int) -> bool:
    if not instruction.is_integer or not instruction.activations.element.holds(-ACTIVATION_PEAK, ACTIVATION_PEAK):
        return False
    bias = code_bias(element, instruction)
    largest = max(abs(element.lowest + bias), element.highest + bias)
    step = largest * ACTIVATION_PEAK * (instruction.depth // instruction.slots)
    return (
        instruction.weights.element.holds(element.lowest + bias, element.highest + bias)
        and step <= (instruction.saturation or step)
        and safe_run(instruction, element) >= 32 // element.bits  # At least one word of codes.
    )


def safe_run(instruction: Instruction, element: Int) -> int:
    """The most columns whose sum is sure to fit.

    A sum starts at minus the bias times its activations, and may wrap on the way: only the final, centred sum counts.
    """
    step = -element.lowest * ACTIVATION_PEAK * (instruction.depth // instruction.slots)
    return ((1 << instruction.sums.element.bits - 1) - 1) // step * instruction.depth


def integer_instruction(element: Int, target: Cpu) -> Instruction:
    """The cheapest, by operations per product."""
    usable = [instruction for instruction in target.family.instructions if accepts(instruction, element)]
    return min(usable, key=lambda instruction: instruction.operations / (instruction.rows * instruction.depth))
