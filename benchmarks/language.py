"""The kernel language's lessons beside OpenBLAS and PyTorch's eager operators."""

import argparse
import os
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from method import in_turn, rate_of
from threadpoolctl import threadpool_limits

from bitlathe import lang
from bitlathe.targets.host import host

Sides = dict[str, Callable[[], object]]


def lesson(number: int) -> dict[str, Any]:
    return runpy.run_path(str(next(Path(__file__).parents[1].glob(f"examples/lesson_{number:02}_*.py"))))


def matmul(side: int) -> Sides:
    own, (a, b) = lesson(6), np.random.default_rng(0).standard_normal((2, side, side), np.float32)
    loops = own["matmul"].procedure(a, b, c := np.empty_like(a))
    schedules = {
        "Bitlathe": own["scheduled"](loops, host().lanes),
        "automatic": loops.apply(lang.Schedule.automatic(loops)),
    }
    for procedure in schedules.values():
        c[:] = 0
        procedure(a, b, c)
        np.testing.assert_allclose(c, a @ b, atol=1e-2)
    return {name: partial(p, a, b, c) for name, p in schedules.items()} | {"OpenBLAS": partial(np.matmul, a, b, out=c)}


def operator(number: int, name: str, eager: Callable[[Any], Any]) -> Sides:
    """Both sides take a tensor, and return a new one."""
    ours, x = lesson(number)[name], torch.randn(4096, 4096)
    np.testing.assert_allclose(ours(x), eager(x), rtol=1e-4, atol=1e-5)
    return {"Bitlathe": partial(ours, x), "PyTorch": partial(eager, x)}


def attention(heads: int, length: int, size: int) -> Sides:
    (q, k, v), out = torch.randn(3, heads, length, size), torch.empty(heads, length, size)
    ours = partial(lesson(8)["attention"], q, k, v, out, block=128)
    eager = partial(torch.nn.functional.scaled_dot_product_attention, q[None], k[None], v[None], is_causal=True)
    ours()
    np.testing.assert_allclose(out, eager()[0], atol=1e-4)
    return {"Bitlathe": ours, "PyTorch": eager}


CASES: dict[str, Callable[[], Sides]] = {
    **{f"matmul, {side}": partial(matmul, side) for side in (1000, 1024, 2048)},
    "GELU, 4096 x 4096": partial(operator, 2, "gelu", torch.nn.functional.gelu),
    "softmax, 4096 x 4096": partial(operator, 5, "softmax", partial(torch.softmax, dim=1)),
    "attention, 12 x 1024 x 64": partial(attention, 12, 1024, 64),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Only the cases whose names start so.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["BITLATHE_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    print("| Work | Milliseconds (speed-up over the last) |\n|---|---|")
    with threadpool_limits(arguments.threads):
        for name in (name for name in CASES if name.startswith(tuple(arguments.names or [""]))):
            rates = in_turn({side: rate_of(run, 1e9, 0.2) for side, run in CASES[name]().items()}, arguments.rounds)
            peer = [*rates.values()][-1]
            print(
                f"| {name} | {', '.join(f'{s} {1e3 / rate:.3g} ({rate / peer:.2f}x)' for s, rate in rates.items())} |"
            )


if __name__ == "__main__":
    main()
