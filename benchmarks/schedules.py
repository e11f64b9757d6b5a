"""The solver's one schedule beside many timed alternatives. The product itself never times anything."""

import argparse
import json
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from bitlathe.analysis.access_patterns import at_sizes
from bitlathe.backends.cpu.gemm import cost as solver
from bitlathe.backends.cpu.gemm.cost import Product, Schedule
from bitlathe.backends.cpu.gemm.template import Contraction
from bitlathe.backends.cpu.program import Launch, Program
from bitlathe.formats.codec import Array
from bitlathe.formats.names import activation_format
from bitlathe.frontends.einsum import einsum_graph, signature
from bitlathe.frontends.subscripts import parse_equation
from bitlathe.frontends.weight import packed_planes, quantize
from bitlathe.graph.fusion.groups import form_groups
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.inline import inline
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Size
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32
from bitlathe.runtime.loader import load_kernel
from bitlathe.runtime.memory import allocate
from bitlathe.schedule.policy import predict
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import find_cpu

_RUNNERS_UP = 20
_PASSES = 7
_FINALISTS = 6
_ROUNDS = 31


@dataclass(frozen=True)
class Case:
    contraction: Contraction
    arrays: dict[Buffer, Array]
    rows: int | None = None  # If the kernel's are symbolic.


def einsum_case(subscripts: str, *shapes: tuple[int, ...], cpu: Cpu) -> Case:
    operands = [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed, shape in enumerate(shapes)]
    g, inputs, output = einsum_graph(parse_equation(subscripts, shapes), tuple(map(signature, operands)))
    (contraction,) = form_groups(inline(g), cpu).groups
    assert isinstance(contraction, Contraction)
    return Case(contraction, {**dict(zip(inputs, operands, strict=True)), output: np.empty(output.extents, np.float32)})


def linear_case(m: int, n: int, k: int, weights: str, activations: str, cpu: Cpu) -> Case:
    weight = quantize(np.random.default_rng(0).standard_normal((n, k), np.float32), weights)
    g, x, w = Graph(), array("x", f32, Size("rows"), k), nn.weight("w", (n, k), weight.format)
    y = g.output(nn.linear(g, nn.convert(g, x, activation_format(activations)), w))
    grouped = form_groups(g, cpu)
    encode, contraction = grouped.groups
    assert isinstance(contraction, Contraction)
    arrays = {b: allocate(tuple(at_sizes(e, {"rows": m}) for e in b.shape), b.dtype.numpy) for b in (*encode.writes, y)}
    arrays[x] = np.random.default_rng(1).standard_normal((m, k), np.float32)
    arrays.update(zip(grouped.weights[w].planes, packed_planes(weight, grouped.weights[w].packing), strict=True))
    _runner(encode.build(cpu), arrays, cpu)()
    return Case(contraction, arrays, m)


# At M = 1 the weights are larger than a last-level cache.
CASES: dict[str, Callable[..., Case]] = {
    "int4 linear, 1 x 28672 x 8192": partial(linear_case, 1, 28672, 8192, "int4_g32", "int8_g32"),
    "int4 linear, 16 x 14336 x 4096": partial(linear_case, 16, 14336, 4096, "int4_g32", "int8_g32"),
    "int4 linear, 512 x 2560 x 960": partial(linear_case, 512, 2560, 960, "int4_g32", "int8_g32"),
    "f16 linear, 16 x 4096 x 4096": partial(linear_case, 16, 4096, 4096, "f16", "f32"),
    "f32 linear, 512 x 2048 x 2048": partial(linear_case, 512, 2048, 2048, "f32", "f32"),
    "ik,kj, 1 x 8192 x 4096": partial(einsum_case, "ik,kj", (1, 4096), (4096, 8192)),
    "ik,jk, 1 x 8192 x 4096": partial(einsum_case, "ik,jk", (1, 4096), (8192, 4096)),
    "ik,kj, 16 x 4096 x 4096": partial(einsum_case, "ik,kj", (16, 4096), (4096, 4096)),
    "ik,kj, 512 x 4096 x 4096": partial(einsum_case, "ik,kj", (512, 4096), (4096, 4096)),
    "ik,jk, 1021 x 1021 x 1021": partial(einsum_case, "ik,jk", (1021, 1021), (1021, 1021)),
    "batched, 48 of 128 x 128 x 64": partial(einsum_case, "bik,bjk->bij", (48, 128, 64), (48, 128, 64)),
    "3 x 3 convolution, 64 channels of 56 x 56": partial(
        einsum_case, "bc(x+r)(y+s),kcrs->bkxy", (2, 64, 58, 58), (64, 64, 3, 3)
    ),
    "3 x 3 convolution, stride 2, channels last, 256 of 14 x 14": partial(
        einsum_case, "b(2x+r)(2y+s)c,rsck->bxyk", (4, 29, 29, 128), (3, 3, 128, 256)
    ),
    "aebf,dfce->abcd, all 32": partial(einsum_case, "aebf,dfce->abcd", (32,) * 4, (32,) * 4),
}


def products_of(case: Case, cpu: Cpu) -> list[Product]:
    return [view.product({"rows": case.rows or 1}, cpu) for view in case.contraction.views(cpu)]


def alternatives(products: list[Product], chosen: Schedule, count: int, cpu: Cpu) -> list[Schedule]:
    """The choice's neighbours, those that the model ranks next, and then legal schedules at random."""
    ranked: list[tuple[float, Schedule]] = []
    for view, product in enumerate(products):
        table = solver.space(product, [tile for tile, _ in solver.register_tiles(product, cpu)], solver.SIDES_TRIED)
        times = predict(solver.candidates(product, table, cpu), cpu).cycles
        ranked += [(time, solver.schedule_at(table, index, view)) for index, time in enumerate(times)]
    legal = [schedule for _, schedule in sorted(ranked, key=lambda entry: entry[0])]
    drawn = random.Random(0).sample(legal, min(count, len(legal)))
    in_order = [*_neighbours(chosen, legal), *legal[:_RUNNERS_UP], *drawn]
    return [schedule for schedule in dict.fromkeys(in_order) if schedule != chosen][:count]


def _neighbours(chosen: Schedule, legal: list[Schedule]) -> Iterator[Schedule]:
    """For each choice, its two nearest values on either side, with the other choices as near as they can stay."""
    own = asdict(replace(chosen, up_to=0))

    def distance(schedule: Schedule) -> float:
        return sum(abs(math.log((1 + value) / (1 + (getattr(schedule, name) or 0)))) for name, value in own.items())

    nearest = sorted(legal, key=distance)
    for name, value in own.items():
        by_value = {getattr(schedule, name) or 0: schedule for schedule in reversed(nearest)}
        below, above = sorted(v for v in by_value if v < value), sorted(v for v in by_value if v > value)
        yield from (by_value[v] for v in (*below[-2:], *above[:2]))


def _runner(kernel: Kernel, arrays: dict[Buffer, Array], cpu: Cpu) -> Callable[[], None]:
    native = load_kernel(fingerprint((kernel.parameters, kernel.body)).digest, lambda: kernel, cpu)
    return partial(Program([[Launch(native, kernel.parameters)]], []), arrays, cpu.cores)


def _seconds(run: Callable[[], None], budget: float) -> float:
    """The median of the runs that fill `budget`, and of one at least."""
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def _in_turn(runs: list[Callable[[], None]], rounds: int) -> Array:
    """[round, run]. A shared machine's speed swings within seconds, so rounds are short, and each has its own order."""
    seconds = np.empty((rounds, len(runs)))
    for round_ in range(rounds):
        for index in random.Random(round_).sample(range(len(runs)), len(runs)):
            seconds[round_, index] = _seconds(runs[index], 0.005)
    return seconds


def measure(case: Case, count: int, cpu: Cpu) -> dict[str, object]:
    """The fastest few of all are timed again, in turn with the choice, so that luck picks no winner."""
    start = time.perf_counter()
    ranges = case.contraction.schedules(cpu)
    solving = time.perf_counter() - start
    chosen = replace(next(s for s in ranges if s.up_to is None or (case.rows or 0) <= s.up_to), up_to=None)

    runs, result, expected = {}, case.arrays[case.contraction.writes[0]], None
    for schedule in (chosen, *alternatives(products_of(case, cpu), chosen, count, cpu)):
        runs[schedule] = _runner(case.contraction.instantiate((schedule,), cpu), case.arrays, cpu)
        result.fill(np.nan)
        runs[schedule]()
        expected = result.copy() if expected is None else expected
        if not np.array_equal(result, expected):
            raise SystemExit(f"{schedule} gives another result than {chosen}")
    screened = dict(zip(runs, np.quantile(_in_turn([*runs.values()], _PASSES), 0.25, axis=0), strict=True))

    finalists = dict.fromkeys([chosen, *sorted(screened, key=screened.__getitem__)[:_FINALISTS]])
    rounds = _in_turn([runs[schedule] for schedule in finalists], _ROUNDS)
    own, share = np.median(rounds[:, 0]), np.median(rounds / rounds[:, :1], axis=0).min()
    timed = [asdict(schedule) | {"seconds": seconds} for schedule, seconds in screened.items()]
    return {
        "solving": solving,
        "seconds": own,
        "best": own * share,
        "alternatives": len(timed) - 1,
        "timed": timed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", type=int, choices=range(len(CASES)), help="cases, by position")
    parser.add_argument("--alternatives", type=int, default=100)
    parser.add_argument("--target")
    parser.add_argument("--json", type=Path, help="also write every timing to this file")
    arguments = parser.parse_args()
    os.environ["BITLATHE_CACHE_GB"] = "0"  # None of these kernels is wanted again.
    cpu, results, shares, solving = find_cpu(arguments.target), {}, [], []
    print(f"{cpu.name}, {cpu.cores} threads\n")
    print("| Shape | Alternatives | Chosen, ms | Best, ms | Speed | Solving, ms |\n|---|---|---|---|---|---|")
    for name in [[*CASES][position] for position in arguments.only or range(len(CASES))]:
        results[name] = found = measure(CASES[name](cpu=cpu), arguments.alternatives, cpu)
        own, best, solved = (1e3 * float(str(found[key])) for key in ("seconds", "best", "solving"))
        shares.append(best / own)
        solving.append(solved)
        print(f"| {name} | {found['alternatives']} | {own:.2f} | {best:.2f} | {best / own:.0%} | {solved:.0f} |")
        sys.stdout.flush()
        if arguments.json:
            arguments.json.write_text(json.dumps(results))
    mean = statistics.geometric_mean(shares)
    print(f"\nGeometric mean {mean:.1%}, least {min(shares):.1%}. Median solve {statistics.median(solving):.0f} ms.")


if __name__ == "__main__":
    main()
