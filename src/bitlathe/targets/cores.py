"""The cores, caches and memory that the operating system gives this process."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final

_CPUS: Final = Path("/sys/devices/system/cpu")
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The least of the physical cores, the affinity mask and the cgroup quota: threads that spin must not share."""
    allowed = _allowed_cpus()
    physical = {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    return max(1, min([len(physical), *cgroup_quotas(_CGROUPS, _read(_MEMBERSHIP))]))


def cgroup_quotas(root: Path, membership: str) -> list[int]:
    """Whole CPUs allowed by each cgroup that holds this process. `membership` is the text of /proc/self/cgroup."""
    limits = [
        _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        for group in _cgroups(root, membership, "cpu")
    ]
    pairs = (limit.split() for limit in limits)
    return [int(pair[0]) // int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]


def usable_memory() -> int:
    """The bytes that this process may use: the least of the machine's memory and its cgroups' limits."""
    groups = _cgroups(_CGROUPS, _read(_MEMBERSHIP), "memory")
    limits = [_read(group / "memory.max") or _read(group / "memory.limit_in_bytes") for group in groups]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, limits))])


def data_cache(level: int) -> tuple[int, int] | None:
    """The KiB and the ways of the data cache at a level, if the operating system reports them."""
    for cache in sorted(_CPUS.glob(f"cpu{min(_allowed_cpus())}/cache/index*")):
        figures = _read(cache / "size").removesuffix("K"), _read(cache / "ways_of_associativity")
        is_wanted = _read(cache / "level") == str(level) and _read(cache / "type") != "Instruction"
        if is_wanted and all(figure.isdigit() and int(figure) for figure in figures):
            return int(figures[0]), int(figures[1])
    return None


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cgroups(root: Path, membership: str, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all its ancestors, in version 2 and in version 1."""
    paths = {root: "/", root / controller: "/"}  # By where each hierarchy is mounted.
    for names, path in re.findall(r"^[0-9]+:([^:\n]*):(/.*)", membership, re.MULTILINE):
        if not names:
            paths |= {root: path, root / "unified": path}
        elif controller in names.split(","):
            paths |= {root / controller: path, root / names: path}
    for mount, path in paths.items():
        parts = Path(path).parts[1:]
        while parts and not os.path.isdir(mount.joinpath(*parts)):  # A container mounts its own cgroup as the root.
            parts = parts[1:]
        yield from (mount.joinpath(*parts[:depth]) for depth in range(len(parts), -1, -1))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
