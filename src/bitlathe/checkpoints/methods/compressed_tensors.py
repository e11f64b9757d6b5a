"""compressed-tensors: integers packed or a byte each, FP8, MXFP8, MXFP4 and NVFP4."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import ClassVar, Final

import numpy as np

from bitlathe.checkpoints.assemble import Rows, assemble
from bitlathe.checkpoints.bits import unpack
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.methods.groups import grouped
from bitlathe.checkpoints.methods.static import with_input_scale
from bitlathe.checkpoints.names import loaded_name
from bitlathe.checkpoints.shards import EXPONENTS, FP8, WIDE_FLOATS, Shards
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError, ModelError
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Float, Int
from bitlathe.formats.format import F32, Format, Group, Shape
from bitlathe.formats.names import GROUP_MULTIPLE

_FORMATS: Final = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp8", "mxfp4-pack", "nvfp4-pack")),
    "mixed-precision",
    "dense",
)
_GROUPS: Final[dict[str, Callable[[Config], Group]]] = {
    "tensor": lambda weights: "tensor",
    "channel": lambda weights: None,
    "group": lambda weights: weights.count("group_size"),
    "tensor_group": lambda weights: weights.count("group_size"),
    "block": lambda weights: weights.pair("block_structure"),
}


class CompressedTensors:
    parts: ClassVar[tuple[str, ...]] = tuple(
        f"weight_{part}" for part in ("packed", "shape", "scale", "global_scale", "zero_point", "g_idx")
    )

    def __init__(self, settings: Config) -> None:
        settings.require("format", *_FORMATS)
        settings.require("transform_config", None, {})
        settings.require("moe_sparsity_config", None, {})
        settings.section("sparsity_config").require("format", "dense")
        self._source, self._schemes = settings.source, dict[str, _Scheme]()
        groups, patterns = settings.section("config_groups"), dict[str, re.Pattern[str]]()
        for group in map(groups.section, groups.values):
            group.require("format", *_FORMATS)
            if "weights" in group:
                scheme = _Scheme(
                    group.section("weights"), _activations(settings, group), group.spell("input_activations")
                )
                self._schemes |= dict.fromkeys(group.items("targets", str), scheme)
                patterns |= _compiled_targets(group)
        self._patterns = sorted(patterns.items())

    def weight(self, shards: Shards, layer: str) -> Stored:
        """A layer's weight, by the scheme that targets its name, or else a pattern, or else its class.

        The writer knew the layer by its stored name or by transformers' own, and not by the canonical one.
        """
        stored = shards.origins.get(f"{layer}.weight_scale", layer).removesuffix(".weight_scale")
        names = stored, loaded_name(stored)
        patterns = (target for name in names for target, pattern in self._patterns if pattern.match(name))
        for target in (*names, *patterns, "Embedding" if "embed" in layer else "Linear"):
            if target in self._schemes:
                scheme = self._schemes[target]
                weight, inputs = scheme.weight(shards, layer), scheme.activations
                if isinstance(inputs, Format) and inputs.group == "tensor":
                    return with_input_scale(weight, shards, layer, inputs.element, scheme.setting)
                return replace(weight, activations=inputs)
        raise ModelError(f"{stored} is quantised, but no config_groups entry in {self._source} targets it. Mend that.")


class _Scheme:
    def __init__(self, weights: Config, activations: Format | str | None, setting: str) -> None:
        self.activations, self.setting = activations, setting  # `setting` is the config's key for `activations`.
        weights.require("dynamic", False)
        weights.require("sub_block_structure", None)
        self._is_float = weights.require("type", "int", "float") == "float"
        self._bits = int(weights.require("num_bits", *((8, 4) if self._is_float else range(8, 0, -1))))
        self._is_symmetric = bool(weights.require("symmetric", *((True,) if self._is_float else (True, False))))
        self._is_reordered = weights.values.get("actorder") in ("group", "dynamic", True)
        self._is_nested = weights.values.get("strategy") == "tensor_group"
        self._group = weights.choose("strategy", _GROUPS)(weights)

    def weight(self, shards: Shards, layer: str) -> Stored:
        name = f"{layer}.weight"
        shape, element, codes = self._floats(shards, name) if self._is_float else self._integers(shards, name)
        parts = {"scale": self._scale(shards, name)}
        if not self._is_symmetric:
            parts["zero"] = self._zero(shards, name, parts["scale"].shape)
        if self._is_reordered or f"{name}_g_idx" in shards.tensors:
            groups = shards.get(f"{name}_g_idx", ["I32", "I64"], shape[1:]).read()
            if (groups != -1).any():  # All -1 marks a g_idx that was never filled in.
                return grouped(shape, element, codes, groups, **parts)
        return assemble(shape, element, codes, self._group, **parts)

    def _floats(self, shards: Shards, name: str) -> tuple[Shape, Int | Float, Rows]:
        if self._bits == 8:
            raw = shards.get(name, FP8, (None, None))
            return (raw.shape[0], raw.shape[1]), FP8[raw.dtype], raw.rows
        pairs = shards.get(f"{name}_packed", ["U8"], (None, None))
        columns = 2 * pairs.shape[1]
        return (pairs.shape[0], columns), Float(2, 1), lambda rows: unpack(pairs.rows(rows), 4, columns)

    def _integers(self, shards: Shards, name: str) -> tuple[Shape, Int | Float, Rows]:
        """An integer weight's shape, element and codes. With zero points, which share their offset, it is unsigned."""
        element = Int(self._bits, signed=self._is_symmetric)
        if f"{name}_packed" not in shards.tensors:
            raw = shards.get(name, ["I8"], (None, None))
            return (raw.shape[0], raw.shape[1]), element, lambda rows: self._offset(raw.rows(rows), name)
        rows, columns = shards.get(f"{name}_shape", ["I32", "I64"], (2,)).read().tolist()
        packed = shards.get(f"{name}_packed", ["I32"], *((rows, words) for words in self._lengths(columns)))
        return (rows, columns), element, lambda some: self._unpack(packed.rows(some), columns)

    def _scale(self, shards: Shards, name: str) -> Stored:
        if not self._is_nested:
            return shards.get(f"{name}_scale", WIDE_FLOATS | EXPONENTS).as_scales()
        scales = shards.get(f"{name}_scale", FP8, (None, None))
        divisor = shards.get(f"{name}_global_scale", ["F32"], (), (1,)).read().reshape(1, 1)
        if not 1e-38 < divisor.item() < np.inf:
            raise FormatError(f"its global scale is {divisor.item()}. Download it again.")
        factor = assemble((1, 1), F32.element, (1 / divisor).__getitem__)
        return assemble(scales.shape, FP8[scales.dtype], scales.rows, "tensor", scale=factor)

    def _zero(self, shards: Shards, name: str, shape: tuple[int, ...]) -> Stored:
        """A weight's zero points. Packed ones run along the output axis."""
        key, element = f"{name}_zero_point", Int(self._bits, signed=False)
        if shards.get(key, ["I8", "I32"]).dtype == "I8":
            values = replace(shards.get(key, None, shape, *([(), (1,)] if shape == (1, 1) else [])), shape=shape)
            return assemble(shape, element, lambda rows: self._offset(values.rows(rows), key))
        packed = shards.get(key, None, *((words, shape[1]) for words in self._lengths(shape[0])))
        unpacked = cache(lambda: self._unpack(packed.read().T, shape[0]).T)
        return assemble(shape, element, lambda rows: unpacked()[rows])

    def _lengths(self, count: int) -> list[int]:
        """The words that `count` codes may take: as a bit stream, or as in old releases, with whole codes in a word."""
        return sorted({-(-count * self._bits // 32), -(-count // (32 // self._bits))})

    def _unpack(self, words: Array, count: int) -> Array:
        if words.shape[1] == self._lengths(count)[0]:
            return unpack(words, self._bits, count)
        return unpack(words[..., None], self._bits, 32 // self._bits).reshape(len(words), -1)[:, :count]

    def _offset(self, values: Array, name: str) -> Array:
        codes: Array = values.view(np.uint8) + (1 << self._bits - 1)
        if codes.max(initial=0) >= 1 << self._bits:
            raise ModelError(f"{name} holds integers of more than {self._bits} bits. Use the config that it came with.")
        return codes


def _activations(settings: Config, group: Config) -> Format | str | None:
    """The format of a group's inputs (symmetric and of 8 bits), or else the key that is not implemented."""
    for section, key in ((settings, "kv_cache_scheme"), (group, "output_activations")):
        if key in section:
            return section.spell(key)
    if "input_activations" not in group:
        return None
    inputs = group.section("input_activations")
    given, strategy = inputs.values.get, inputs.values.get("strategy")
    width = inputs.count("group_size") if strategy == "group" else None
    is_plain = given("num_bits") == 8 and given("symmetric", True) and not given("scale_dtype")
    strategies = ("token", "group") if given("dynamic") is True else () if given("dynamic") else ("tensor",)
    if not is_plain or strategy not in strategies or (width or 0) % GROUP_MULTIPLE:
        return group.spell("input_activations")
    element = Float(4, 3) if inputs.require("type", "int", "float") == "float" else Int(8)
    return Format(element, "tensor" if strategy == "tensor" else width, F32)


def _compiled_targets(group: Config) -> dict[str, re.Pattern[str]]:
    texts = (target for target in group.items("targets", str) if target.startswith("re:"))
    return {text: group.regex("targets", text.removeprefix("re:"), "names and regular expressions") for text in texts}
