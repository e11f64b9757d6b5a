"""The formats that give a model of some size the least predicted KL divergence, by an integer program.

A matrix's divergence is taken to be proportional to its format's squared error, and those of matrices to add up.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from bitlathe.errors import FormatError
from bitlathe.formats.format import Format, Shape
from bitlathe.formats.names import weight_format
from bitlathe.graph.backend import Backend
from bitlathe.quantisers.spread import on_normal_values

# By their bits. Each is rotated, and has one scale for a row.
_ELEMENTS: Final = (
    ("trellis1w4",),
    ("trellis2w4", "trellis2w5"),
    ("trellis3w4", "trellis3w5"),
    ("int4", "normal4", "trellis4w5", "trellis4w6"),
    ("int5", "normal5", "trellis5w6"),
    ("int6",),
    ("int7",),
    ("int8",),
)
_MARGIN: Final = 1.05  # Arithmetic and loads overlap only in part, so a decoder must be this much faster than memory.
_GAP: Final = 1e-4  # Of the objective, at which the solver stops.

PROBED: Final = weight_format("trellis3w4_h128")  # Coarse enough to stand out from f32's noise, and yet linear.


@dataclass(frozen=True, slots=True)
class Choice:
    """Some matrices that take one format."""

    shapes: Sequence[Shape]
    has_channels: bool

    def bits(self, format: Format) -> int:
        return sum(format.bits(shape) + 16 * shape[1] * self.has_channels for shape in self.shapes)


def palette(backend: Backend, choices: Sequence[Choice], fixed_bits: int, weights: int, wanted: float) -> list[Format]:
    """For each width, the most accurate format whose decoder keeps up with memory.

    If no such formats make so small a model, the fastest of the narrower widths join them, as few as will do.
    """
    formats = [[weight_format(f"{name}_h128") for name in names] for names in _ELEMENTS]
    fast = [[each for each in some if backend.streaming_share(each) >= _MARGIN] for some in formats]

    def mean_bits(format: Format) -> float:
        return (fixed_bits + sum(choice.bits(format) for choice in choices)) / weights

    least, most = math.ceil(100 * mean_bits(formats[0][0])) / 100, math.ceil(mean_bits(formats[-1][0]))
    if not least <= wanted <= most:
        raise FormatError(f"this model cannot have {wanted:g} bits a weight. Ask for {least:g} to {most}.")
    chosen = [min(some, key=_error) for some in fast if some]
    for some, own in zip(formats[::-1], fast[::-1], strict=True):
        if not own and min(map(mean_bits, chosen), default=math.inf) > wanted:
            chosen.append(max(some, key=lambda each: (round(backend.streaming_share(each), 2), -_error(each))))
    return chosen


def allocate(
    choices: Mapping[str, Choice], divergences: Mapping[str, float], formats: Sequence[Format], bits: float
) -> dict[str, Format]:
    """A format for each choice, within so many bits in all. `divergences` were measured in `PROBED`."""
    from scipy.optimize import Bounds, LinearConstraint, milp  # Slow to import.
    from scipy.sparse import eye_array, kron

    sizes = np.array([[choice.bits(format) for format in formats] for choice in choices.values()])
    costs = np.outer([divergences[name] for name in choices], [*map(_error, formats)])
    # In whole units of spare bits, which the solver's tolerance cannot overspend.
    least = sizes.min(axis=1, keepdims=True)
    unit = max(int(np.gcd.reduce((sizes - least).ravel())), 1)
    one_each = LinearConstraint(kron(eye_array(len(choices)), np.ones((1, len(formats)))), 1, 1)
    fitting = LinearConstraint((sizes - least).ravel() // unit, ub=max(bits - least.sum(), 0) // unit)
    solution = milp(
        (costs / np.median(costs)).ravel(),
        constraints=[one_each, fitting],
        integrality=np.ones(costs.size, int),
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": _GAP},
    )
    assert solution.success, solution.message
    return {
        name: formats[int(row.argmax())] for name, row in zip(choices, solution.x.reshape(costs.shape), strict=True)
    }


def _error(format: Format) -> float:
    return on_normal_values(format.element).error
