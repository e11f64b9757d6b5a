"""GGUF's settings and tensors for RoPE, as a config's `rope_parameters`."""

from collections.abc import Mapping
from typing import Any, Final

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.file import Tensor
from bitlathe.errors import ModelError
from bitlathe.formats.codec import decode

_DIVISORS: Final = "rope_freqs.weight"
_LONGROPE: Final = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
ROPE_TENSORS: Final = (_DIVISORS, *_LONGROPE.values())

_KIND: Final = "rope.scaling.type"
_FACTORS: Final = ("rope.scaling.factor", "rope.scale_linear")
_AMPLITUDE: Final = "rope.scaling.attn_factor"
_ORIGINAL: Final = "rope.scaling.original_context_length"
_EXTRAPOLATION: Final = "rope.scaling.yarn_ext_factor"
TRUNCATE: Final = "rope.scaling.yarn_truncate"
_YARN: Final = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
ROPE_KEYS: Final = (
    *("rope.freq_base", "rope.dimension_count", "rope.scaling.finetuned"),
    *(_KIND, *_FACTORS, _AMPLITUDE, _ORIGINAL, _EXTRAPOLATION, TRUNCATE, *_YARN.values()),
)
ORIGINAL: Final = "original_max_position_embeddings"


def rope_parameters(settings: Config, tensors: Mapping[str, Tensor], size: int) -> dict[str, Any]:
    """The parameters for a rotation of `size` elements of each head."""

    def table(name: str) -> list[float]:
        if (tensor := tensors.get(name)) is None or tensor.shape != (size // 2,):
            raise ModelError(f"{name} in {settings.source} is missing or does not fit the head size. Convert it again.")
        return [*map(float, decode(tensor.type.unpack(tensor.data[:].reshape(1, -1)))[0])]

    kind = settings.require(_KIND, "linear", "none", "yarn", "longrope")
    factor = next((settings.number(key) for key in _FACTORS if kind != "none" and settings.values.get(key)), 1)
    plain: dict[str, Any] = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", 10000)}
    if settings.values.get(_ORIGINAL):
        plain[ORIGINAL] = settings.count(_ORIGINAL)
    if kind == "longrope" or tensors.keys() & _LONGROPE.values():
        if factor != 1 or _DIVISORS in tensors:
            raise ModelError(f"{settings.source} has LongRoPE and another scaling, which is not implemented.")
        tables = {key: table(name) for key, name in _LONGROPE.items()}
        return plain | tables | {"rope_type": "longrope", "attention_factor": settings.number(_AMPLITUDE, 1)}
    settings.require(_AMPLITUDE, 1)
    if _DIVISORS in tensors:  # Llama 3's scaling and Gemma 4's are stored as their result.
        settings.require(_KIND, "linear", "none")
        divisors = [divisor * factor for divisor in table(_DIVISORS)]
        return plain | {"rope_type": "divisors", "factor": factor, "divisors": divisors}
    if kind == "yarn":
        return plain | {"rope_type": "yarn", "factor": factor} | _yarn(settings)
    return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}


def _yarn(settings: Config) -> dict[str, Any]:
    settings.require(_EXTRAPOLATION, 1)
    values = {key: settings.number(own) for key, own in _YARN.items() if settings.values.get(own)}
    # The converter drops `mscale`, and llama.cpp takes it to be 1.
    return values | {"truncate": settings.flag(TRUNCATE, True)} | ({"mscale": 1} if "mscale_all_dim" in values else {})
