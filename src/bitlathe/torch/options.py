"""What `torch.compile(..., options=...)` may say."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from bitlathe.errors import BitlatheError
from bitlathe.formats.format import Format
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.targets.host import describe_target


@dataclass(frozen=True, slots=True)
class Options:
    weights: Format | None = None
    activations: Format | None = None
    fallback: bool = True
    target: str | None = None
    freeze: bool = False

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> "Options":
        given, known = given or {}, [field.name for field in fields(Options)]
        if unknown := [name for name in given if name not in known]:
            raise BitlatheError(f"the bitlathe back end has no option {unknown[0]!r}. It has {', '.join(known)}.")
        weights, activations, target = given.get("weights"), given.get("activations"), given.get("target")
        switches = {"fallback": given.get("fallback", True), "freeze": given.get("freeze", weights is not None)}
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise BitlatheError(f"the option {name} is {value!r}. Use True or False.")
        if target is not None:
            describe_target(target)
        return Options(
            None if weights is None else weight_format(weights),
            None if activations is None else activation_format(activations),
            target=target,
            **switches,
        )
