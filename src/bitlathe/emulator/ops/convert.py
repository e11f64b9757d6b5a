"""cvt, as a chain of steps from the source's values to the result's."""

from collections.abc import Callable
from typing import Final, TypeAlias

import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.decoder import Decoder, Opcode, Run
from bitlathe.emulator.faults import refusal
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.rounding import MODES, TO_INTEGER, float_info, flush, rectify, round_to, saturate, sticky_sum
from bitlathe.emulator.types import ELEMENTS, FLOATS, INTEGERS, Array, DType

_Step: TypeAlias = Callable[[Array], Array]

_INTEGERS: Final = ("u8", "s8", *INTEGERS)
_FP8: Final = ("e4m3x2", "e5m2x2")
_SCALARS: Final = (*_INTEGERS, "f16", "bf16", "f32", "f64")
_WHOLE_MODES: Final = tuple(f"{mode}i" for mode in MODES)
_SOURCES: Final = {
    **dict.fromkeys(_SCALARS, _SCALARS),
    **dict.fromkeys(_FP8, ("f32", "f16x2")),
    "f16x2": ("f32", *_FP8),
    "bf16x2": ("f32",),
    "tf32": ("f32",),
}
_TF32_FRACTION_BITS: Final = 10


def _convert(d: Decoder) -> Run:
    result = d.choice(*_INTEGERS, *FLOATS, *_FP8, "tf32")
    source = d.choice(*_SOURCES[result])
    if result in _FP8 or source in _FP8:
        d.require(89)
    if "bf16" in (result, source) and "f32" not in (result, source):
        d.require(90)
    flushes = "f32" in (result, source) and d.flag("ftz")
    steps: list[_Step] = [flush] * (flushes and source == "f32")
    steps += (_to_integer if result in _INTEGERS else _to_float)(d, result, source)
    steps += [flush] * (flushes and result == "f32")
    write = d.destination(result, extend=True)
    paired = result.endswith("x2") and source == "f32"
    reads = [d.source(source, truncate=True) for _ in range(1 + paired)]

    def run(block: Block, lanes: Lanes) -> None:
        value = reads[0](block.registers)
        if paired:  # The first source goes to the upper half.
            value = np.column_stack([reads[1](block.registers), value]).reshape(-1)
        for step in steps:
            value = step(value)
        write(block.registers, lanes, value)

    return run


def _to_integer(d: Decoder, result: str, source: str) -> list[_Step]:
    dtype, saturates = ELEMENTS[result], d.flag("sat")
    if source not in _INTEGERS:
        return [_widen, TO_INTEGER[d.choice(*_WHOLE_MODES)[:-1]], lambda x: _clamp_whole(x, dtype, source)]
    limits, given = np.iinfo(dtype), np.iinfo(ELEMENTS[source])
    low, high = max(limits.min, given.min), min(limits.max, given.max)
    return [lambda x: (x.clip(low, high) if saturates else x).astype(dtype)]


def _clamp_whole(x: Array, dtype: DType, source: str) -> Array:
    """Saturate whole floats to an integer type. NaN gives zero, or just the highest bit if either type has 64 bits."""
    limits = np.iinfo(dtype)
    of_nan = np.array(1 << limits.bits - 1 if limits.bits == 64 or source == "f64" else 0, np.uint64).astype(dtype)
    inside = np.where(np.isnan(x), of_nan, np.maximum(x, limits.min).astype(dtype))
    return np.where(x >= float(limits.max), dtype.type(limits.max), inside)  # As a float, the limit may round up.


def _to_float(d: Decoder, result: str, source: str) -> list[_Step]:
    dtype = ELEMENTS[result]
    steps: list[_Step] = [_widen]
    if source == result and (whole := d.optional(*_WHOLE_MODES)):
        steps.append(TO_INTEGER[whole[:-1]])
    mode = _rounding_mode(d, result, source)
    if source in ("u64", "s64") and result != "f64":
        steps = [lambda x: sticky_sum(_widen(x >> 32) * 2.0**32, _widen(x & 0xFFFFFFFF), "rn")]
    if d.flag("relu"):
        steps.append(rectify)
    if d.flag("sat"):
        steps.append(saturate)
    fraction_bits = _TF32_FRACTION_BITS if result == "tf32" else None
    if d.flag("satfinite"):
        largest = float(round_to(np.array(float(float_info(dtype).max)), dtype, "rz", fraction_bits))
        steps.append(lambda x: x.clip(-largest, largest))
    elif result in _FP8:
        raise refusal(f"a conversion to .{result} needs .satfinite.")
    if mode is None or (mode == "rn" and source == "f32" and result != "tf32"):  # One cast rounds correctly.
        return [*steps, lambda x: x.astype(dtype)]
    return [*steps, lambda x: round_to(x, dtype, mode, fraction_bits)]


def _rounding_mode(d: Decoder, result: str, source: str) -> str | None:
    """A conversion's rounding mode, or None if it is exact, when PTX forbids one."""
    if result == "tf32":
        if (mode := d.choice("rna", "rn", "rz")) != "rna":
            d.require(90)
        return mode
    if result in _FP8 or source in _FP8 or (result == "f64" and source in _INTEGERS):
        return d.choice("rn")
    if {result, source} == {"f16", "bf16"}:
        return d.optional(*MODES) or "rn"
    if source not in _INTEGERS and ELEMENTS[result].itemsize >= ELEMENTS[source].itemsize:
        return None
    return d.choice(*(("rn", "rz") if result.endswith("x2") else MODES))


def _widen(x: Array) -> Array:
    return x.astype(np.float64)


OPCODES: Final[dict[str, Opcode]] = {"cvt": _convert}
