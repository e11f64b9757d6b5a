"""The cores, caches and memory that the operating system gives this process."""

import os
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
    limits = [f"{_read(root / 'cpu/cpu.cfs_quota_us')} {_read(root / 'cpu/cpu.cfs_period_us')}"]
    limits += _at_every_level(root, membership, "cpu.max")
    pairs = (limit.split() for limit in limits)
    return [int(pair[0]) // int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]


def usable_memory() -> int:
    """In bytes: the least of the machine's, and of the limit of each cgroup that holds this process."""
    limits = [_read(_CGROUPS / "memory/memory.limit_in_bytes")]
    limits += _at_every_level(_CGROUPS, _read(_MEMBERSHIP), "memory.max")
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, limits))])


def data_cache(level: int) -> tuple[int, int] | None:
    """Its KiB and its ways."""
    for cache in sorted(_CPUS.glob(f"cpu{min(_allowed_cpus())}/cache/index*")):
        figures = _read(cache / "size").removesuffix("K"), _read(cache / "ways_of_associativity")
        is_wanted = _read(cache / "level") == str(level) and _read(cache / "type") != "Instruction"
        if is_wanted and all(figure.isdigit() and int(figure) for figure in figures):
            return int(figures[0]), int(figures[1])
    return None


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _at_every_level(root: Path, membership: str, file: str) -> list[str]:
    own = Path(next((line[4:] for line in membership.splitlines() if line.startswith("0::/")), ""))
    return [_read(root / folder / file) for folder in (own, *own.parents)]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
