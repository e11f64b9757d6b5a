"""The target of this machine, and targets by name."""

from functools import cache
from typing import Final

import llvmlite.binding as llvm

from bitlathe.errors import TargetError
from bitlathe.targets import x86
from bitlathe.targets.accelerators import ACCELERATORS
from bitlathe.targets.cores import data_cache, usable_cores
from bitlathe.targets.cpu import Caches, Cpu, Family
from bitlathe.targets.portable import portable
from bitlathe.targets.target import Target

_USUAL_CACHES: Final = Caches((32, 256, 8192))


@cache
def host() -> Cpu:
    family = next((family for family in x86.FAMILIES if not _missing_features(family)), _portable())
    usual = zip(_USUAL_CACHES.kib, _USUAL_CACHES.ways, strict=True)
    caches = Caches(*zip(*(data_cache(level) or default for level, default in enumerate(usual, 1)), strict=True))
    return Cpu.of(llvm.get_host_cpu_name(), llvm.get_process_triple(), family, caches, usable_cores())


def describe_target(name: str | Target | None) -> Target:
    """Any target, whether or not this machine can run its code. The default is the host."""
    if isinstance(name, Target):
        return name
    if name is None or name == host().name:
        return host()
    cpus = {"generic": (_portable(), _USUAL_CACHES), **x86.CPUS}
    key = name.lower() if isinstance(name, str) else ""
    if key in ACCELERATORS:
        return ACCELERATORS[key]
    if key not in cpus:
        known = ", ".join([*cpus, *ACCELERATORS])
        raise TargetError(f"unknown target {name!r}. Leave it out for this machine, or use one of {known}.")
    return Cpu.of(key, llvm.get_process_triple(), *cpus[key], usable_cores())


def find_target(name: str | Target | None) -> Cpu:
    """The named target, if this machine can run its code."""
    target = describe_target(name)
    if not isinstance(target, Cpu):
        raise TargetError(f"{target.name} is scheduled and simulated, not run. Pass it to explain, or run on a CPU.")
    if missing := _missing_features(target.family):
        raise TargetError(f"code for {name} needs {', '.join(missing)}, which this machine lacks. Use {host().name}.")
    return target


def runnable_targets() -> list[str]:
    return ["generic", *(name for name, (family, _) in x86.CPUS.items() if not _missing_features(family))]


@cache
def _portable() -> Family:
    return portable(llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64"))


def _missing_features(family: Family) -> list[str]:
    return [feature for feature in family.features if feature not in _host_features()]


@cache
def _host_features() -> frozenset[str]:
    """LLVM reports a feature only if the operating system saves its registers."""
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot tell on this system.
        return frozenset()
