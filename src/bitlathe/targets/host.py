"""The target of this machine, and targets by name."""

import re
from dataclasses import replace
from functools import cache
from typing import Final

import llvmlite.binding as llvm

from bitlathe.errors import TargetError
from bitlathe.targets import arm, x86
from bitlathe.targets.accelerators import ACCELERATORS
from bitlathe.targets.cores import data_cache, usable_cores
from bitlathe.targets.cpu import Architecture, Caches, Cpu, Family
from bitlathe.targets.cuda_driver import card
from bitlathe.targets.features import host_architecture, host_features, host_triple
from bitlathe.targets.nvidia import GPUS, Gpu
from bitlathe.targets.portable import portable
from bitlathe.targets.target import Target

FAMILIES: Final = (*x86.FAMILIES, *arm.FAMILIES)
CPUS: Final = x86.CPUS | arm.CPUS
EMULATE: Final = "emulate:"
NATIVE: Final = "native"
_GENERIC: Final = "generic"  # The least CPU of this machine's architecture.
_CUDA: Final = re.compile(r"cuda(?::([0-9]{1,4}))?")
_USUAL_CACHES: Final = Caches((32, 256, 8192))


@cache
def host() -> Cpu:
    family = next(family for family in _own_families() if not _lacks(family))
    usual = zip(_USUAL_CACHES.kib, _USUAL_CACHES.ways, strict=True)
    caches = Caches(*zip(*(data_cache(level) or default for level, default in enumerate(usual, 1)), strict=True))
    name = llvm.get_host_cpu_name()
    # A processor whose features are masked is not what its name says.
    return _cpu(name if name != _GENERIC and CPUS.get(name, (family,))[0] is family else NATIVE, family, caches)


def describe_target(name: str | Target | None) -> Target:
    """Any target, whether or not this machine can run its code. The default is the host."""
    if isinstance(name, Target):
        return name
    key = name.lower() if isinstance(name, str) else ""
    if name is None or key in (NATIVE, host().name):
        return host()
    if key in ACCELERATORS:
        return ACCELERATORS[key]
    if gpu := GPUS.get(key.removeprefix(EMULATE)):
        return replace(gpu, name=key)
    if found := _CUDA.fullmatch(key):
        return card(int(found[1] or 0), None)
    cpus, plain = {_GENERIC: (_own_families()[-1], _USUAL_CACHES), **CPUS}, key.removeprefix(EMULATE)
    if plain not in cpus and plain != host().name:
        raise TargetError(
            f"unknown target {name!r:.60}. Leave it out for this machine, or use one of {', '.join([*cpus, *GPUS])}, "
            f"any of them after {EMULATE!r}, cuda or {', '.join(ACCELERATORS)}."
        )
    cpu = _cpu(plain, *cpus[plain]) if plain in cpus else host()
    return cpu if key == plain else replace(cpu, name=key, emulator=host())


def describe_cpu(name: str | Target | None) -> Cpu:
    target = describe_target(name)
    if isinstance(target, Gpu):
        raise TargetError(f"{target.name} is a GPU, and only a CPU will do here. Name one, or leave the target out.")
    if not isinstance(target, Cpu):
        raise TargetError(f"{target.name} is scheduled and simulated, not run. Pass it to explain, or run on a CPU.")
    return target


def find_target(name: str | Target | None, device: int | None = None) -> Cpu | Gpu:
    """The named target, if this machine can run its code. `device` is the GPU that the arrays are on, if any."""
    if device is not None and (name is None or str(name).lower() == "cuda"):
        return card(device, None)
    target = describe_target(name)
    if isinstance(target, Gpu) and not target.is_emulated and target.device is None:
        target = card(device or 0, target.architecture)
    if device is not None and not (isinstance(target, Gpu) and target.device == device):
        raise TargetError(f"the arrays are on cuda:{device}, but the target is {name}. Move them, or leave it out.")
    return target if isinstance(target, Gpu) else find_cpu(target)


def find_cpu(name: str | Target | None) -> Cpu:
    target = describe_cpu(name)
    if lacking := _lacks(target.machine.family):
        raise TargetError(
            f"code for {target.name} needs {', '.join(lacking)}, which this machine lacks or does not allow. "
            f"Leave the target out, or use {EMULATE}{target.name}."
        )
    return target


def can_run(target: Cpu | Gpu) -> bool:
    return (
        not _lacks(target.machine.family)
        if isinstance(target, Cpu)
        else target.is_emulated or target.device is not None
    )


def runnable_targets() -> list[str]:
    return [_GENERIC, *(name for name, (family, _) in CPUS.items() if not _lacks(family))]


def _cpu(name: str, family: Family, caches: Caches) -> Cpu:
    architecture = family.architecture.name
    triple = host_triple() if architecture == host_architecture() else f"{architecture}-unknown-linux-gnu"
    return Cpu.of(name, triple, family, caches, usable_cores())


@cache
def _own_families() -> list[Family]:
    """The families of this machine's architecture, best first. The last needs no feature."""
    known = [family for family in FAMILIES if family.architecture.name == host_architecture()]
    return known or [portable(Architecture(host_architecture()))]


def _lacks(family: Family) -> list[str]:
    if family.architecture.name != host_architecture():
        return [f"an {family.architecture.name} processor"]
    return [feature for feature in family.features if feature not in host_features()]
