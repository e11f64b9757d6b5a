"""The host's time for calls on a GPU, with no card: the real bindings, over a driver that does nothing. For Linux.

The driver's own time is left out. It needs a C compiler.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Final
from unittest.mock import patch

import numpy as np
import torch
from method import print_table
from random_llama import LLAMA_3_8B, hollow_batcher

import bitlathe as bl
from bitlathe.frontends.dlpack import on_gpu
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.sequences import Chunk

_MOST_SEQUENCES: Final = 64
_PROMPT_LENGTHS: Final = range(65, 256)
_WEIGHT_COUNTS: Final = (1, 500)
_LINEAR_CALLS: Final = 20_000


def load_null_driver(folder: Path) -> None:
    """The bindings take a libcuda.so.1 that the process has loaded already."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("null_driver.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def microseconds(calls: Iterable[Callable[[], object]]) -> list[str]:
    """The median and the 90th percentile."""
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    return [f"{each:.1f}" for each in (statistics.median(times), statistics.quantiles(times, n=10)[-1])]


def time_steps(batcher: Batcher) -> Iterator[list[str]]:
    """Sizes that are powers of two warm up: they load the kernels, and the largest allocates."""
    runner = batcher.runner

    def step(sequences: int, tokens: int) -> Callable[[], object]:
        sequence = batcher.continuation([0] * 512, Sampling(1))
        sequence.blocks = list(range(512 // runner.net.page_size))
        return partial(runner.step, [Chunk(sequence, 512 - tokens, 512, 1)] * sequences)

    for size in (256 >> shift for shift in range(9)):
        for _ in range(2):
            step(1, size)()
            step(min(size, _MOST_SEQUENCES), 1)()
    counts = [count for count in range(_MOST_SEQUENCES) if count & count - 1]
    yield ["Decoding, a new number of sequences", *microseconds([step(count, 1) for count in counts])]
    yield ["A prompt of a new length", *microseconds([step(1, tokens) for tokens in _PROMPT_LENGTHS if tokens != 128])]
    yield ["Decoding, a number that came earlier", *microseconds([step(count, 1) for count in counts])]
    yield ["Decoding one sequence again", *microseconds([step(1, 1)] * 200)]


def time_linear() -> Iterator[list[str]]:
    """PyTorch's own tensors stand for a GPU's. A replay reads them alike, and the null driver touches no memory."""

    def read(value: Any, name: str, stream: int, types: Any) -> Any:
        return on_gpu(value, name, -1, types)

    x, values = torch.zeros(16, 256, dtype=torch.float16), np.ones((256, 256), np.float32)
    weights = [bl.quantize(values, "int4_g128", method="nearest") for _ in range(max(_WEIGHT_COUNTS))]
    with (
        patch("bitlathe.frontends.placement.gpu_of", lambda value: 0),
        patch("bitlathe.frontends.placement.on_gpu", read),
        patch.object(torch.cuda, "device", lambda gpu: torch.no_grad()),
        patch.object(torch._C, "_cuda_getCurrentRawStream", abs, create=True),
    ):
        for count in _WEIGHT_COUNTS:
            calls = [partial(bl.linear, x, weight) for weight in weights[:count]]
            microseconds(calls * 2)
            yield [f"`linear`, {count} weights in turn", *microseconds(islice(cycle(calls), _LINEAR_CALLS))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("linear", "steps"))
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        load_null_driver(Path(folder))
        rows = [] if only == "steps" else [*time_linear()]
        if only != "linear":
            rows += time_steps(hollow_batcher(Path(folder, "model"), LLAMA_3_8B, "int4_g128", "cuda"))
    print_table(["Microseconds of the host's time", "Median", "90th percentile"], rows)


if __name__ == "__main__":
    main()
