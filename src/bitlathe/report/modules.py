"""What the torch.compile back end makes of a module: its groups, and what it leaves to PyTorch."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitlathe.backends.registry import backend_for
from bitlathe.errors import BitlatheError
from bitlathe.graph.groups import Group
from bitlathe.graph.pipeline import Lowering, lower
from bitlathe.report.findings import Fallback
from bitlathe.targets.host import describe_target, find_target
from bitlathe.targets.target import Target
from bitlathe.torch.examples import arguments_of, name_of, tracing, uncompiled
from bitlathe.torch.inspect import lowered
from bitlathe.torch.options import Options


@dataclass(frozen=True, slots=True)
class Divided:
    name: str
    target: Target
    groups: list[Group]  # Of every call. The work on constants is done once, and is left out.
    fallbacks: list[Fallback]


def of_module(module: Any, examples: Any, options: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> Divided:
    """The `keywords` are options too, unless they are None."""
    if not isinstance(options, Mapping | None):
        raise BitlatheError(f"options is {options!r:.40}. Pass the dict that torch.compile would take.")
    named = {name: value for name, value in keywords.items() if value is not None}
    if twice := named.keys() & (options or {}):
        raise BitlatheError(f"{min(twice)} is given both in options and beside them. Leave out one.")
    module, chosen = uncompiled(module), Options.parse({**(options or {}), **named})
    with tracing(module):
        found = lowered(module, *arguments_of(examples), chosen)
    gpu = next((call.device.index for call in found.calls if call.device.type == "cuda"), None)
    target = find_target(None, gpu) if chosen.target is None else describe_target(chosen.target)
    groups, backend = list[Group](), backend_for(target)
    for call in found.calls:
        constants = [buffer for buffer in call.constants if not buffer.format]
        groups += lower(
            call.graph, backend, Lowering(constants, call.unfrozen, chosen.weights, chosen.activations, is_network=True)
        ).steps
    fallbacks = [Fallback(each.operator, count, each.reason) for each, count in Counter(found.fallbacks).items()]
    return Divided(name_of(module), target, groups, fallbacks)
