"""The angles of rotary position embeddings."""

from collections.abc import Callable
from typing import Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.checkpoints.config import Config
from bitlathe.errors import ModelError

Frequencies: TypeAlias = NDArray[np.float32]

_ORIGINAL: Final = "original_max_position_embeddings"
_LONGEST_CONTEXT: Final = 1 << 24  # Past it, f32 cannot tell positions apart.


def _llama3(rope: Config, plain: Frequencies) -> Frequencies:
    """Llama 3's scaling: high frequencies stay, low ones are divided by the factor, and those between are blended."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", f"more than low_freq_factor, {low}")
    cycles = plain * (rope.count(_ORIGINAL) / (2 * np.pi))
    kept = np.clip((cycles - low) / (high - low), 0, 1)
    return np.asarray(kept * plain + (1 - kept) * plain / rope.number("factor"))


_SCALINGS: Final[dict[str, Callable[[Config, Frequencies], Frequencies]]] = {
    "default": lambda rope, plain: plain,
    "linear": lambda rope, plain: plain / rope.number("factor"),
    "llama3": _llama3,
    "divisors": lambda rope, plain: np.divide(plain, rope.numbers("divisors", len(plain)), dtype=np.float32),  # GGUF's.
}


def read_rope(config: Config, head_size: int, context: int) -> tuple[int, Frequencies]:
    """The context as scaling lengthens it, and the radians per position for each pair of a head's elements.

    The rounding follows transformers' f32.
    """
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for section in (config, rope):
        section.require("partial_rotary_factor", 1)
    for layer_type in ("full_attention", "sliding_attention"):  # Settings that differ between layers.
        rope.require(layer_type, None)
    kind = rope.require("rope_type" if "rope_type" in rope else "type", *_SCALINGS)
    if kind == "llama3":
        rope = rope.with_defaults({_ORIGINAL: config.values.get(_ORIGINAL) or context})
        config.require(_ORIGINAL, rope.count(_ORIGINAL))
    original = rope.count(_ORIGINAL, context)
    # Llama 3 states its longer context itself, and that is no multiple by its factor.
    if kind != "default" and not (kind == "llama3" and original < context):
        context = max(context, min(int(original * rope.number("factor", 1)), _LONGEST_CONTEXT))
    theta = np.float32(rope.number("rope_theta", config.number("rope_theta", 10000)))
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    with np.errstate(all="ignore"):
        frequencies = _SCALINGS[kind](rope, np.reciprocal((np.float64(theta) ** exponents).astype(np.float32)))
        if not np.isfinite(frequencies * context).all():
            raise ModelError(f"RoPE's angles overflow with the base and factors in {config.source}. Mend them.")
    return context, frequencies


def turns(frequencies: Frequencies, positions: range) -> NDArray[np.float32]:
    """RoPE's table: for each position, the cosines and then the sines."""
    angles = np.outer(np.array(positions, np.float32), frequencies).astype(np.float64)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
