"""The scan at the sizes of Qwen3.5-0.8B and Granite 4.0 H, for a prompt and for one token.

Every layer has a state of its own, so that a single token's comes from beyond the core's caches, as in a model.
"""

import argparse
import math
from collections.abc import Callable

import numpy as np
from limits import instruction_probe
from method import Rate, in_turn, print_table, rate_of

from bitlathe.backends.compiled import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import recurrences
from bitlathe.graph.ops.scans import Element, Recurrence, RecurrentCache, scan_sequences
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.functions import silu
from bitlathe.ir.types import f32, i64
from bitlathe.runtime.memory import allocate
from bitlathe.targets.host import host

LAYERS, CHANNELS, PROMPT, SECONDS = 18, 6144, 256, 0.1


def delta_rule(x: Element) -> Recurrence:
    queries, keys, values = (lambda t, h, i, part=part: x(t, (part * 16 + h) * 128 + i) for part in range(3))
    return recurrences.gated_delta_rule(128, queries, keys, values, *(lambda t, h, n=n: x(t, h + n) for n in range(4)))


def mamba2(x: Element) -> Recurrence:
    b, c = (lambda t, h, i, part=part: x(t, 3072 + part * 128 + i) for part in range(2))
    return recurrences.state_space(128, lambda t, h, i: x(t, h * 64 + i), b, c, x, x, lambda h: x(0, h))


def convolution(x: Element) -> Recurrence:
    return recurrences.causal_convolution(
        x, lambda tap, channel: x(0, channel) + tap.cast(f32), 4, lambda y, *_: silu(y)
    )


# A token's results, and the multiplications that an element of the state takes in a step.
KINDS: dict[str, tuple[Callable[[Element], Recurrence], tuple[int, ...], int]] = {
    "delta rule": (delta_rule, (16, 128), 4),
    "Mamba2": (mamba2, (48, 64), 3),
    "convolution": (convolution, (CHANNELS,), 1),
}


def row(name: str, threads: int, rounds: int) -> list[str]:
    define, shape, multiplications = KINDS[name]
    g, tokens = Graph(), Size("tokens")
    x = array("x", f32, tokens, CHANNELS)
    cache = RecurrentCache(1, array("starts", i64, 2), array("sources", i64, 1), array("targets", i64, tokens))
    recurrence = define(lambda *i: x[i])
    for _ in range(LAYERS):
        scan_sequences(g, "y", (tokens, *shape), recurrence, cache)
    program, limit = compile_graph(g, "scan", host()).program, instruction_probe(host().fma, host(), threads)
    program.reserve(cache.buffers)

    def tokens_rate(length: int) -> Rate:
        inputs = allocate((length, CHANNELS), np.float32)
        inputs[:] = np.random.default_rng(0).uniform(0.01, 0.1, inputs.shape)
        slots = {cache.sources: np.zeros(1, np.int64), cache.targets: np.zeros(length, np.int64)}
        arrays = {x: inputs, cache.starts: np.array([0, length]), **slots}
        return rate_of(lambda: program(arrays, threads), LAYERS * length, SECONDS)

    sides = {"prompt": tokens_rate(PROMPT), "decode": tokens_rate(1), "limit": rate_of(limit.run, limit.work, SECONDS)}
    prompt, decode, peak = in_turn(sides, rounds).values()
    share = 2 * multiplications * math.prod(shape) * recurrence.depth * prompt / peak
    return [name, f"{1e-3 / prompt:.1f}", f"{share:.0%}", f"{1e-3 / decode:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    table = [row(name, arguments.threads, arguments.rounds) for name in KINDS]
    print_table(["Microseconds a token and layer", "Prompt", "Share of the limit of `fma`", "Decode"], table)


if __name__ == "__main__":
    main()
