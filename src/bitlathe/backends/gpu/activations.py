"""Activations as a GPU's instructions want them, and the choice of that instruction."""

import math
from dataclasses import replace
from typing import Final

from bitlathe.backends.gpu.gemm.halves import is_exact_in
from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.grid import grid_of
from bitlathe.decode.packing import Packing
from bitlathe.formats.elements import Element, Int
from bitlathe.formats.format import BF16, F32, TF32, Format
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, ceil_div, lift, round_up
from bitlathe.ir.layout import Axis, repeat
from bitlathe.ir.types import f32, i8, u8
from bitlathe.targets.instruction import Instruction
from bitlathe.targets.nvidia import MOST_TILE_ROWS, Gpu, WarpInstruction

_LONGEST_SEGMENT: Final = 128  # Hopper's tensor cores keep only about 14 bits of a sum of FP8 products.


def tensor_cores_for(element: Element, gpu: Gpu) -> WarpInstruction | None:
    return next((each for each in gpu.instructions[1:] if each.inputs == element and not each.scales), None)


def instruction_for(floats: Format, weights: Format, gpu: Gpu) -> WarpInstruction:
    """For activations with no scales. A quantised weight is rounded to their type, and one of floats never is.

    f16 has more bits than bf16, and bf16 more range. tf32 has both, so it serves where neither's own will do.
    """
    if floats == F32 or (weights == F32 and floats != TF32):
        return gpu.fma
    own = tensor_cores_for(floats.element, gpu) if weights.is_scaled or weights == floats else None
    return own or tensor_cores_for(TF32.element, gpu) or gpu.fma


def derive_warp_layout(packing: Packing, format: Format, gpu: Gpu) -> ActivationLayout:
    """What no tensor core can take without losing more than was asked for is multiplied in f32."""
    weights, columns = packing.format, packing.tile.shape[1]
    if not format.scale:
        return ActivationLayout(format, columns, instruction_for(format, weights, gpu), columns, scales_sums=False)

    # A row's outer scale is applied to its totals.
    within_row = replace(format, scale=Format(format.scale.element))
    if instruction := _block_scaled(packing, within_row, gpu):
        return ActivationLayout(format, columns, instruction, columns, scales_sums=False)

    grid, own, has_offsets = packing.recipe.grid, grid_of(format.element), bool(weights.zero or weights.minimum)
    instruction = (
        tensor_cores_for(format.element, gpu) if weights.element == format.element and not has_offsets else None
    )
    # Only 8-bit integers are worth rounding a table for.
    if grid and own and (grid.exact or own.counts) and all(i8.holds(each.lowest, each.highest) for each in (grid, own)):
        instruction = tensor_cores_for(Int(8), gpu)
    segment = math.gcd(packing.group, format.block((1, columns))[1], _LONGEST_SEGMENT)
    if instruction and segment % instruction.depth == 0:
        return ActivationLayout(format, columns, instruction, segment, has_totals=has_offsets)
    is_bf16 = format.has_outer_scale and is_exact_in(within_row, BF16.element)
    instruction = instruction_for(BF16 if is_bf16 else F32, weights, gpu)
    return ActivationLayout(format, columns, instruction, columns, scales_sums=False)


def _block_scaled(packing: Packing, format: Format, gpu: Gpu) -> WarpInstruction | None:
    """The instruction that takes both operands in a format. The weight's rows may have outer scales too."""
    for instruction in gpu.instructions:
        if instruction.scales and instruction.scales.format == format:
            whole = Decoder.for_weight("weight", packing).reader
            return instruction if (whole.factored(lift(0)) or (whole,))[0].format == format else None
    return None


def scales_totals(layout: ActivationLayout) -> bool:
    """Whether the activations leave out their rows' outer scales, which must then multiply the totals."""
    return layout.format.has_outer_scale and not layout.scales_sums and bool(warp_instruction(layout).types)


def warp_instruction(layout: ActivationLayout) -> WarpInstruction:
    assert isinstance(layout.instruction, WarpInstruction)
    return layout.instruction


def allocate_for_warps(matrix: Buffer, layout: ActivationLayout) -> Activations:
    """The values as operands, and as needed a scale for each group, an outer one for each row, and segments' totals.

    Scales that the instruction applies are rows of codes. Others are f32. Those and the totals are transposed, and
    filled out to whole tiles, so that a tile's lie at constant offsets.
    """
    name, rows, instruction = matrix.name, matrix.shape[0], warp_instruction(layout)
    padded, groups = round_up(rows, MOST_TILE_ROWS), ceil_div(layout.columns, layout.group)
    planes = [array(f"{name}.values", instruction.activations.element, rows, layout.columns // instruction.fields)]
    scales = (
        array(f"{name}.scales", u8, rows, groups)
        if instruction.scales
        else array(f"{name}.scales", f32, groups, padded)
    )
    planes += [scales] * layout.format.is_scaled
    planes += [array(f"{name}.outer_scales", f32, rows)] * layout.format.has_outer_scale
    planes += [array(f"{name}.totals", f32, layout.columns // layout.segment, padded)] * layout.has_totals
    return Activations(layout, tuple(planes))


def source_column(place: Expr, instruction: Instruction, gpu: Gpu) -> Expr:
    """The column whose activation is stored at a place, so that it meets its weight.

    A thread deals the columns that it decodes to the words of the instruction's operand in turn. So an activation
    belongs where the instruction has the same thread, word and place in the word as the decoder.
    """
    word = instruction.weights.layout.only(Axis.THREAD, Axis.SLOT, Axis.FIELD).without(0)
    run = gpu.fma.weights.layout.without(0)
    words = run.shape[1] // word.shape[1]
    position = (repeat(1, words) * word).locate((lift(0), place))
    own = word.fragment.coordinates(position)[1] * words + position[Axis.STEP]
    return place // run.shape[1] * run.shape[1] + run.held_by(position[Axis.THREAD], (lift(0), lift(own)))[1]
