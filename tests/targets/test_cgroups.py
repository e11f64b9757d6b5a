"""The limits of cgroups, in folders laid out as Linux lays them out."""

import pytest

from bitlathe.targets import cores

# The membership, the folder of the process's cgroup, and that of one of its ancestors.
LAYOUTS = {
    "v2": ("0::/a/b/c", "a/b/c", "a"),
    "v2 in a container": ("0::/docker/id/a/b", "a/b", "."),
    "v2 beside v1": ("1:pids:/\n0::/a/b", "unified/a/b", "unified/a"),
    "v1": ("3:cpuset:/x\n2:{0}:/a/b:c\n0::/", "{0}/a/b:c", "{0}/a"),
    "v1 mounted with another": ("2:{0},other:/a/b\n1:name=systemd:/x", "{0},other/a/b", "{0},other/a"),
    "v1 in a container": ("2:other,{0}:/docker/id/a/b", "{0}/a/b", "{0}"),
}


@pytest.mark.parametrize("tightest", ["own", "ancestor"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_of_any_level_holds(layout, tightest, tmp_path, monkeypatch):
    def limit(controller, folder, cpus, memory):
        if layout.startswith("v2"):
            files = {"cpu.max": f"{cpus * 1000 + 500} 1000", "memory.max": memory}
        else:
            files = {"cpu.cfs_quota_us": cpus * 1000 + 500, "cpu.cfs_period_us": 1000, "memory.limit_in_bytes": memory}
        (folder := tmp_path / folder.format(controller)).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            if name.startswith(controller):
                (folder / name).write_text(f"{text}\n")

    membership, own, ancestor = LAYOUTS[layout]
    for controller in ("cpu", "memory"):
        limit(controller, own if tightest == "own" else ancestor, 3, 1 << 20)
        limit(controller, ancestor if tightest == "own" else own, 5, 1 << 22)
        limit(controller, f"{ancestor}/sibling", 1, 1)
    (tmp_path / "membership").write_text(f"{membership.format('cpu')}\n{membership.format('memory')}\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_allowed_cpus", lambda: set(range(10_000, 10_008)))
    assert (cores.usable_cores(), cores.usable_memory()) == (3, 1 << 20)


def test_a_quota_of_minus_one_is_none(tmp_path):
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text("-1\n")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    assert cores.cgroup_quotas(tmp_path, "1:cpu:/\n") == []
