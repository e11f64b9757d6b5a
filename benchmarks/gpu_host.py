"""The host's time for calls on a GPU, with no card: the real bindings, over a driver that does nothing. For Linux.

The driver's own time is left out. It needs a C compiler.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Final
from unittest.mock import patch

import numpy as np
import torch
from method import print_table
from random_llama import LLAMA_3_8B, random_batcher

import bitlathe as bl
from bitlathe.backends.registry import backend_for
from bitlathe.frontends.dlpack import on_gpu
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.scheduler import Chunk

_REQUESTS: Final = 300
_LONGEST: Final = 200  # Of a prompt, and of a reply.
_WEIGHT_COUNTS: Final = (1, 500)
_LINEAR_CALLS: Final = 20_000


def load_null_driver(folder: Path) -> None:
    """The bindings take a libcuda.so.1 that the process has loaded already."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("null_driver.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def row(name: str, seconds: Sequence[float]) -> list[str]:
    median, slow = statistics.median(seconds), statistics.quantiles(seconds, n=10)[-1]
    return [name, f"{len(seconds):,}", f"{1e6 * median:.1f}", f"{1e6 * slow:.1f}"]


def time_steps(batcher: Batcher) -> list[list[str]]:
    """A stream of requests: the model's call, from the step's tokens, and the whole step with scheduling and sampling.

    Steps that load a kernel are left out.
    """
    runner, call, device = batcher.runner, batcher.runner.step, backend_for(batcher.runner.net.target).device
    seconds, calls = defaultdict[tuple[str, str], list[float]](list), list[tuple[Sequence[Chunk], float]]()

    def timed(chunks: Sequence[Chunk]) -> Any:
        start = time.perf_counter()
        outputs = call(chunks)
        calls.append((chunks, time.perf_counter() - start))
        return outputs

    lengths, seen = np.random.default_rng(0).integers(1, _LONGEST, (_REQUESTS, 2)).tolist(), list[tuple[int, ...]]()
    requests = [batcher.continuation([0] * prompt, Sampling(reply), shares_prefix=False) for prompt, reply in lengths]
    assert device
    with patch.object(runner, "step", timed), batcher.serving(requests):
        while not all(request.is_complete for request in requests):
            kernels, start = len(device._functions), time.perf_counter()
            batcher.step()
            whole, (chunks, own) = time.perf_counter() - start, calls.pop()
            tokens, picks = sum(chunk.end - chunk.start for chunk in chunks), sum(chunk.picked for chunk in chunks)
            sizes = tokens, picks, len(chunks), (max(chunk.end for chunk in chunks) - 1).bit_length()
            kind = "the last step's" if [sizes] == seen[-1:] else "an earlier step's" if sizes in seen else "new"
            seen.append(sizes)
            if len(device._functions) == kernels:
                seconds["The model's call", kind].append(own)
                seconds["The whole step", kind].append(whole)
    return [row(f"{what}, with sizes that are {kind}", times) for (what, kind), times in sorted(seconds.items())]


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
            seconds = []
            for weight in islice(cycle(weights[:count]), count + _LINEAR_CALLS):
                start = time.perf_counter()
                bl.linear(x, weight)
                seconds.append(time.perf_counter() - start)
            yield row(f"`linear`, with {count} weight{'s in turn' * (count > 1)}", seconds[count:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("linear", "steps"))
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        load_null_driver(Path(folder))
        rows = [] if only == "steps" else [*time_linear()]
        if only != "linear":
            rows += time_steps(random_batcher(Path(folder, "model"), LLAMA_3_8B, "int4_g128", "cuda", is_hollow=True))
    print_table(["Microseconds of the host's time", "Calls", "Median", "90th percentile"], rows)


if __name__ == "__main__":
    main()
