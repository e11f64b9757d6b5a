"""The target of this machine, and targets by name."""

from functools import cache

import llvmlite.binding as llvm

from bitlathe.errors import TargetError
from bitlathe.targets import x86
from bitlathe.targets.cores import data_cache_kib, usable_cores
from bitlathe.targets.portable import portable
from bitlathe.targets.target import Cache, Family, Target


@cache
def host() -> Target:
    family = next((family for family in x86.FAMILIES if not _missing_features(family)), _portable())
    return _target(llvm.get_host_cpu_name(), family, data_cache_kib(1) or 32, data_cache_kib(2) or 512)


def find_target(name: str | None) -> Target:
    """The named target, if this machine can run its code. The default is the host."""
    if name is None or name == host().name:
        return host()
    table = {"generic": (_portable(), 32, 256), **x86.CPUS}
    if not isinstance(name, str) or name.lower() not in table:
        raise TargetError(f"unknown target {name!r}. Leave it out for this machine, or use one of {', '.join(table)}.")
    target = _target(name.lower(), *table[name.lower()])
    if missing := _missing_features(target.family):
        raise TargetError(f"code for {name} needs {', '.join(missing)}, which this machine lacks. Use {host().name}.")
    return target


def runnable_targets() -> list[str]:
    return ["generic", *(name for name, (family, _, _) in x86.CPUS.items() if not _missing_features(family))]


def _target(name: str, family: Family, l1_kib: int, l2_kib: int) -> Target:
    l1, l2 = Cache(l1_kib << 10, refill=24), Cache(l2_kib << 10, refill=5)
    return Target(name, llvm.get_process_triple(), family, l1, l2, usable_cores())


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
