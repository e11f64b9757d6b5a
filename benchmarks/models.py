"""Tokens per second of a whole model, beside any `llama-bench`."""

import json
import shlex
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from limits import read_probe
from method import OURS, Rate, Results, in_turn, rate_of

from bitlathe.llm.engine import Engine
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.timing import decode_rate, prompt_rate, streamed_bytes
from bitlathe.targets.cpu import Cpu

PROMPT_TOKENS, DECODE_TOKENS = 512, 128
DEPTH, DEEP_TOKENS = 4096, 32
_LIMIT = "weights at the read bandwidth"


def compare_model(engine: Engine, model: str, peers: Mapping[str, str], rounds: int, *others: Engine) -> Results:
    """`peers` maps a name to a `llama-bench` command, with any flags of its own. They run the same file."""
    assert isinstance(engine.target, Cpu)
    probe = read_probe(engine.target, engine.threads)
    ours = {OURS: engine.load()} | {f"{OURS} on {other.checkpoint.path}": other.load() for other in others}
    prompt: dict[str, Rate] = {name: partial(prompt_rate, batcher, PROMPT_TOKENS) for name, batcher in ours.items()}
    decode: dict[str, Rate] = {name: partial(decode_rate, batcher, DECODE_TOKENS) for name, batcher in ours.items()}
    decode[_LIMIT] = rate_of(probe.run, 1e9 * probe.work / streamed_bytes(ours[OURS]), 0.3)
    sides = {
        f"prompt of {PROMPT_TOKENS}": prompt | _peers(peers, model, engine, f"-p {PROMPT_TOKENS} -n 0"),
        f"decode of {DECODE_TOKENS}": decode | _peers(peers, model, engine, f"-p 0 -n {DECODE_TOKENS}"),
    }
    return {f"{Path(model).name}, {work}, tokens/s": in_turn(each, rounds) for work, each in sides.items()}


def compare_long_prompt(engine: Engine, model: str, peers: Mapping[str, str], rounds: int) -> Results:
    sides: dict[str, Rate] = {OURS: partial(prompt_rate, engine.load(), DEPTH)}
    sides |= _peers(peers, model, engine, f"-p {DEPTH} -n 0")
    return {f"{Path(model).name}, prompt of {DEPTH}, tokens/s": in_turn(sides, rounds)}


def compare_context(engine: Engine, model: str, peers: Mapping[str, str], rounds: int) -> Results:
    """Decoding after a long prompt."""
    sides: dict[str, Rate] = {OURS: partial(decode_rate, engine.load(), DEEP_TOKENS, DEPTH)}
    sides |= _peers(peers, model, engine, f"-p 0 -n {DEEP_TOKENS} -d {DEPTH}")
    return {f"{Path(model).name}, decode of {DEEP_TOKENS} after {DEPTH}, tokens/s": in_turn(sides, rounds)}


def compare_contention(engine: Engine, model: str, peers: Mapping[str, str], rounds: int) -> Results:
    """Decoding while another process spins, beside the same without it."""
    sides: dict[str, Rate] = {OURS: partial(decode_rate, engine.load(), DECODE_TOKENS)}
    sides |= _peers(peers, model, engine, f"-p 0 -n {DECODE_TOKENS // 8}")
    sides = {name: partial(_beside_a_busy_process, side) for name, side in sides.items()} | {"alone": sides[OURS]}
    return {f"{Path(model).name}, decode with one core taken, tokens/s": in_turn(sides, rounds)}


def _beside_a_busy_process(rate: Rate) -> float:
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as busy:
        try:
            assert busy.stdout and busy.stdout.readline()
            return rate()
        finally:
            busy.kill()


def _peers(peers: Mapping[str, str], model: str, engine: Engine, work: str) -> dict[str, Rate]:
    flags = ["-m", model, "-t", str(engine.threads), *work.split()]
    return {peer: partial(llama_bench, [*shlex.split(command), *flags]) for peer, command in peers.items()}


def llama_bench(command: list[str]) -> float:
    """The faster of two runs, unless the command has `-r`. A first run may be faulting mapped weights in."""
    runs = () if "-r" in command else ("-r", "2")
    result = subprocess.run([*command, *runs, "-o", "json"], capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{shlex.join(command)} failed:\n{result.stderr[-2000:]}")
    (test,) = json.JSONDecoder().raw_decode(result.stdout[result.stdout.index("[\n") :])[0]
    return float(max(test["samples_ts"]))


def check_answer(engine: Engine) -> None:
    pieces = engine.stream(engine.replies(["1, 2, 3, 4, 5, 6,"], Sampling(6, ignore_eos=True)))
    answer = "".join(piece.text for piece in pieces)
    if not answer.startswith(" 7, 8"):
        raise SystemExit(f"the model counts on from 6 with {answer!r}, so its speed means nothing")
