"""The angles of rotary position embeddings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.checkpoints.config import Config
from bitlathe.errors import ModelError

Frequencies: TypeAlias = NDArray[np.float32]

ORIGINAL: Final = "original_max_position_embeddings"
_PARTIAL: Final = "partial_rotary_factor"
_LONGEST_CONTEXT: Final = 1 << 24  # Past it, f32 cannot tell positions apart.


@dataclass(frozen=True, slots=True, eq=False)
class Rope:
    """A rotation of the start of each head, which pairs element i with element `i + len(frequencies)`."""

    frequencies: Frequencies  # In radians per position.
    context: int  # As scaling lengthens it.
    amplitude: float = 1  # Of the cosines and the sines.
    short: "Rope | None" = None  # LongRoPE's: what a sequence takes instead, as long as it fits that one's context.


@dataclass(frozen=True, slots=True)
class _Unscaled:
    """What a kind of scaling starts from."""

    settings: Config
    frequencies: Frequencies
    theta: float
    context: int  # As the config states it.

    @property
    def original(self) -> int:
        """The context before scaling."""
        return self.settings.count(ORIGINAL, self.context)

    @property
    def factor(self) -> float:
        """The factor of YaRN or LongRoPE, which may be left to follow from the two contexts."""
        return self.settings.number("factor", self.context / self.original)

    def divided(self, key: str) -> Frequencies:
        """The frequencies, each divided by its entry in that list."""
        return np.divide(self.frequencies, self.settings.numbers(key, len(self.frequencies)), dtype=np.float32)

    def lengthened(self, factor: float) -> int:
        return max(self.context, min(int(self.original * factor), _LONGEST_CONTEXT))


def _linear(plain: _Unscaled) -> Rope:
    factor = plain.settings.number("factor")
    return Rope(plain.frequencies / factor, plain.lengthened(factor))


def _divisors(plain: _Unscaled) -> Rope:
    """GGUF's form of any scaling: a divisor for each frequency."""
    return Rope(plain.divided("divisors"), plain.lengthened(plain.settings.number("factor", 1)))


def _proportional(plain: _Unscaled) -> Rope:
    """Gemma 4's partial rotation: the pairs are those of a whole head, and the slower ones stand still."""
    pairs = np.arange(len(plain.frequencies))
    is_turning = pairs < int(plain.settings.number(_PARTIAL, 1) * len(pairs))
    return Rope(plain.frequencies * is_turning / plain.settings.number("factor", 1), plain.context)


def _llama3(plain: _Unscaled) -> Rope:
    """Llama 3's scaling: high frequencies stay, low ones are divided by the factor, and those between are blended."""
    settings, factor = plain.settings, plain.settings.number("factor")
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        raise settings.invalid("high_freq_factor", f"more than low_freq_factor, {low}")
    cycles = plain.frequencies * (plain.original / (2 * np.pi))
    # Llama 3 states its longer context itself, and that is no multiple by its factor.
    context = plain.context if plain.original < plain.context else plain.lengthened(factor)
    return Rope(_blended(plain.frequencies, factor, np.clip((cycles - low) / (high - low), 0, 1)), context)


def _yarn(plain: _Unscaled) -> Rope:
    """YaRN: like Llama 3's, but the blend is linear in the pair's index, and scores are sharpened."""
    settings, factor, pairs = plain.settings, plain.factor, len(plain.frequencies)
    cycles = np.array([settings.number("beta_fast", 32), settings.number("beta_slow", 1)])
    first, last = pairs * np.log(plain.original / (2 * np.pi * cycles)) / np.log(plain.theta)
    if settings.flag("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = float(max(first, 0)), float(min(last, 2 * pairs - 1))
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    amplitude = yarn_gain(factor)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        amplitude = yarn_gain(factor, settings.number("mscale")) / yarn_gain(factor, settings.number("mscale_all_dim"))
    frequencies = _blended(plain.frequencies, factor, kept)
    return Rope(frequencies, plain.lengthened(factor), settings.number("attention_factor", amplitude))


def _longrope(plain: _Unscaled) -> Rope:
    """LongRoPE: a divisor for each frequency, from one list for short sequences and another for long ones."""
    settings, factor, original = plain.settings, plain.factor, plain.original
    if original < 2:
        raise settings.invalid(ORIGINAL, "2 or more")
    amplitude = settings.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))
    short = Rope(plain.divided("short_factor"), min(original, plain.context), amplitude)
    return Rope(plain.divided("long_factor"), plain.context, amplitude, short) if original < plain.context else short


def yarn_gain(factor: float, weight: float = 1) -> float:
    """What YaRN multiplies queries and keys by, for a context that is `factor` times as long."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _blended(frequencies: Frequencies, factor: float, kept: Frequencies) -> Frequencies:
    return np.asarray(kept * frequencies + (1 - kept) * frequencies / factor)


_SCALINGS: Final[dict[str, Callable[[_Unscaled], Rope]]] = {
    "default": lambda plain: Rope(plain.frequencies, plain.context),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "divisors": _divisors,
}


def rope_settings(config: Config) -> Config:
    """RoPE's section of a config, with the keys that older configs have outside it."""
    settings = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    return settings.inheriting(config, "rope_theta", _PARTIAL, ORIGINAL)


def rope_kind(settings: Config) -> str:
    return str(settings.require(settings.either("rope_type", "type"), *_SCALINGS))


def read_rope(settings: Config, head_size: int, context: int, may_be_partial: bool) -> Rope:
    """The rotation of heads of this size, for a model that states this context. Rounding follows transformers' f32."""
    if nested := next((key for key, value in settings.values.items() if isinstance(value, dict)), None):
        settings.require(nested, None)
    kind, size = rope_kind(settings), head_size
    if kind != "proportional":
        size = int(size * (settings.number(_PARTIAL, 1) if may_be_partial else settings.require(_PARTIAL, 1)))
        if size % 2 or not 0 < size <= head_size:
            raise settings.invalid(_PARTIAL, f"such that it takes an even number of a head's {head_size} elements")
    theta = settings.number("rope_theta", 10000)
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    with np.errstate(all="ignore"):
        frequencies = np.reciprocal((np.float64(np.float32(theta)) ** exponents).astype(np.float32))
        rope = _SCALINGS[kind](_Unscaled(settings, frequencies, theta, context))
        fastest = np.maximum(rope.frequencies, (rope.short or rope).frequencies)
        if not np.isfinite(fastest * rope.context * np.float32(rope.amplitude)).all():
            raise ModelError(f"RoPE's angles overflow with the base and factors in {settings.source}. Mend them.")
    return rope


def short_context(ropes: Sequence[Rope]) -> int:
    """The most tokens that a sequence can have and still take LongRoPE's short frequencies. With no LongRoPE, 0."""
    return max((rope.short.context for rope in ropes if rope.short), default=0)


def turns(ropes: Sequence[Rope], rows: range) -> NDArray[np.float32]:
    """Rows of RoPE's table, each with the cosines and then the sines of each rotation in turn.

    The positions of short sequences come first, as many as `short_context` gives, and then those of all others.
    """
    positions, short, columns = np.array(rows)[:, None], short_context(ropes), [np.empty((len(rows), 0))]
    is_short, positions = positions < short, np.where(positions < short, positions, positions - short)
    for rope in ropes:
        frequencies = np.where(is_short, (rope.short or rope).frequencies, rope.frequencies)
        angles = (positions.astype(np.float32) * frequencies).astype(np.float64)
        columns += np.cos(angles) * rope.amplitude, np.sin(angles) * rope.amplitude
    return np.concatenate(columns, axis=1).astype(np.float32)
