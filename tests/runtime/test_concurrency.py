"""Forks and threads. The plainest cases are in test_runtime.py, test_linear.py and test_engine.py."""

import pytest

from tests.support.processes import run_script
from tests.support.small_models import write_folder

FORK_IN_THE_MIDST = """
def fork_during(work, is_the_place, child):
    "Another thread stops there until the fork is over, or for a while if the fork waits for it."
    stopped, over = threading.Event(), threading.Event()
    def stop(frame, event, argument):
        if not stopped.is_set() and is_the_place(frame):
            stopped.set()
            over.wait(0.2)
    thread = threading.Thread(target=lambda: (sys.setprofile(stop), work()))
    thread.start()
    while not stopped.wait(0.01):
        assert thread.is_alive(), "it never got there"
    pid = forked(child)
    over.set()
    thread.join()
    assert status(pid) == 0

def called_by(name, file=""):
    return lambda frame: (back := frame.f_back) and back.f_code.co_name == name and file in back.f_code.co_filename
"""


def test_a_child_compiles_though_another_thread_was_compiling(tmp_path):
    script = """
def export():
    bl.export(abs, whole(5), "net")
def in_a_property(frame):
    return called_by("__get__")(frame) and frame.f_code.co_name == "planes"
def in_llvm(frame):
    return called_by("__call__", "llvmlite")(frame) and frame.f_code.co_name == "__exit__"

check_einsum(2), check_linear(2), export()  # Python itself cannot fork in the midst of an import.
fork_during(lambda: check_einsum(3), called_by("compile_kernel"), lambda: check_einsum(3))
fork_during(lambda: check_linear(4), in_a_property, lambda: check_linear(5))
fork_during(export, in_llvm, lambda: check_einsum(6))
"""
    run_script(FORK_IN_THE_MIDST + script, tmp_path, BITLATHE_CACHE_GB="0")


def test_one_model_serves_threads_and_children_alike(tmp_path):
    script = """
from concurrent.futures import ThreadPoolExecutor
llm, prompts = bl.LLM("model"), [[1, 2, 3, n] * n for n in range(1, 9)]
def answer(prompt):
    sampled = llm.generate(prompt, max_tokens=20, temperature=1, seed=1, ignore_eos=True)
    return sampled.tokens, llm.logits(prompt).tobytes()
with ThreadPoolExecutor(8) as pool:  # Their first calls compile the sampler.
    together = [*pool.map(answer, prompts)]
def check():
    assert [*map(answer, prompts)] == together
check()

stream = llm.generate(prompts[0], max_tokens=20, temperature=1, seed=1, ignore_eos=True, stream=True)
first = next(stream).tokens
def finish():
    assert [*first, *(token for piece in stream for token in piece.tokens)] == [*together[0][0]]
assert status(forked(finish)) == 0
finish()
def in_the_pool(frame):
    return frame.f_code.co_qualname == "_Driven.run" and frame.f_locals["self"]._lock.locked()
for place in (in_the_pool, *map(called_by, ("_admit", "run_at", "_deliver", "advance"))):
    fork_during(check, place, check)
"""
    write_folder(tmp_path / "model")
    run_script(FORK_IN_THE_MIDST + script, tmp_path)


def test_threads_make_their_first_calls_at_once(tmp_path):
    script = """
from concurrent.futures import ThreadPoolExecutor
from bitlathe import lang

@lang.function
def row_sums(x):
    return lang.compute(x.shape[:1], lambda i: lang.sum(x.shape[1], lambda j: x[i, j]))

@lang.kernel
def accumulate(x):
    for i in range(1, x.shape[0]):
        x[i] += x[i - 1]

def check_function(n):
    assert (row_sums(x := whole(5, n)) == x.sum(1)).all()

def check_kernel(n):
    accumulate(x := whole(n))
    assert (x == whole(n).cumsum()).all()

def work(job):
    start.wait()
    for _ in range(20):
        job[0](job[1])

jobs = [*itertools.product((check_linear, check_einsum, check_function, check_kernel), (8, 8, 16))]
start = threading.Barrier(len(jobs))
sys.setswitchinterval(1e-4)
with ThreadPoolExecutor(len(jobs)) as pool:
    print(len([*pool.map(work, jobs)]))
"""
    assert run_script(script, tmp_path, BITLATHE_CACHE=str(tmp_path / "cache")) == "12\n"


@pytest.mark.parametrize("work", ["check_linear(8)", "check_einsum(n)"], ids=["computes", "compiles"])
def test_a_process_ends_well_while_a_daemon_thread(work, tmp_path):
    script = f"""
def work():
    for n in itertools.count(100):
        {work}
        begun.set()
begun = threading.Event()
threading.Thread(target=work, daemon=True).start()
begun.wait()
"""
    run_script(script, tmp_path)


def test_an_interrupt_just_after_code_is_loaded_spoils_nothing(tmp_path):
    script = """
def interrupt(frame, event, argument):
    if event == "return" and frame.f_code.co_name == "link" and "loader" in frame.f_code.co_filename:
        raise KeyboardInterrupt
try:
    sys.setprofile(interrupt)
    check_einsum(2)
except KeyboardInterrupt as error:  # A notebook keeps the traceback, and with it the code.
    check_einsum(2)
    print("recovered")
"""
    assert run_script(script, tmp_path) == "recovered\n"
