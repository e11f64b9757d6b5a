"""Floating-point arithmetic. Every result is correctly rounded, even that of an approximate instruction."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Final, TypeAlias

import numpy as np

from bitlathe.emulator.decoder import Decoder, Opcode, Run
from bitlathe.emulator.rounding import MODES, flush, rectify, round_to, saturate, sticky_sum
from bitlathe.emulator.types import ELEMENTS, FLOATS, Array

_Function: TypeAlias = Callable[..., Array]

_WIDE: Final = ("f32", "f64")
_OVERFLOW: Final = Fraction(2**1024 - 2**970)


def _finish(d: Decoder, function: _Function, type_name: str, arity: int) -> Run:
    """Apply the modifiers that flush the operands and clamp the result."""
    flushes = d.flag("ftz")
    steps: list[_Function] = [flush] * flushes
    if d.name in ("add", "sub", "mul", "fma", "mad") and type_name in ("f16", "f16x2", "f32") and d.flag("sat"):
        steps.append(saturate)
    if d.name == "fma" and type_name not in _WIDE and d.flag("relu"):
        steps.append(rectify)

    def modified(*operands: Array) -> Array:
        result = function(*(map(flush, operands) if flushes else operands))
        for step in steps:
            result = step(result)
        return result

    return d.lanewise(modified if steps else function, type_name, *[type_name] * arity)


def _rounded(exact: _Function, type_name: str, mode: str) -> _Function:
    dtype = ELEMENTS[type_name]
    return lambda *operands: round_to(exact(*[x.astype(np.float64) for x in operands]), dtype, mode)


def _modes(type_name: str) -> tuple[str, ...]:
    return MODES if type_name == "f32" else ("rn",)


def _basic(function: _Function, d: Decoder) -> Run:
    type_name = d.choice(*FLOATS)
    if type_name.startswith("bf16"):
        d.require(90)
    mode = d.optional(*_modes(type_name)) or "rn"
    if mode != "rn":
        exact: dict[str, _Function] = {
            "add": lambda a, b: sticky_sum(a, b, mode),
            "sub": lambda a, b: sticky_sum(a, -b, mode),
            "mul": np.multiply,
        }
        function = _rounded(exact[d.name], type_name, mode)
    return _finish(d, function, type_name, 2)


def _fused_double(a: Array, b: Array, c: Array) -> Array:
    result = np.where(np.isfinite(a) & np.isfinite(b) & np.isinf(c), c, a * b + c)
    for lane in np.flatnonzero(np.isfinite(a) & np.isfinite(b) & np.isfinite(c) & (a != 0) & (b != 0)):
        exact = Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane])
        result[lane] = float(exact) if abs(exact) < _OVERFLOW else np.inf * (1 if exact > 0 else -1)
    return result


def _fused(d: Decoder) -> Run:
    type_name = d.choice(*FLOATS)
    mode = d.choice(*_modes(type_name))
    narrow = _rounded(lambda a, b, c: sticky_sum(a * b, c, mode), type_name, mode)  # The product is exact.
    return _finish(d, _fused_double if type_name == "f64" else narrow, type_name, 3)


def _algebraic(exact: _Function, arity: int, d: Decoder) -> Run:
    """Division and square roots, for which float64 has enough bits to make rounding twice harmless."""
    type_name = d.choice(*_WIDE)
    mode = d.choice(*_modes(type_name), "approx", *["full"] * (d.name == "div"))
    if d.name == "div" and mode == "approx":  # It multiplies by a reciprocal, which is flushed if it is subnormal.
        return _finish(d, _rounded(lambda a, b: np.where(abs(b) > 2.0**126, a * (0 / b), a / b), "f32", "rn"), "f32", 2)
    return _finish(d, _rounded(exact, type_name, mode if mode in MODES else "rn"), type_name, arity)


def _approximate(exact: _Function, types: tuple[str, ...], d: Decoder) -> Run:
    d.choice("approx")
    type_name = d.choice(*types)
    if type_name.startswith("bf16"):
        d.require(90)
    return _finish(d, _rounded(exact, type_name, "rn"), type_name, 1)


def _extreme(prefers: _Function, d: Decoder) -> Run:
    propagates = d.flag("NaN")

    def choose(a: Array, b: Array) -> Array:
        # Between equals the signs decide, so that -0 is less than +0.
        first = np.where(a == b, prefers(np.signbit(b), np.signbit(a)), prefers(a, b))
        return np.where(first | np.isnan(a if propagates else b), a, b)

    return _finish(d, choose, d.choice(*FLOATS), 2)


def _exact(function: _Function, arity: int, types: tuple[str, ...], d: Decoder) -> Run:
    return _finish(d, function, d.choice(*types), arity)


OPCODES: Final[dict[str, Opcode]] = {
    "add": partial(_basic, np.add),
    "sub": partial(_basic, np.subtract),
    "mul": partial(_basic, np.multiply),
    "fma": _fused,
    "mad": _fused,
    "div": partial(_algebraic, np.divide, 2),
    "rcp": partial(_algebraic, np.reciprocal, 1),
    "sqrt": partial(_algebraic, np.sqrt, 1),
    "rsqrt": partial(_approximate, lambda a: 1 / np.sqrt(a), _WIDE),
    "ex2": partial(_approximate, np.exp2, FLOATS[:-1]),
    "tanh": partial(_approximate, np.tanh, FLOATS[:-1]),
    "lg2": partial(_approximate, np.log2, ("f32",)),
    "sin": partial(_approximate, np.sin, ("f32",)),
    "cos": partial(_approximate, np.cos, ("f32",)),
    "min": partial(_extreme, np.less),
    "max": partial(_extreme, np.greater),
    "abs": partial(_exact, np.abs, 1, FLOATS),
    "neg": partial(_exact, np.negative, 1, FLOATS),
    "copysign": partial(_exact, lambda a, b: np.copysign(b, a), 2, _WIDE),
}
