"""The angles of rotary position embeddings."""

import numpy as np
from numpy.typing import NDArray

from bitlathe.llm.config import Config


def rope_frequencies(config: Config, head_size: int) -> NDArray[np.float32]:
    """Radians per position, for each pair of a head's elements. The rounding follows transformers' f32."""
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for section in (config, rope):
        section.require("partial_rotary_factor", 1)
    kind_key = "rope_type" if "rope_type" in rope.values else "type"
    rope.require(kind_key, "default")
    theta = np.float32(rope.number("rope_theta", config.number("rope_theta", 10000)))
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    return np.reciprocal((np.float64(theta) ** exponents).astype(np.float32))


def turns(frequencies: NDArray[np.float32], positions: range) -> NDArray[np.float32]:
    """For each position, the cosines and then the sines."""
    angles = np.outer(np.array(positions, np.float32), frequencies).astype(np.float64)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
