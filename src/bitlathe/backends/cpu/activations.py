"""The instruction that a CPU takes for a pair of formats, and the buffers of the activations that feed it."""

import math
from functools import lru_cache
from typing import Final

from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.decoder import significant_bits
from bitlathe.decode.grid import grid_of, longest_segment
from bitlathe.decode.lanewise import reach_of
from bitlathe.decode.packing import Packing
from bitlathe.decode.recipe import Route
from bitlathe.formats.format import Format
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, ceil_div
from bitlathe.ir.types import DType, f32, float_type, i32
from bitlathe.targets.cpu import Cpu

_SHORTEST_FLOAT_SEGMENT: Final = 32
_LONGEST_FLOAT_SEGMENT: Final = 128  # A block of the sum is whole segments, and must fit the first cache.


@lru_cache(maxsize=256)  # A model's layers ask again and again.
def derive_layout(packing: Packing, format: Format, target: Cpu, columns: int | None = None) -> ActivationLayout:
    """A row of activations meets a whole row of the weight, or else so many of its `columns`."""
    columns, instruction = columns or packing.tile.shape[1], packing.recipe.instruction
    weights, own = packing.recipe.grid, grid_of(format.element)
    # Only 8-bit integers are worth rounding a table for: beside anything else, it stays exact.
    if not (instruction.is_integer and weights and own and own.fits_bytes and (weights.exact or own.counts)):
        return _float_layout(packing, format, columns, target)
    peak = round(reach_of(format) / own.unit)
    common = math.gcd(packing.group, format.block((1, columns))[1], columns)
    segment = longest_segment(common, weights, instruction, peak)
    is_short, has_factors = significant_bits(packing.format) + 2 <= 24, not packing.defers_scale
    shifted = (
        has_factors
        and instruction.sums.element == i32
        and segment * weights.peak * peak < 1 << 22
        # Taking the shifter away again must be exact: a short scale, and one rounding.
        and is_short
        and target.family.fuses_multiply_add
    )
    has_totals = bool(packing.format.zero or packing.format.minimum)
    return ActivationLayout(
        format, columns, instruction, segment, True, packing.recipe.bias, shifted, is_short, has_totals, has_factors
    )


def _float_layout(packing: Packing, format: Format, columns: int, target: Cpu) -> ActivationLayout:
    """Small floats are slow enough to decode that scaling their sums, and not each of them, is worth a second tile."""
    instruction = packing.recipe.instruction
    if not format.is_scaled and float_type(format.element) == instruction.activations.element != f32:
        return ActivationLayout(format, columns, instruction, columns, scales_sums=False)
    segment = math.gcd(packing.group, columns, _LONGEST_FLOAT_SEGMENT)
    is_small_float = packing.recipe.route in (Route.HALVES, Route.FIELDS) and not packing.format.minimum
    if is_small_float and segment >= _SHORTEST_FLOAT_SEGMENT:
        return ActivationLayout(format, columns, target.fma, segment)
    return ActivationLayout(format, columns, target.fma, columns, scales_sums=False)


def allocate_activations(matrix: Buffer, layout: ActivationLayout, target: Cpu) -> Activations:
    def plane(name: str, dtype: DType, *row_shape: int) -> Buffer:
        return array(f"{matrix.name}.{name}", dtype, matrix.shape[0], *row_shape, memory=matrix.memory)

    instruction, segments = layout.instruction, layout.columns // layout.segment
    planes = [plane("values", layout.dtype, uncrowded(layout.columns, layout.dtype, target))]
    if instruction.is_integer:
        planes.append(plane("scales", f32, segments))
        planes.append(plane("starts", instruction.sums.element, segments, instruction.slots))
        planes += [plane("totals", f32, segments)] * layout.has_totals
    elif layout.format.is_scaled:
        planes.append(plane("scales", f32, ceil_div(layout.columns, layout.group)))
    return Activations(layout, tuple(planes))


def uncrowded(columns: int, dtype: DType, cpu: Cpu) -> int:
    """A row's length, padded to an odd number of cache lines so that neighbouring rows use different sets."""
    per_line = cpu.line_bytes // dtype.nbytes
    return (ceil_div(columns, per_line) | 1) * per_line
