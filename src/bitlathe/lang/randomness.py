"""Random numbers as a function of a seed and a counter, so that any program can make any of them: Philox 4x32-10."""

import math
from typing import Any, Final

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import numbers
from bitlathe.frontends.kernels.tile import Tile, applying
from bitlathe.ir.expr import Expr, lift, sqrt
from bitlathe.ir.functions import cos, log
from bitlathe.ir.types import f32, i32, u32, u64

_MULTIPLIERS: Final = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS: Final = 0x9E3779B9, 0xBB67AE85
_ROUNDS: Final = 10


def random_bits(seed: Any, counter: Any) -> Tile:
    """A u32 for each integer of `counter`, such as an element's offset."""
    return applying(lambda *given: _philox(*given)[0], seed, counter)


def random(seed: Any, counter: Any) -> Tile:
    """An f32 from 0 up to 1, but not 1, for each integer of `counter`."""
    return applying(lambda *given: _uniform(_philox(*given)[0]), seed, counter)


def random_normal(seed: Any, counter: Any) -> Tile:
    """An f32 from the standard normal distribution, for each integer of `counter`."""

    def normal(*given: numbers.Operand) -> Expr:
        radius, angle, *_ = map(_uniform, _philox(*given))
        return sqrt(-2 * log(1 - radius)) * cos(angle * math.tau)

    return applying(normal, seed, counter)


def _uniform(bits: Expr) -> Expr:
    return (bits >> 8).cast(i32).cast(f32) * 2**-24


def _philox(seed: numbers.Operand, counter: numbers.Operand) -> tuple[Expr, ...]:
    def halves(word: Expr) -> tuple[Expr, Expr]:
        return word.cast(u32), (word >> 32).cast(u32)

    if not (numbers.type_of(seed).is_integer and numbers.type_of(counter).is_integer):
        raise KernelError("a seed and a counter must be integers. Convert them.")
    key, words = halves(lift(seed, u64).cast(u64)), (*halves(lift(counter, u64).cast(u64)), lift(0, u32), lift(0, u32))
    for turn in range(_ROUNDS):
        (low_0, high_0), (low_2, high_2) = (halves(words[2 * n].cast(u64) * _MULTIPLIERS[n]) for n in (0, 1))
        first, second = (part + turn * step for part, step in zip(key, _KEY_STEPS, strict=True))
        words = high_2 ^ words[1] ^ first, low_2, high_0 ^ words[3] ^ second, low_0
    return words
