"""A graph that alternates between native code and PyTorch, on OpenMP's threads and on a pool of our own."""

import argparse
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import torch
from method import Rate, in_turn


def alternating(x: torch.Tensor) -> torch.Tensor:
    for _ in range(16):
        x = torch.erfc(torch.tanh(x * 1.5).sin() + x.cos())  # There is no rule for erfc.
    return x


def milliseconds(run: Callable[[], object], setting: Callable[[], AbstractContextManager[object]]) -> Rate:
    def measure() -> float:
        with setting():
            runs, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < 0.2:
                run()
                runs += 1
        return elapsed / runs * 1e3

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=1 << 17)
    x, compiled = torch.randn(parser.parse_args().elements), torch.compile(alternating, backend="bitlathe")
    torch.testing.assert_close(compiled(x), alternating(x), atol=1e-4, rtol=1e-4)
    sides = {
        "eager": milliseconds(lambda: alternating(x), nullcontext),
        "on OpenMP's threads": milliseconds(lambda: compiled(x), nullcontext),
        "on our own": milliseconds(
            lambda: compiled(x), lambda: patch("bitlathe.frontends.torch_threads._open_mp", lambda: None)
        ),
    }
    for name, value in in_turn(sides, 5).items():
        print(f"{name}: {value:.2f} ms")


if __name__ == "__main__":
    main()
