"""Typed access to a model's config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlathe.errors import ModelError


@dataclass(frozen=True, slots=True)
class Config:
    """A key that is absent or null takes its default; with no default, it is an error."""

    path: Path
    values: dict[str, Any]

    def count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 2**31:
            raise self.invalid(key, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Config(self.path, value)

    def require(self, key: str, *implemented: Any) -> None:
        """Refuse a setting that would change the result. The first of `implemented` is the default."""
        if self._get(key, implemented[0]) not in implemented:
            remedy = "without it" if implemented == (None,) else f"with {' or '.join(map(repr, implemented))}"
            raise ModelError(
                f"{self.path} sets {key} to {self.values[key]!r:.80}, which is not implemented. Use a model {remedy}."
            )

    def invalid(self, key: str, wanted: str) -> ModelError:
        found = f"is {self.values[key]!r:.80}" if key in self.values else "is missing"
        return ModelError(f"{key} {found} in {self.path}. It must be {wanted}.")

    def _get(self, key: str, default: Any) -> Any:
        value = self.values.get(key)
        return default if value is None else value
