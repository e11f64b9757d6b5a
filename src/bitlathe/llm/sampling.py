"""Sampling parameters, and their checks."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from bitlathe.errors import BitlatheError


@dataclass(frozen=True, slots=True)
class Sampling:
    """Sampling parameters. Temperature applies first, then top-k, then top-p. A `top_k` of 0 keeps every token."""

    max_tokens: int
    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1
    seed: int | None = None
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # How many of the likeliest tokens to report, beside the chosen one.

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "seed", "logprobs"):
            if isinstance(value := getattr(self, name), Integral) and int(value) >= 0:
                object.__setattr__(self, name, int(value))  # NumPy's would wrap round.
            elif value is not None or name == "max_tokens":
                raise _invalid(name, value, "a whole number, 0 or more")
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise _invalid("temperature", self.temperature, "0 for greedy decoding, or a positive number")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise _invalid("top_p", self.top_p, "a number above 0 and at most 1")


def stop_strings(stop: Any) -> tuple[str, ...]:
    strings = () if stop is None else tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise _invalid("stop", stop, "a string that is not empty, or a list of them")
    return strings


def _invalid(name: str, value: Any, wanted: str) -> BitlatheError:
    return BitlatheError(f"{name} is {value!r:.80}. Use {wanted}.")
