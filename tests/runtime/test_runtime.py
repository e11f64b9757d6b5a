import os
import time
import weakref
from collections import deque
from pathlib import Path

import numpy as np
import pytest

from bitlathe.backends.cpu.program import CpuProgram
from bitlathe.backends.cpu.table import Launch
from bitlathe.codegen.pipeline import compile_kernel
from bitlathe.errors import BitlatheError, TargetError
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Op, Size
from bitlathe.ir.types import i64
from bitlathe.runtime import cache, loader
from bitlathe.runtime.loader import load_kernel
from bitlathe.runtime.pool import thread_count
from bitlathe.targets import host
from bitlathe.targets.cores import cgroup_quotas
from tests.support.commands import python

LINEAR = """
import numpy as np, bitlathe as bl
w = bl.quantize(np.ones((300, 64)), "f32")
def check():
    assert (bl.linear(np.ones((40, 64), np.float32), w) == 64).all()
check()
"""


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_task_runs_once_and_each_wave_sees_the_last(threads):
    k, n = Builder(), Size("n")
    a, b, c = (array(name, i64, n) for name in "abc")
    for i in k.parallel(n):
        k.store(b[i], a[n - 1 - i] % 1000 + 1, Op.ADD)
    native = load_kernel("test: add mirrored", lambda: k.kernel("mirror"), host.host())
    waves = [[Launch(native, (b, a, n)), Launch(native, (c, a, n))], [Launch(native, (a, b, n))]] * 50
    program = CpuProgram(waves, [])
    for count in (0, 1, 2, 5, 64, 1001):
        arrays = {buffer: np.arange(count) for buffer in (a, b, c)}
        x, y = np.arange(count), np.arange(count)
        for _ in range(50):
            y += x[::-1] % 1000 + 1
            x += y[::-1] % 1000 + 1
        time.sleep(0.01)  # Lets the workers fall asleep.
        program(arrays, threads)
        np.testing.assert_array_equal(list(arrays.values()), [x, y, y])


def test_a_forked_child_gets_threads_of_its_own():
    fork = "import os, sys\nif os.fork() == 0:\n    check()\n    sys.exit(7)\ncheck()\nprint(os.wait()[1] >> 8)"
    result = python(LINEAR + fork, BITLATHE_THREADS="2")
    assert (result.returncode, result.stdout) == (0, "7\n"), result.stderr


def test_a_child_forked_while_another_thread_computes_does_not_hang():
    fork = """
import os, signal, threading
done = threading.Event()
def work():
    while not done.is_set():
        check()
thread = threading.Thread(target=work)
thread.start()
for _ in range(20):
    if os.fork() == 0:
        signal.alarm(10)
        check()
        os._exit(0)
    print(os.wait()[1], end="")
done.set()
"""
    result = python(LINEAR + fork)
    assert result.stdout == "0" * 20, result.stderr


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_thread_count_is_named(value, monkeypatch):
    monkeypatch.setenv("BITLATHE_THREADS", value)
    with pytest.raises(BitlatheError, match="BITLATHE_THREADS"):
        thread_count(None)


def test_cgroup_quotas_are_rounded_down_at_every_level(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "a/cpu.max").write_text("250000 100000\n")
    (tmp_path / "a/b/cpu.max").write_text("800000 100000\n")
    assert cgroup_quotas(tmp_path, "0::/a/b\n") == [8, 2]
    assert cgroup_quotas(tmp_path, "") == []


def test_a_target_that_the_host_lacks_is_an_error(monkeypatch):
    name = "znver3" if host.host().name == "haswell" else "haswell"
    monkeypatch.setattr(host, "host_features", frozenset)
    with pytest.raises(TargetError, match=r"needs (avx2|an x86_64)"):
        host.find_target(name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BITLATHE_CACHE", str(tmp_path))
    return tmp_path


def save(key, size=600_000):
    return cache.save(key, size, lambda content: content.fill(ord(key)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: b"",
        lambda raw: raw[:5],
        lambda raw: raw[:-1],
        lambda raw: b"b" + raw[1:],
        lambda raw: raw[:590_000] + b"b" + raw[590_001:],
    ],
)
def test_a_damaged_entry_is_a_miss(damage, folder):
    np.testing.assert_array_equal(save("a"), cache.load("a"))
    (path,) = folder.iterdir()
    path.chmod(0o600)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load("a") is None


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setenv("BITLATHE_CACHE_GB", "0.002")
    (folder / "notes.txt").write_bytes(bytes(3_000_000))
    for age, key in enumerate("abc"):
        save(key)
        os.utime(folder / f"{key}.bitlathe", (age, age))
    assert cache.load("a") is not None
    save("d")
    assert (save("e", 3_000_000) == ord("e")).all()  # Too large to keep, but still returned.
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "notes"]


def test_code_comes_from_the_cache_and_is_rebuilt_if_damaged(folder):
    forbid = "import bitlathe.runtime.loader as loader; loader.compile_kernel = None\n"
    assert python(forbid + LINEAR).returncode != 0
    assert python(LINEAR).returncode == 0
    assert python(forbid + LINEAR).returncode == 0
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:200] + bytes(64) + path.read_bytes()[264:])
    assert python(LINEAR).returncode == 0
    assert python(forbid + LINEAR).returncode == 0


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "file").touch()
    result = python(LINEAR, BITLATHE_CACHE=str(tmp_path / "file" / "cache"))
    assert result.returncode == 0, result.stderr


def test_a_thread_that_outlives_the_main_one_can_compile(tmp_path):
    script = """
import threading
from bitlathe.ir.builder import Builder
from bitlathe.runtime.loader import load_kernels
from bitlathe.targets.host import host
def work():
    threading.main_thread().join()
    print(len(load_kernels({name: lambda: Builder().kernel("idle") for name in "abcd"}, host())))
threading.Thread(target=work).start()
"""
    result = python(script, BITLATHE_CACHE=str(tmp_path))
    assert result.stdout == "4\n", result.stderr


def counting_kernel():
    k, counts = Builder(), array("counts", i64, 4)
    for i in k.parallel(4):
        k.store(counts[i], i)
    return k.kernel("count")


def test_code_lives_as_long_as_a_program_holds_it(monkeypatch):
    monkeypatch.setattr(loader, "_recent", deque(maxlen=0))
    kernel = counting_kernel()
    native = load_kernel("test: count", lambda: kernel, host.host())
    program, counts = CpuProgram([[Launch(native, kernel.parameters)]], []), np.zeros(4, np.int64)
    native = weakref.ref(native)
    loader._jit.cache_clear()
    program({kernel.parameters[0]: counts}, 2)
    assert counts.tolist() == [0, 1, 2, 3]
    del program
    assert native() is None


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts mappings as Linux lists them")
def test_mappings_level_off_as_kernels_come_and_go():
    binary, maps = compile_kernel(counting_kernel(), host.host()), Path("/proc/self/maps")
    before = len(maps.read_text().splitlines())
    for number in range(2000):
        loader._load(f"test: {number}", binary)
    assert len(maps.read_text().splitlines()) - before < 500


def test_code_reaches_its_constants_when_free_pages_lie_far_apart():
    """Unloading leaves holes of a page, and a kernel's references to its constants have only 32 bits."""
    script = """
import ctypes, mmap, numpy as np, bitlathe as bl
from bitlathe.runtime import loader

def among_holes(binary, link=loader.link, libc=ctypes.CDLL(None)):
    kept.append(wide := mmap.mmap(-1, 8 << 32, mmap.MAP_PRIVATE, prot=0))
    kept.extend(mmap.mmap(-1, mmap.PAGESIZE) for _ in range(500))
    for hole in range(1, 8):
        start = np.frombuffer(wide, np.uint8).ctypes.data + (hole << 32)
        libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(mmap.PAGESIZE))
    return link(binary)

kept, loader.link = [], among_holes
print(bl.linear(np.ones((1, 64), np.float32), bl.quantize(np.ones((8, 64)), "nf4")).sum(), flush=True)
"""
    assert python(script).stdout == "512.0\n"
