"""Many sequences at once: the total rate beside llama-batched-bench, overheads, and a long prompt's delay."""

import argparse
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from functools import partial
from itertools import islice
from typing import Any
from unittest.mock import patch

from method import Rate, in_turn
from models import check_answer

from bitlathe.errors import BitlatheError
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.constraints import Constraint
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.precision import Precision
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.timing import decode_rate, random_prompts
from bitlathe.runtime.pool import shared_pool

PARTS = ("rate", "python", "constraints", "delay")
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature 1": {"temperature": 1},
    "temperature 0.8, top-p 0.95": {"temperature": 0.8, "top_p": 0.95},
    "temperature 0.8, top-k 40": {"temperature": 0.8, "top_k": 40},
    "greedy, 5 logprobs": {"logprobs": 5},
}
_PERSON: dict[str, Any] = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "born": {"type": "integer"}, "life": {"type": "string"}},
    "required": ["name", "born", "life"],
}
CONSTRAINTS = {
    "any object": Constraint({"type": "object"}),
    "a schema": Constraint({"type": "array", "items": _PERSON, "minItems": 9}),
    "a regular expression": Constraint(regex=r"([A-Z][a-z]+( [a-z]+){3,12}\. ){20}"),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", help="the file that both sides run")
    parser.add_argument(
        "--llama-batched-bench",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="the binary's absolute path, with any flags of its own; may be repeated",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("--depth", type=int, default=16, help="the tokens of each prompt, which are not timed")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--long-prompt", type=int, default=1024)
    parser.add_argument("--step-tokens", type=int)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def peer_rate(peer: str, arguments: argparse.Namespace, threads: int) -> float:
    sizes = {"-npp": arguments.depth, "-ntg": arguments.steps, "-npl": arguments.sequences, "-t": threads}
    sizes["-c"] = arguments.sequences * (arguments.depth + arguments.steps)
    command = [*shlex.split(peer), "-m", os.path.abspath(arguments.gguf)]
    command += [str(word) for pair in sizes.items() for word in pair]
    with tempfile.TemporaryDirectory() as scratch:  # ik_llama.cpp leaves a log where it runs.
        result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=scratch)
    table = [line.split("|") for line in (result.stdout + result.stderr).splitlines() if line.startswith("|")]
    if result.returncode or not table:
        raise SystemExit(f"{shlex.join(command)} failed:\n{result.stderr[-2000:]}")
    return float(table[-1][[cell.strip() for cell in table[0]].index("S_TG t/s")])


def shares(engine: Engine, sampling: Sampling, sequences: int) -> str:
    """All of a streamed step that is outside compiled graphs, NumPy included; and the sampler's compiled softmax."""
    pool, calls = shared_pool(engine.threads), list[tuple[int, float]]()
    run = pool.run

    def timed(table: int, steps: int, scratch_bytes: int) -> None:
        start = time.perf_counter()
        run(table, steps, scratch_bytes)
        calls.append((steps, time.perf_counter() - start))

    pieces = engine.stream(engine.replies([f"Chapter {number}. It was" for number in range(sequences)], sampling))
    list(islice(pieces, 2 * sequences))  # The prompts, and a step to warm up.
    with patch.object(pool, "run", timed):
        start = time.perf_counter()
        list(pieces)
        total = time.perf_counter() - start
    model_kernels = max(kernels for kernels, _ in calls)
    softmax = sum(seconds for kernels, seconds in calls if kernels < model_kernels)
    return f"Python {1 - sum(seconds for _, seconds in calls) / total:.1%}, softmax {softmax / total:.1%}"


def constraint_cost(engine: Engine, constraint: Constraint, steps: int) -> float:
    """The share of its steps a second that a sequence loses. A free one is timed just before it."""
    prompt = engine.tokenizer.encode_chat([{"role": "user", "content": "Describe ten famous scientists in JSON."}])
    batcher, times = engine.load(), []
    for each in (None, constraint):
        (reply,), own = engine.replies([prompt], Sampling(2 * steps, ignore_eos=each is None), each), []
        with batcher.serving([sequence := reply.sequence]):
            while not sequence.is_complete:
                start, is_single = time.perf_counter(), len(sequence.tokens) - sequence.computed == 1
                batcher.step()
                own += [time.perf_counter() - start] * is_single  # Forced tokens, which go together, are a gain.
        times.append(statistics.mean(own))
    return 1 - times[0] / times[1]


def delays(batcher: Batcher, sequences: int, length: int) -> dict[str, float]:
    """The seconds between the tokens of streams, before a long prompt comes and while it is read."""
    streams = [batcher.continuation(prompt, Sampling(length)) for prompt in random_prompts(batcher, sequences, 1)]
    long = batcher.continuation(random_prompts(batcher, 1, length)[0], Sampling(1), shares_prefix=False)

    def gap() -> float:
        before, start = [len(stream.tokens) for stream in streams], time.perf_counter()
        while any(len(stream.tokens) == count for stream, count in zip(streams, before, strict=True)):
            batcher.step()
        return time.perf_counter() - start

    with batcher.serving(streams):
        usual, during = statistics.median(gap() for _ in range(9)), []
        with batcher.serving([long]):
            while not long.is_complete:
                during.append(gap())
    return {"usual gap": usual, "longest gap": max(during), f"whole prompt, in {len(during)} steps": sum(during)}


def main() -> None:
    arguments = parse_arguments()
    limits, sequences = Limits(step_tokens=arguments.step_tokens), arguments.sequences
    engine = Engine(arguments.gguf, Precision(), threads=arguments.threads, limits=limits)
    check_answer(engine)
    batcher = engine.load()
    print(f"{sequences} sequences, {engine.threads} threads, {batcher.scheduler.step_tokens} tokens in a step")
    if "rate" in arguments.only:
        sides: dict[str, Rate] = {
            "Bitlathe": partial(decode_rate, batcher, arguments.steps, arguments.depth, sequences)
        }
        sides |= {
            name: partial(peer_rate, peer, arguments, engine.threads) for name, peer in arguments.llama_batched_bench
        }
        rates = in_turn(sides, arguments.rounds)
        for name, rate in rates.items():
            print(f"{name}: {rate:.1f} tokens/s in all ({rates['Bitlathe'] / rate:.2f}x)")
    for name, options in SAMPLINGS.items() if "python" in arguments.only else ():
        sampling = Sampling(arguments.steps, seed=0, ignore_eos=True, **options)
        print(f"{name}: {shares(engine, sampling, sequences)}")
    for name, constraint in CONSTRAINTS.items() if "constraints" in arguments.only else ():
        costs = [constraint_cost(engine, constraint, arguments.steps) for _ in range(arguments.rounds)]
        print(f"{name}: {statistics.median(costs):.1%} of the rate")
    if "delay" in arguments.only:
        for name, seconds in delays(batcher, sequences, arguments.long_prompt).items():
            print(f"{name}: {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    try:
        main()
    except BitlatheError as error:
        raise SystemExit(f"error: {error}") from None
