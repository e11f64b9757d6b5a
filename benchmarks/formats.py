"""Every kind of weight format with int8 activations, beside int4_g32 and our own f32. Run nothing else meanwhile."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import bitlathe as bl
from bitlathe.formats.codec import Array

FORMATS: dict[str, str | bl.Format] = {
    name: name
    for name in """
        ternary tq2_0 int2_g32 q2_k int3_g32 q3_k uint4_g128 q4_1 q4_k nf4 iq4_nl iq4_xs mxfp4 nvfp4 q5_0 q5_1 q5_k
        fp5_e2m2_g64 int6_g32 q6_k mxfp6 mxfp6_e3m2 int7_g32 int8 q8_0 mxint8 fp8_e4m3 fp8_e4m3_g128x128 fp8_e5m2
        fp8_e4m3fnuz fp8_e5m2fnuz mxfp8 mxfp8_e5m2
    """.split()  # noqa: SIM905
} | {"3-bit table": bl.Format(bl.Table([-1, -0.55, -0.27, 0, 0.2, 0.42, 0.68, 1]), group=32)}
STREAMED, DENSE = (1, 28672, 8192), (512, 4096, 4096)


class Case:
    def __init__(self, m: int, n: int, k: int) -> None:
        random = np.random.default_rng(0)
        self.x, self.w = random.standard_normal((m, k), np.float32), random.standard_normal((n, k), np.float32)

    def runner(self, format: str | bl.Format) -> tuple[Callable[[], Any], int]:
        """A call that has been checked, and the bytes of its weight."""
        weight = bl.quantize(self.w, format, method="nearest")
        run = partial(bl.linear, self.x, weight, activations="f32" if format == "f32" else "int8_g32")
        expected: Array = self.x[:4] @ weight.dequantize().T
        if not np.linalg.norm(run()[:4] - expected) < 1e-2 * np.linalg.norm(expected):
            raise SystemExit(f"the product with {format} is wrong")
        return run, weight.nbytes


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def speed_ratios(run: Callable[[], Any], references: list[Callable[[], Any]], rounds: int) -> list[float]:
    """Each is the median of ratios that were taken moments apart."""
    time.sleep(0.3)  # Lets the threads of the check's BLAS fall asleep.
    times = [[seconds(side) for side in (run, *references)] for _ in range(rounds)]
    return [statistics.median(row[side] / row[0] for row in times) for side in range(1, len(references) + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help="default: one or more of every kind")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--streamed", type=int, nargs=3, default=STREAMED, metavar=("M", "N", "K"))
    arguments = parser.parse_args()
    streamed, dense = Case(*arguments.streamed), Case(*DENSE)
    int4, int4_bytes = streamed.runner("int4_g32")
    references = [dense.runner(format)[0] for format in ("f32", "int4_g32")]
    print("| Format | Bits | Streaming rate | Streaming time | Beside f32 | Beside int4 |\n|---|---|---|---|---|---|")
    rates = []
    for name in arguments.formats:
        run, nbytes = streamed.runner(FORMATS.get(name, name))
        (speed,) = speed_ratios(run, [int4], 4 * arguments.rounds)
        rates.append(int4_bytes / 1e9 / statistics.median(seconds(int4) for _ in range(5)))
        of_f32, of_int4 = speed_ratios(dense.runner(FORMATS.get(name, name))[0], references, arguments.rounds)
        figures = 8 * nbytes / streamed.w.size, speed * nbytes / int4_bytes, 1 / speed, of_f32, of_int4
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)
    print(f"\nint4_g32 streamed {min(rates):.0f} to {max(rates):.0f} GB/s; median {statistics.median(rates):.0f}")


if __name__ == "__main__":
    main()
