"""A random model of Llama-3-8B's shape: its memory, its share of the bandwidth, and its time to compile. For Linux.

FOLDER needs 27 GB while `memory` runs. The model in int4_g32 stays there, with a cache, for `rates` to use again.
"""

import argparse
import math
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from limits import read_probe
from method import Rate, in_turn, print_table, rate_of
from random_llama import LLAMA_3_8B, write_llama

from bitlathe.backends.compiled import compile_graph
from bitlathe.cli.commands import app
from bitlathe.errors import BitlatheError
from bitlathe.llm.engine import Engine
from bitlathe.llm.llm import LLM
from bitlathe.llm.precision import Precision
from bitlathe.llm.replies import Generation
from bitlathe.llm.timing import decode_rate, streamed_bytes
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.host import find_cpu

T = TypeVar("T")

PARTS = ("memory", "rates", "compiling")
WEIGHTS = "int4_g32"
SMALL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
LAYER_COUNTS = (2, 8, 32)
_NEW_TOKENS = 8
_STREAMED_BYTES = 2e10  # In one timing, whatever the model's size.


@dataclass(frozen=True)
class Cost(Generic[T]):
    result: T
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # Resident, mapped files included.


def in_child(cache: Path, work: Callable[[], T]) -> Cost[T]:
    """In a new process, whose imports are not timed."""
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        return child.submit(_measured, cache, work).result()


def _measured(cache: Path, work: Callable[[], T]) -> Cost[T]:
    os.environ["BITLATHE_CACHE"] = str(cache)
    start, cpu_start = time.perf_counter(), time.process_time()
    result = work()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    # Unlike getrusage's peak, this one does not start at the parent's.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return Cost(result, seconds, cpu_seconds, peak)


def quantize(source: Path, saved: Path) -> None:
    app(["quantize", str(source), "--weights", WEIGHTS, "--output", str(saved)], standalone_mode=False)


def generate(model: str | Path, weights: str | None, prompt_tokens: int = 8) -> Generation:
    prompt: list[int] = np.random.default_rng(0).integers(1 << 15, size=prompt_tokens).tolist()
    return LLM(model, weights).generate(prompt, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=1)


def compile_model(model: Path) -> tuple[float, int]:
    """The seconds from the config to loaded code, and the number of kernels that were not in the cache."""
    start, precision, totals = time.perf_counter(), Precision.parse(WEIGHTS), [0]
    net, logits = Engine(model, precision).network(precision)
    net.graph.output(logits)
    compile_graph(net.graph, "model", net.target, progress=lambda activity, done, total: totals.append(total))
    return time.perf_counter() - start, max(totals)


def report_memory(folder: Path, layers: int) -> None:
    saved, cache = folder / WEIGHTS, folder / "cache"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_llama(source := Path(scratch, "bf16"), LLAMA_3_8B | {"num_hidden_layers": layers})
        straight = in_child(Path(scratch, "cache"), partial(generate, source, WEIGHTS))
        shutil.rmtree(Path(scratch, "cache"))
        quantised = in_child(Path(scratch, "cache"), partial(quantize, source, saved))
    shutil.rmtree(cache, ignore_errors=True)
    cold, warm = (in_child(cache, partial(generate, saved, None)) for _ in range(2))
    if not straight.result == cold.result == warm.result:
        raise SystemExit("the saved model's tokens or log-probabilities differ from those straight from bf16")
    size = sum(file.stat().st_size for file in saved.iterdir())
    costs: dict[str, Cost[None] | Cost[Generation]] = {
        "`bitlathe quantize`": quantised,
        "Load the result and decode, empty cache": cold,
        "The same, warm cache": warm,
        "Load from bf16 and decode, empty cache": straight,
    }
    print_table(
        [f"{layers} layers, {size / 1e9:.2f} GB packed", "Peak memory, GB", "Seconds", "CPU seconds"],
        [[name, f"{c.peak_bytes / 1e9:.2f}", f"{c.seconds:.1f}", f"{c.cpu_seconds:.1f}"] for name, c in costs.items()],
    )


def report_rates(folder: Path, rounds: int) -> None:
    os.environ["BITLATHE_CACHE"] = str(folder / "cache")
    models = (*SMALL_MODELS, str(folder / WEIGHTS))
    batchers = {model: Engine(model, Precision.parse(WEIGHTS)).load() for model in models}
    probe = read_probe(find_cpu(None), thread_count(None))
    sides: dict[str, Rate] = {probe.name: rate_of(probe.run, probe.work)}
    for model, batcher in batchers.items():
        sides[model] = partial(decode_rate, batcher, math.ceil(_STREAMED_BYTES / streamed_bytes(batcher)))
    rates, rows = in_turn(sides, rounds), []
    for model, batcher in batchers.items():
        size, rate = streamed_bytes(batcher) / 1e9, rates[model]
        rows.append(
            [model, f"{size:.3f}", f"{rate:.3g}", f"{size * rate:.1f}", f"{size * rate / rates[probe.name]:.0%}"]
        )
    print_table(["Decoding", "GB a token", "Tokens/s", "GB/s", f"Share of {rates[probe.name]:.1f} GB/s"], rows)


def report_compiling(folder: Path, rounds: int) -> None:
    seconds, kernels = defaultdict[tuple[int, str], list[float]](list), dict[tuple[int, str], int]()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for layers in LAYER_COUNTS:
            write_llama(Path(scratch, str(layers)), LLAMA_3_8B | {"num_hidden_layers": layers}, is_hollow=True)
        for round_, layers, state in product(range(rounds), LAYER_COUNTS, ("empty", "warm")):
            model = Path(scratch, str(layers))
            taken, kernels[layers, state] = in_child(model / f"cache{round_}", partial(compile_model, model)).result
            seconds[layers, state].append(taken)
    medians = {key: f"{statistics.median(values):.2f}" for key, values in seconds.items()}
    print_table(
        ["Layers", "Kernels", "Seconds to compile, empty cache", "Warm cache"],
        [[str(n), str(kernels[n, "empty"]), medians[n, "empty"], medians[n, "warm"]] for n in LAYER_COUNTS],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B["num_hidden_layers"], help="for `memory`")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if "memory" in arguments.only:
        report_memory(folder, arguments.layers)
    if "rates" in arguments.only:
        report_rates(folder, arguments.rounds)
    if "compiling" in arguments.only:
        report_compiling(folder, arguments.rounds)


if __name__ == "__main__":
    try:
        main()
    except BitlatheError as error:
        raise SystemExit(f"error: {error}") from None
