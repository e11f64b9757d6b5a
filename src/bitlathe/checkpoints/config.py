"""Typed access to a checkpoint's settings: a JSON file, or a GGUF file's metadata."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from bitlathe.errors import ModelError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Config:
    """Settings with typed getters. An absent or null key takes its default; with no default, it is an error.

    Errors name the file, `source`, and the key as `spell` gives it, which is how the user will find it there.
    """

    source: str
    values: Mapping[str, Any]
    spell: Callable[[str], str] = str

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._checked(key, default, _is_count, "a positive whole number"))

    def whole(self, key: str, default: int | None = None) -> int:
        return int(self._checked(key, default, lambda v: type(v) is int and 0 <= v < 2**31, "a whole number"))

    def index(self, key: str, length: int) -> int:
        return int(self._checked(key, None, lambda v: type(v) is int and 0 <= v < length, f"from 0 to {length - 1}"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, _is_number, "a positive number"))

    def optional(self, key: str, read: Callable[["Config", str], T]) -> T | None:
        """A setting for which null or absence means none, read by a getter such as `Config.count`."""
        return read(self, key) if key in self else None

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._checked(key, default, lambda value: isinstance(value, bool), "true or false"))

    def text(self, key: str) -> str:
        return str(self._checked(key, None, lambda value: isinstance(value, str), "text"))

    def counts(self, key: str, *lengths: int) -> tuple[int, ...]:
        is_valid = partial(_is_list, is_item=_is_count, lengths=lengths)
        return tuple(self._checked(key, None, is_valid, f"{' or '.join(map(str, lengths))} positive whole numbers"))

    def pair(self, key: str) -> tuple[int, int]:
        first, second = self.counts(key, 2)
        return first, second

    def numbers(self, key: str, length: int) -> list[float]:
        is_valid = partial(_is_list, is_item=_is_number, lengths=(length,))
        return list(self._checked(key, None, is_valid, f"{length} positive numbers"))

    def items(self, key: str, kind: type[T], *lengths: int) -> list[T]:
        is_valid = partial(_is_list, is_item=lambda item: type(item) is kind, lengths=lengths)
        return list(self._checked(key, None, is_valid, " ".join(["a list of", *map(str, lengths), kind.__name__])))

    def section(self, key: str) -> "Config":
        values = self._checked(key, {}, lambda value: isinstance(value, dict), "an object")
        return Config(self.source, values, lambda inner: f"{self.spell(key)}.{inner}")

    def under(self, prefix: str) -> "Config":
        """The keys that start with `prefix`, without it."""
        values = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Config(self.source, values, lambda key: self.spell(prefix + key))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fill in absent keys. A null one stays null, as that may mean something, such as no sliding window."""
        return replace(self, values={**defaults, **self.values})

    def inheriting(self, outer: "Config", *keys: str) -> "Config":
        """Take these keys from `outer`, where they are absent or null here."""
        taken = {key: outer.values[key] for key in keys if key in outer and key not in self}
        return Config(self.source, {**self.values, **taken}, lambda key: (outer if key in taken else self).spell(key))

    def respelled(self, spellings: Mapping[str, str]) -> "Config":
        """Let each key of `spellings` that is absent stand for the key that it maps to."""
        used = {key: own for key, own in spellings.items() if key not in self}
        values = {key: self.values[own] for key, own in used.items() if own in self.values}
        return Config(self.source, {**self.values, **values}, lambda key: self.spell(used.get(key, key)))

    def either(self, *keys: str) -> str:
        """The first of a setting's spellings that is present, or else the last."""
        return next((key for key in keys if key in self), keys[-1])

    def require(self, key: str, *implemented: Any) -> Any:
        """Refuse a setting that would change the result. The first of `implemented` is the default."""
        value = self.values[key] if key in self else implemented[0]
        if value not in implemented:
            choices = [repr(each) for each in implemented if each not in (None, {})]
            raise ModelError(
                f"{self.source} sets {self.spell(key)} to {value!r:.80}, which is not implemented. "
                f"Use a model {'with ' + ' or '.join(choices) if choices else 'without it'}."
            )
        return value

    def choose(self, key: str, table: Mapping[str, T]) -> T:
        """The entry of `table` that the setting `key` names. There is no default."""
        if key not in self:
            raise self.invalid(key, " or ".join(map(repr, table)))
        return table[self.require(key, *table)]

    def regex(self, key: str, pattern: str, wanted: str) -> re.Pattern[str]:
        """Compile a `pattern` that the setting `key` holds. `wanted` is as for `invalid`."""
        try:
            with warnings.catch_warnings(action="ignore"):  # Of syntax that a later Python may read otherwise.
                return re.compile(pattern)
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise self.invalid(key, f"{wanted} ({error})") from error

    def invalid(self, key: str, wanted: str) -> ModelError:
        found = f"is {self.values[key]!r:.80}" if key in self.values else "is missing"
        return ModelError(f"{self.spell(key)} {found} in {self.source}. It must be {wanted}.")

    def _checked(self, key: str, default: Any, is_valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self.values[key] if key in self else default
        if not is_valid(value):
            raise self.invalid(key, wanted)
        return value


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e38


def _is_list(value: Any, is_item: Callable[[Any], bool], lengths: tuple[int, ...]) -> bool:
    return isinstance(value, list) and (not lengths or len(value) in lengths) and all(map(is_item, value))
