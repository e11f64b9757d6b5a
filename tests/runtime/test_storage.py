"""What is on disk, among other processes, kills, damage, and folders that are full or read-only."""

import shutil

import pytest

from bitlathe.runtime import cache
from tests.support.processes import run_script
from tests.support.small_models import SAVED, write_folder

COUNTING = """
from bitlathe.runtime import cache, loader

compiled, compile_kernel = [], loader.compile_kernel
loader.compile_kernel = lambda *arguments: compiled.append(1) or compile_kernel(*arguments)
bl.einsum, whole(1), cache.cache_key()  # The children inherit these imports, and no code.

def check(compiles=None):
    check_einsum(7)
    assert compiles in (None, bool(compiled)), compiled

def in_a_child(*steps):
    assert status(forked(lambda: [step() for step in steps])) == 0

def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
"""
KILLS = """
import shutil

def killed_at_each_step(before, work):
    "Each child gets a copy of a folder, and is killed one step later than the last. The final one is spared."
    for step in itertools.count():
        def child():
            steps = itertools.count()
            def kill(is_a_step):
                if is_a_step and next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
            def on_call(frame, event, function):
                kill(event == "c_return" and function.__name__ in ("write", "fsync"))
            threading.setprofile(on_call), sys.setprofile(on_call)
            sys.addaudithook(lambda event, _: kill(event.startswith(("open", "os.", "shutil.", "ctypes."))))
            work(folder)
        folder = shutil.copytree(before, Path(f"killed-{step}"))
        ending = status(forked(child))
        assert ending in (0, -signal.SIGKILL)
        yield folder
        if not ending:
            return
"""
LIMITS = """
import ctypes, resource

def fill_the_disk(room=100):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

def forbid_writing(folder):
    "Permissions bind root only once it has given up Linux's CAP_DAC_OVERRIDE."
    Path(folder).chmod(0o555)
    if os.geteuid() == 0:
        libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[0] &= ~2
        assert libc.capset(header, sets) == 0
"""


def run(script, folder):
    return run_script(COUNTING + KILLS + LIMITS + script, folder, BITLATHE_CACHE="cache", BITLATHE_THREADS="1")


def test_processes_compile_into_one_cache(tmp_path):
    script = """
def work(number):
    os.read(gate, 1)
    check(), check_einsum(10 + number)
gate, opener = os.pipe()
children = [forked(work, number) for number in range(4)]
os.write(opener, bytes(4))
assert [*map(status, children)] == [0] * 4
assert all(cache.load(path.stem) is not None for path in Path("cache").iterdir())
in_a_child(*(lambda n=n: check_einsum(n) for n in range(10, 14)), lambda: check(compiles=False))
"""
    run(script, tmp_path)


def test_processes_evict_what_others_are_reading_and_writing(tmp_path):
    script = """
os.environ["BITLATHE_CACHE_GB"] = "0.0003"
def work(number):
    held = {}
    for n in np.random.default_rng(number).integers(1, 9, 200):
        entry = cache.load(str(n))
        held[n] = cache.save(str(n), 20_000 * n, lambda content: content.fill(n)) if entry is None else entry
        assert all(len(entry) == 20_000 * n and (entry == n).all() for n, entry in held.items())
assert [*map(status, [forked(work, number) for number in range(4)])] == [0] * 4
cache.save("last", 1, lambda content: None)
assert 0 < sum(map(len, contents("cache").values())) <= 300_000
"""
    run(script, tmp_path)


def test_a_cache_that_is_damaged_full_or_read_only_stops_nothing(tmp_path):
    script = """
in_a_child(fill_the_disk, lambda: check(compiles=True))
assert contents("cache") == {}
in_a_child(check)
sound = contents("cache")
in_a_child(lambda: forbid_writing("cache"), lambda: check(compiles=False), lambda: check_einsum(8))
assert contents("cache") == sound
Path("cache").chmod(0o700)

# Each entry is sound, and in another's place. One is a folder too.
first, *names = sound
for name, other in zip(names, sound):
    Path("cache", name).chmod(0o600), Path("cache", name).write_bytes(sound[other])
Path("cache", first).unlink(), Path("cache", first).mkdir()
in_a_child(lambda: check(compiles=True))
assert contents("cache") == {name: sound[name] for name in names} != {}
"""
    run(script, tmp_path)


@pytest.mark.parametrize("size", [20_000, 2_000_000])
def test_an_entry_whose_blocks_changed_places_is_a_miss(size, tmp_path, monkeypatch):
    monkeypatch.setenv("BITLATHE_CACHE", str(tmp_path))
    cache.save("key", size, lambda content: content[:4096].fill(1))
    (path,) = tmp_path.iterdir()
    raw = path.read_bytes()
    assert cache.load("key") is not None
    path.chmod(0o600)
    path.write_bytes(raw[4096:8192] + raw[:4096] + raw[8192:])
    assert cache.load("key") is None


def test_a_mapped_entry_is_read_only_and_outlives_its_replacement_and_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BITLATHE_CACHE", str(tmp_path / "cache"))
    cache.save("key", 50_000, lambda content: content.fill(1))
    entry = cache.load("key")
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "cache").iterdir()] == [0o400]
    cache.save("key", 10, lambda content: content.fill(2))
    assert cache.load("key").tolist() == [2] * 10
    shutil.rmtree(tmp_path / "cache")
    assert entry.tolist() == [1] * 50_000


@pytest.mark.sweep
def test_a_kill_leaves_a_cache_entry_whole_or_absent(tmp_path):
    script = """
def save(folder, key="new", size=50_000):
    os.environ["BITLATHE_CACHE"] = str(folder)
    cache.save(key, size, lambda content: content.fill(7))
save("before", "old")
states = set()
for folder in killed_at_each_step("before", save):
    os.environ["BITLATHE_CACHE"] = str(folder)
    new = cache.load("new")
    assert (cache.load("old") == 7).all() and (new is None or new.tolist() == [7] * 50_000)
    states.add((new is not None, len(os.listdir(folder))))
    os.environ["BITLATHE_CACHE_GB"] = "0.0001"  # What was left gives way, as any entry does.
    save(folder, "next", 99_000)
    assert cache.load("next") is not None and sum(map(len, contents(folder).values())) <= 100_000
    del os.environ["BITLATHE_CACHE_GB"]
assert states == {(False, 1), (False, 2), (True, 2)}, states
"""
    run(script, tmp_path)


SAVING = """
from bitlathe.checkpoints.saved import save_checkpoint
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.weights import wanted_tensors

def saver(model, weights):
    engine = Engine(model, Precision())
    tensors = wanted_tensors(engine.network(Precision.parse(weights))[0])
    return lambda folder: save_checkpoint(Path(folder, "saved"), engine.checkpoint, tensors, lambda *_: None)

def earlier(folder):
    saver("first", None)(folder)
    Path(folder, "saved/README.md").write_text("Mine")
    return contents(f"{folder}/saved")
"""
EXPORTING = """
from functools import partial
from bitlathe.exporting import export, header

def exporter(width):
    "It compiles once, and writes as often as it is called."
    def once(function):
        kept = []
        return lambda *arguments: kept[0] if kept else kept.append(function(*arguments)) or kept[0]
    export.build_image, header.header_text = once(export.build_image), once(header.header_text)
    return lambda folder: bl.export(lambda x: x * whole(width), whole(width), Path(folder, "net"))
"""


@pytest.fixture
def models(tmp_path):
    shutil.copytree(SAVED, tmp_path / "first")
    return write_folder(tmp_path / "second").parent


@pytest.mark.parametrize("model", ["first", "second"], ids=["in another format", "another model"])
def test_a_kill_leaves_the_old_model_or_the_new(model, models):
    script = f"""
old, save = earlier("before"), saver({model!r}, "f16")
save("fresh")
new, is_new = contents("fresh/saved") | {{"README.md": b"Mine"}}, []
for folder in killed_at_each_step("before", save):
    is_new.append([old, new].index(contents(folder / "saved")))
    if len(is_new) % 8 == 0:
        save(folder)
        assert os.listdir(folder) == ["saved"] and contents(folder / "saved") == new
assert is_new == sorted(is_new) and is_new.count(0) > 20 and is_new.count(1) > 1
"""
    run(SAVING + script, models)


def test_a_full_disk_leaves_the_old_model(models):
    script = """
old, save = earlier("before"), saver("second", "f16")
def refused():
    try:
        save("before")
    except bl.BitlatheError as error:
        print(error, flush=True)
for room in (100, 20_000):  # For neither the description nor the weights, and for the description alone.
    in_a_child(lambda: fill_the_disk(room), refused)
    assert os.listdir("before") == ["saved"] and contents("before/saved") == old
"""
    assert run(SAVING + script, models).count("File too large. Try another folder.\n") == 2


def test_a_kill_or_an_error_loses_no_export(tmp_path):
    script = """
bl.export(lambda x: x + whole(3), whole(3), "before/net")
old, write = contents("before"), exporter(5)
write("fresh")
new, seen = contents("fresh"), set()
for folder in killed_at_each_step("before", write):
    found = {name: (folder / name).read_bytes() for name in old}
    assert all(found[name] in (old[name], new[name]) for name in old)
    assert found in (old, new) or contents(*folder.glob(".*/old")) == old
    seen.add(sum(found[name] == new[name] for name in old))
    write(folder)
    assert contents(folder) == new and len(os.listdir(folder)) == 3
assert seen == {0, 1, 2, 3}

def refused():
    try:
        write("before")
    except bl.BitlatheError as error:
        print(error, flush=True)
def fail_the_last_rename(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith("partial/new/net.o"):
        raise OSError(5, "Input/output error")
for trouble in (fill_the_disk, partial(sys.addaudithook, fail_the_last_rename), partial(forbid_writing, "before")):
    in_a_child(trouble, refused)
    assert contents("before") == old and len(os.listdir("before")) == 3
Path("before").chmod(0o700)
"""
    causes = [line.split(": ")[1].split(".")[0] for line in run(EXPORTING + script, tmp_path).splitlines()]
    assert causes == ["File too large", "Input/output error", "Permission denied"]
