"""The formats that a user asked for, and the one that each of a model's matrices gets from them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Final, TypeAlias

from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError, ModelError
from bitlathe.formats.elements import Int
from bitlathe.formats.format import BF16, F16, F32, Format
from bitlathe.formats.names import activation_format, cache_format, weight_format
from bitlathe.graph.backend import Backend
from bitlathe.quantisers.encoder import Method, checked_method

WeightFormats: TypeAlias = str | Format | Mapping[str, str | Format] | None

EVERY_LAYER: Final = "*"
_HEAD: Final = weight_format("int8_g32")


class Role(Enum):
    """What a matrix is for, which decides its default format."""

    LAYER = auto()
    HEAD = auto()  # The embedding or the output head.
    FRAGILE_HEAD = auto()  # One whose input has a few huge elements, which magnify any rounding of either.


@dataclass(frozen=True, slots=True)
class Precision:
    """The formats of a model's weights, head, activations and KV cache. None stands for the default."""

    weights: Format | None = None
    head: Format | None = None
    activations: Format | None = None
    patterns: tuple[tuple[str, Format], ...] = ()  # The first that matches a matrix overrides `weights`.
    method: Method | None = None
    cache: Format | None = None
    activation_patterns: tuple[tuple[str, Format], ...] = ()  # Likewise, these override `activations`.

    @staticmethod
    def parse(
        weights: WeightFormats = None,
        head: str | Format | None = None,
        activations: WeightFormats = None,
        method: str | None = None,
        cache: str | Format | None = None,
    ) -> "Precision":
        patterns = _by_pattern("weights", weights, weight_format)
        of_inputs = _by_pattern("activations", activations, activation_format)
        return Precision(
            patterns.pop(EVERY_LAYER, None),
            None if head is None else weight_format(head),
            of_inputs.pop(EVERY_LAYER, None),
            tuple(patterns.items()),
            checked_method(method),
            None if cache is None else cache_format(cache),
            tuple(of_inputs.items()),
        )

    def named(self, name: str) -> Format | None:
        return _first_match(self.patterns, name)

    def names(self, name: str, role: Role) -> bool:
        """Whether a matrix is given a format by more than the default for all layers."""
        return bool(self.named(name) or (self.head and role is not Role.LAYER))

    def of_weight(self, name: str, stored: Format, role: Role) -> Format:
        if role is Role.LAYER:
            return self.named(name) or self.weights or stored
        return self.head or self.named(name) or self._default_head(stored, role)

    def _default_head(self, stored: Format, role: Role) -> Format:
        """The head's format if none is given. Its errors reach the logits undiluted, so it keeps more bits."""
        if (weights := self.weights) is None or weights in (stored, F32, F16):
            return weights or stored
        if role is Role.FRAGILE_HEAD:
            return F16 if stored == F32 else stored
        is_fine = weights.element == Int(8) and isinstance(weights.group, int | None)
        return weights if is_fine or not weights.is_scaled else stored if stored.is_scaled else _HEAD

    def of_activations(self, name: str, weight: Format, stored: Stored, default: Format) -> Format:
        """A matrix's input format: the user's, or the checkpoint's if the weight is as stored, or the default."""
        own = _first_match(self.activation_patterns, name) or self.activations
        wish = own or (stored.activations if weight == stored.format else None)
        if isinstance(wish, str):
            raise ModelError(
                f"the model's config sets {wish} in a way that is not implemented. To run its weights without that, "
                "choose the activations yourself, as with --activations int8_g32."
            )
        return wish or default

    def of_cache(self, stored: Format | None, backend: Backend) -> Format:
        """The KV cache's format, given that of most `stored` weights. A model in f32 is rounded nowhere.

        Tensor cores round the queries to the cache's type, so where that is done in bf16 the cache is in bf16 too.
        """
        if self.cache or (self.weights or stored) == F32:
            return self.cache or F32
        return BF16 if backend.float_activations == BF16 and self.activations in (None, BF16) else F16

    def rounds_attention(self, stored: Format | None, backend: Backend) -> bool:
        """Whether attention may round its queries and weights to the cache's type. By default, never to f16."""
        if self.activations:
            return self.activations != F32
        return (self.weights or stored) != F32 and self.of_cache(stored, backend) == backend.float_activations != F32

    def check_patterns(self, names: Collection[str]) -> None:
        for pattern, _ in (*self.patterns, *self.activation_patterns):
            if not any(_matches(pattern, name) for name in names):
                examples = ", ".join(list(names)[:3])
                raise FormatError(f"the pattern {pattern!r:.80} matches no matrix. They have names such as {examples}.")


def default_activations(weight: Format, backend: Backend, fits_f16: Callable[[], bool]) -> Format:
    """The input format of a matrix for which neither the user nor the checkpoint names one. It cannot overflow.

    bf16 would lose three bits of an f16 weight. So such a weight takes f16 if its input `fits_f16`, and else tf32.
    """
    if weight.is_scaled:
        return backend.activations_for(weight)
    if F32 in (weight, backend.float_activations):
        return F32
    if weight == F16:
        return F16 if fits_f16() else activation_format("tf32")
    return backend.float_activations


def _by_pattern(option: str, given: WeightFormats, parse: Callable[[str | Format], Format]) -> dict[str, Format]:
    formats = given if isinstance(given, Mapping) else {} if given is None else {EVERY_LAYER: given}
    if odd := [pattern for pattern in formats if not isinstance(pattern, str)]:
        raise FormatError(f"{option} has the key {odd[0]!r:.40}. Use patterns of names, such as 'down_proj'.")
    return {pattern: parse(format) for pattern, format in formats.items()}


def _first_match(patterns: tuple[tuple[str, Format], ...], name: str) -> Format | None:
    return next((format for pattern, format in patterns if _matches(pattern, name)), None)


def _matches(pattern: str, name: str) -> bool:
    """Whether a shell pattern matches any run of a name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
