"""What grows with a model's size, its layers and its context, and what must not. Nothing here is timed."""

import mmap
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from bitlathe.checkpoints.saved import save_checkpoint
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.weights import wanted_tensors
from tests.support.lowering import plan_for
from tests.support.models import save_llama

INT4 = Precision.parse("int4_g32")
EMBEDDING_BYTES = 32 << 20

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def planned(folder):
    """The digests of a model's kernels, and the Python calls that it took to find them."""
    calls, engine = 0, Engine(folder, INT4)

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        net, logits = engine.network(INT4)
        net.graph.output(logits)
        return set(plan_for(net.graph).groups), calls
    finally:
        sys.setprofile(None)


def test_layers_share_their_kernels_and_each_costs_the_passes_the_same(tiny, tmp_path):
    kernels, _ = planned(tiny)  # Of two layers. It also fills the caches of formats and layouts.
    found = {layers: planned(save_llama(tmp_path / str(layers), num_hidden_layers=layers)) for layers in (3, 6, 18)}
    assert [digests for digests, _ in found.values()] == [kernels] * 3
    early, late = ((found[more][1] - found[few][1]) / (more - few) for few, more in ((3, 6), (6, 18)))
    assert late < 1.05 * early


def test_quantising_holds_no_whole_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr("bitlathe.checkpoints.saved._JOB_ELEMENTS", 1 << 18)
    sizes = {"vocab_size": EMBEDDING_BYTES // 4 // 192, "hidden_size": 192, "num_hidden_layers": 1}
    engine = Engine(save_llama(tmp_path / "source", **sizes), INT4)
    tensors = wanted_tensors(engine.network(INT4)[0])
    tracemalloc.start()
    try:
        save_checkpoint(tmp_path / "saved", engine.checkpoint, tensors, lambda *_: None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < peak < EMBEDDING_BYTES / 4


def resident_bytes(array):
    with Path("/proc/self/pagemap").open("rb") as pages:
        pages.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        entries = np.frombuffer(pages.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64)
    return int((entries >> 63).sum()) * mmap.PAGESIZE


@on_linux
def test_a_prompt_takes_its_own_part_of_the_cache_and_one_row_of_logits(tiny):
    engine = Engine(tiny, INT4)
    runner, step = engine.load().runner, engine.load().runner.step
    arrays = [runner._program._bound[buffer] for buffer in runner.net.caches.buffers]
    token_bytes, rows = sum(array.nbytes for array in arrays) / (runner.pools[0].total * runner.net.page_size), []

    def counted(chunks):
        rows.append(len((outputs := step(chunks))[0]))
        return outputs

    runner.step = counted
    for length in (40, 400):  # The second finds the first's pages.
        list(engine.stream(engine.replies([[1] * length], Sampling(1))))
        spare = runner.net.page_size * token_bytes + len(arrays) * mmap.PAGESIZE
        assert length * token_bytes <= sum(map(resident_bytes, arrays)) <= length * token_bytes + spare
    assert sum(rows) == 2
