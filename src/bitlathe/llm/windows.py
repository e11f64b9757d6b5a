"""Which layers attend through a sliding window."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Final

from bitlathe.checkpoints.config import Config

_FULL: Final = "full_attention"
_SLIDING: Final = "sliding_attention"


@dataclass(frozen=True, slots=True)
class Windows:
    """Sliding-window attention: in these `layers`, a token sees the last `length` positions, its own included."""

    length: int | None = None
    layers: Container[int] = ()

    @staticmethod
    def read(config: Config, count: int, length: int | None, first: int = 0) -> "Windows":
        """The windows of `count` layers: those from `first` on slide, unless the config lists each layer's type."""
        if "layer_types" not in config:
            return Windows(length, range(first, count))
        types, allowed = config.items("layer_types", str, count), (_FULL, _SLIDING) if length else (_FULL,)
        if not set(types) <= set(allowed):
            reason = "" if length else ", as no sliding window is in use"
            raise config.invalid("layer_types", f"{' or '.join(map(repr, allowed))} for each layer{reason}")
        return Windows(length, {layer for layer, type in enumerate(types) if type == _SLIDING})

    def of(self, layer: int) -> int | None:
        return self.length if layer in self.layers else None
