"""Every interface beside its best peer, on small and large inputs that a seed draws. The worst gap is listed first."""

import argparse
import json
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Final

import torch
from interface_cases import CASES, Draw, Work
from method import OURS, Rate, in_turn, print_table, rate_of
from models import llama_bench

import bitlathe as bl

_COMMAND: Final = sys.executable, "-m", "bitlathe"
_SECONDS: Final = 0.15
Timed = Iterator[tuple[str, dict[str, Rate]]]  # Each piece of work, with the calls a second of each side.


def checked(name: str, work: Work) -> dict[str, Rate]:
    ours, theirs = (torch.as_tensor(work.as_array(run())).double() for run in [*work.sides.values()][:2])
    if not (ours - theirs).norm() <= work.tolerance * theirs.norm():
        raise SystemExit(f"{name}: we are {(ours - theirs).norm() / theirs.norm():.2g} from the peer")
    return {side: rate_of(run, 1e9, _SECONDS) for side, run in work.sides.items()}


def on_arrays(seed: int, pattern: str, has_inductor: bool) -> Timed:
    for name in filter(re.compile(pattern).search, CASES):
        for is_large in (False, True):
            torch.manual_seed(seed)
            torch.compiler.reset()
            work = CASES[name](draw := Draw(Random(f"{seed} {name}"), is_large, has_inductor))
            yield f"{name}; {', '.join(map(str, draw.drawn))}", checked(name, work)


def on_a_model(seed: int, model: str, peers: Path | None) -> Timed:
    """A prompt and its answer. Each prompt is new, so no cache helps. llama-bench spends no time on text or on HTTP."""
    llm, random = bl.LLM(model, draft="none"), Random(seed)

    def text(tokens: int) -> str:
        return "".join(random.choices((" one", " two", " red", " day", " the", " sun"), k=tokens))

    def run(prompt: int, answer: int) -> None:
        options = "--raw", "--temperature", "0", "--draft", "none", "--max-tokens", str(answer)
        _quietly(*_COMMAND, "run", model, text(prompt), *options)

    def post(url: str, prompt: int, answer: int) -> None:
        body = {"prompt": text(prompt), "max_tokens": answer, "ignore_eos": True, "temperature": 0}
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            response.read()

    def generate(prompt: int, answer: int) -> None:
        llm.generate(text(prompt), max_tokens=answer, ignore_eos=True)

    def bench(prompt: int, answer: int) -> float:
        work = "-p", "0", "-n", "0", "-pg", f"{prompt},{answer}", "-t", str(torch.get_num_threads()), "-r", "1"
        return llama_bench([f"{peers}/llama-bench", "-m", model, *work]) / (prompt + answer)

    def simple(prompt: int, answer: int) -> None:
        _quietly(f"{peers}/llama-simple", "-m", model, "-n", str(answer), text(prompt))

    with _server(model) as address:
        for is_large in (False, True):
            sizes = (draw := Draw(random, is_large, False))(20, 600), draw(16, 100)
            for name, ours, theirs in (
                ("Python: generate", partial(generate, *sizes), partial(bench, *sizes)),
                ("Server: a completion", partial(post, f"{address}/v1/completions", *sizes), partial(bench, *sizes)),
                ("Command: run, with its start", partial(run, *sizes), _once(partial(simple, *sizes))),
            ):
                yield f"{name}; {sizes[0]}, {sizes[1]}", {OURS: _once(ours)} | ({"llama.cpp": theirs} if peers else {})


@contextmanager
def _server(model: str) -> Iterator[str]:
    command = *_COMMAND, "serve", model, "--port", "0", "--draft", "none"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            yield next(found[0] for line in server.stdout or () if (found := re.search(r"http://[\d.:]+", line)))
        finally:
            server.kill()


def _quietly(*command: str) -> None:
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)


def _once(run: Callable[[], Any]) -> Rate:
    def rate() -> float:
        start = time.perf_counter()
        run()
        return 1 / (time.perf_counter() - start)

    return rate


def _row(name: str, rates: dict[str, float]) -> list[str]:
    ours = rates.pop(OURS)
    peer = max(rates, key=rates.__getitem__, default="")
    return [*name.split("; "), f"{1000 / ours:.3g}", peer, f"{ours / rates[peer]:.2f}" if peer else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--only", default="", help="a regular expression for the names of the work on arrays")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="an empty one times no model")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs. The model must then be a GGUF file")
    parser.add_argument("--no-inductor", action="store_true", help="compiling for it takes most of a run")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    timed = [on_arrays(given.seed, given.only, not given.no_inductor)]
    timed += [on_a_model(given.seed, given.model, given.llama_cpp)] if given.model else []
    with torch.no_grad():
        rows = [_row(name, in_turn(sides, given.rounds)) for some in timed for name, sides in some]
    print_table(
        ["Work", "Sizes", "Milliseconds", "Best peer", "Ratio"], sorted(rows, key=lambda row: float(row[-1] or "inf"))
    )


if __name__ == "__main__":
    main()
