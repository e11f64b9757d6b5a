"""Sampling parameters, their checks, and those that a model suggests."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Final

from bitlathe.errors import BitlatheError

# The parameters that shape the distribution, as generation_config.json names them too.
SUGGESTED: Final = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "repetition_window"),
)
_MOST_REPLIES: Final = 4096
_MOST_CHANGE: Final = 100  # Of a logit, by one bias or penalty.


@dataclass(frozen=True, slots=True)
class Sampling:
    """Penalties and biases apply first, then the temperature, top-k, top-p and min-p. A `top_k` of 0 keeps all."""

    max_tokens: int
    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1
    seed: int | None = None
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # How many of the likeliest tokens to report, beside the chosen one.
    min_p: float = 0  # Of the likeliest token's probability.
    frequency_penalty: float = 0  # Taken from a token's logit for each time that it was generated.
    presence_penalty: float = 0  # Taken once, if it was.
    repetition_penalty: float = 1  # Divides a positive logit of any token in the text, and multiplies a negative one.
    repetition_window: int | None = None  # The last tokens that the three penalties count. By default, all.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    echo: bool = False  # Whether the prompt is part of the reply.
    n: int = 1  # The replies to each prompt.

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "seed", "logprobs", "repetition_window"):
            if isinstance(value := getattr(self, name), Integral) and int(value) >= 0:
                object.__setattr__(self, name, int(value))  # NumPy's would wrap round.
            elif value is not None or name == "max_tokens":
                raise _invalid(name, value, "a whole number, 0 or more")
        if not (isinstance(self.n, Integral) and 0 < self.n <= _MOST_REPLIES):
            raise _invalid("n", self.n, f"a whole number from 1 to {_MOST_REPLIES}")
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise _invalid("temperature", self.temperature, "0 for greedy decoding, or a positive number")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise _invalid("top_p", self.top_p, "a number above 0 and at most 1")
        changes = dict.fromkeys(("frequency_penalty", "presence_penalty"), (-_MOST_CHANGE, _MOST_CHANGE))
        for name, (low, high) in {"min_p": (0, 1), "repetition_penalty": (0.01, 100), **changes}.items():
            if not (isinstance(value := getattr(self, name), Real) and low <= float(value) <= high):
                raise _invalid(name, value, f"a number from {low} to {high}")
        if not (isinstance(self.logit_bias, Mapping) and all(map(_is_bias, self.logit_bias.items()))):
            raise _invalid("logit_bias", self.logit_bias, "a dictionary from token ids to numbers from -100 to 100")

    @property
    def changes_logits(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1 or self.logit_bias)


def suggested_sampling(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a model's generation_config.json sets of `SUGGESTED`. A value such as -1, for "off", is dropped."""
    settings = {}
    for name in (name for name in SUGGESTED if config.get(name) is not None):
        with suppress(BitlatheError):
            settings[name] = getattr(Sampling(0, **{name: config[name]}), name)
    if "do_sample" in config:
        return {"temperature": 1, **settings} if config["do_sample"] else {**settings, "temperature": 0}
    return settings


def stop_strings(stop: Any) -> tuple[str, ...]:
    strings = () if stop is None else tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise _invalid("stop", stop, "a string that is not empty, or a list of them")
    return strings


def _is_bias(entry: tuple[Any, Any]) -> bool:
    token, bias = entry
    return isinstance(token, Integral) and isinstance(bias, Real) and abs(float(bias)) <= _MOST_CHANGE


def _invalid(name: str, value: Any, wanted: str) -> BitlatheError:
    return BitlatheError(f"{name} is {value!r:.80}. Use {wanted}.")
