"""Tokens per second of a whole model, beside any `llama-bench`."""

import json
import shlex
import subprocess
from collections.abc import Mapping
from functools import partial

from method import Rate, in_turn

from bitlathe.llm.engine import Engine
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.timing import decode_rate, prompt_rate

PROMPT_TOKENS, DECODE_TOKENS = 512, 128
DEPTH, DEEP_TOKENS = 4096, 32


def compare_model(
    engine: Engine, peers: Mapping[str, str], gguf: str | None, rounds: int
) -> dict[str, dict[str, float]]:
    """`peers` maps a name to a `llama-bench` command, with any flags of its own."""
    check_answer(engine)
    results = {}
    for name, ours, prompt, decode in (
        (f"prompt of {PROMPT_TOKENS}", partial(prompt_rate, engine.load(), PROMPT_TOKENS), PROMPT_TOKENS, 0),
        (f"decode of {DECODE_TOKENS}", partial(decode_rate, engine.load(), DECODE_TOKENS), 0, DECODE_TOKENS),
    ):
        flags = ["-m", str(gguf), "-t", str(engine.threads), "-p", str(prompt), "-n", str(decode)]
        sides: dict[str, Rate] = {"Bitlathe": ours}
        sides |= {peer: partial(_llama_bench, [*shlex.split(command), *flags]) for peer, command in peers.items()}
        results[f"{name}, tokens/s"] = in_turn(sides, rounds)
    return results


def compare_context(
    engine: Engine, peers: Mapping[str, str], gguf: str | None, rounds: int
) -> dict[str, dict[str, float]]:
    """Decoding after a long prompt. Each peer runs with flash attention off, and on."""
    check_answer(engine)
    flags = ["-m", str(gguf), "-t", str(engine.threads), "-p", "0", "-n", str(DEEP_TOKENS), "-d", str(DEPTH)]
    sides: dict[str, Rate] = {"Bitlathe": partial(decode_rate, engine.load(), DEEP_TOKENS, DEPTH)}
    for peer, command in peers.items():
        for flash in "01":
            sides[f"{peer} -fa {flash}"] = partial(_llama_bench, [*shlex.split(command), *flags, "-fa", flash])
    return {f"decode of {DEEP_TOKENS} after {DEPTH}, tokens/s": in_turn(sides, rounds)}


def _llama_bench(command: list[str]) -> float:
    """The faster of two runs: a fresh process's first may still be faulting its weights in, and ours never is."""
    result = subprocess.run([*command, "-r", "2", "-o", "json"], capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{shlex.join(command)} failed:\n{result.stderr[-2000:]}")
    (test,) = json.JSONDecoder().raw_decode(result.stdout[result.stdout.index("[\n") :])[0]
    return float(max(test["samples_ts"]))


def check_answer(engine: Engine) -> None:
    pieces = engine.stream(engine.replies(["1, 2, 3, 4, 5, 6,"], Sampling(6, ignore_eos=True)))
    answer = "".join(piece.text for piece in pieces)
    if not answer.startswith(" 7, 8"):
        raise SystemExit(f"the model counts on from 6 with {answer!r}, so its speed means nothing")
