"""The solver's one schedule beside the best of 100 timed alternatives, on 20 contractions that a seed draws.

Only this benchmark times schedules. To judge the model's constants, use a seed that they were not fitted to.
"""

import argparse
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from random import Random

import numpy as np

from bitlathe.analysis.access_patterns import at_sizes
from bitlathe.backends.cpu.encode import EncodeKernel
from bitlathe.backends.cpu.gemm import cost, search
from bitlathe.backends.cpu.gemm.cost import Product, Schedule
from bitlathe.backends.cpu.gemm.template import Gemm
from bitlathe.backends.cpu.gemm.view import views_of
from bitlathe.backends.cpu.program import CpuProgram
from bitlathe.backends.cpu.table import Launch
from bitlathe.backends.registry import backend_for
from bitlathe.formats.codec import Array
from bitlathe.formats.names import activation_format
from bitlathe.frontends.einsum_graph import einsum_graph, signature
from bitlathe.frontends.subscripts import parse_equation
from bitlathe.frontends.weight import packed_planes, quantize
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.fusion.grouping import form_groups
from bitlathe.graph.graph import Graph
from bitlathe.graph.groups import Encode
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.inline import inline
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Size, round_up
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32
from bitlathe.runtime.loader import load_kernel
from bitlathe.runtime.memory import allocate
from bitlathe.schedule.policy import predict
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import find_cpu

Run = Callable[[], None]

_SHAPES = 20
_MULTIPLICATIONS = range(1 << 22, 1 << 30)  # In one shape: from tens of microseconds to about ten milliseconds.
_LARGEST_MATRIX = 1 << 25
_FORMATS = (
    ("int4_g32", "int8_g32"),
    ("q4_k", "int8_g32"),
    ("int8_g32", "int8_g32"),
    ("mxfp4", "int8_g32"),
    ("nf4", "f32"),
    ("f16", "f32"),
    ("bf16", "bf16"),
)
_RIVALS = 20  # Of the alternatives, so many are the model's favourites, and as many the choice's neighbours.
_PASSES = 3
_FINALISTS = 8
_ROUNDS = 21
_TURN_SECONDS = 0.003


@dataclass(frozen=True)
class Case:
    contraction: Contraction
    arrays: dict[Buffer, Array]
    rows: int = 1  # Of this call, if the kernel's are symbolic.


@dataclass(frozen=True)
class Shape:
    name: str
    multiplications: int
    largest: int  # The elements of the largest operand.
    case: Callable[[Cpu], Case]


def einsum_case(subscripts: str, shapes: tuple[tuple[int, ...], ...], cpu: Cpu) -> Case:
    operands = [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed, shape in enumerate(shapes)]
    g, inputs, output = einsum_graph(parse_equation(subscripts, shapes), tuple(map(signature, operands)))
    (contraction,) = form_groups(inline(g), backend_for(cpu)).groups
    assert isinstance(contraction, Contraction)
    return Case(contraction, {**dict(zip(inputs, operands, strict=True)), output: np.empty(output.extents, np.float32)})


def linear_case(m: int, n: int, k: int, weights: str, activations: str, cpu: Cpu) -> Case:
    weight = quantize(np.random.default_rng(0).standard_normal((n, k), np.float32), weights, method="nearest")
    g, x, w = Graph(), array("x", f32, Size("rows"), k), nn.weight("w", (n, k), weight.format)
    y = g.output(nn.linear(g, nn.convert(g, x, activation_format(activations)), w))
    grouped = form_groups(g, backend_for(cpu))
    encode, contraction = grouped.groups
    assert isinstance(encode, Encode) and isinstance(contraction, Contraction)
    arrays = {b: allocate(tuple(at_sizes(e, {"rows": m}) for e in b.shape), b.dtype.numpy) for b in (*encode.writes, y)}
    arrays[x] = np.random.default_rng(1).standard_normal((m, k), np.float32)
    arrays.update(zip(grouped.weights[w].planes, packed_planes(weight, grouped.weights[w].packing), strict=True))
    _runner(EncodeKernel(encode).build(cpu), arrays, cpu)()
    return Case(contraction, arrays, m)


def _size(draw: Random, low: int, high: int) -> int:
    """Log-uniform. Two in three of the larger sizes are round, as most in real models are."""
    size = round(math.exp(draw.uniform(math.log(low), math.log(high))))
    return round_up(size, 1 << max(size.bit_length() - 3, 0)) if draw.random() < 2 / 3 else size


def _einsum(subscripts: str, multiplications: int, *shapes: tuple[int, ...]) -> Shape:
    name = f"`{subscripts}`, " + " by ".join(" x ".join(map(str, shape)) for shape in shapes)
    return Shape(name, multiplications, max(map(math.prod, shapes)), partial(einsum_case, subscripts, shapes))


def dense(draw: Random) -> Shape:
    m, n, k = _size(draw, 2, 2048), _size(draw, 32, 4096), _size(draw, 32, 4096)
    subscripts, second = draw.choice([("ik,kj", (k, n)), ("ik,jk", (n, k))])
    return _einsum(subscripts, m * n * k, (m, k), second)


def batched(draw: Random) -> Shape:
    b, m, n, k = _size(draw, 2, 64), *(_size(draw, 16, 512) for _ in range(3))
    subscripts, second = draw.choice([("bik,bkj->bij", (b, k, n)), ("bik,bjk->bij", (b, n, k))])
    return _einsum(subscripts, b * m * n * k, (b, m, k), second)


def quantised(draw: Random) -> Shape:
    m, n, k = _size(draw, 1, 512), _size(draw, 256, 16384), round_up(_size(draw, 256, 8192), 256)
    weights, activations = draw.choice(_FORMATS)
    name = f"`linear`, {weights} by {activations}, {m} x {n} x {k}"
    return Shape(name, m * n * k, n * k, partial(linear_case, m, n, k, weights, activations))


def convolution(draw: Random) -> Shape:
    b, c, k, side = _size(draw, 1, 8), _size(draw, 16, 256), _size(draw, 16, 256), _size(draw, 7, 64)
    taps, stride = draw.choice([(3, 1), (3, 1), (3, 2), (5, 1)])
    width, step = stride * (side - 1) + taps, stride if stride > 1 else ""
    window, multiplications = f"({step}x+r)({step}y+s)", b * c * k * (side * taps) ** 2
    if draw.random() < 1 / 2:
        return _einsum(f"bc{window},kcrs->bkxy", multiplications, (b, c, width, width), (k, c, taps, taps))
    return _einsum(f"b{window}c,rsck->bxyk", multiplications, (b, width, width, c), (taps, taps, c, k))


def shapes(seed: int) -> Iterator[Shape]:
    draw = Random(seed)
    for kind in islice(cycle([dense, batched, quantised, convolution]), _SHAPES):
        drawn = iter(partial(kind, draw), None)
        yield next(s for s in drawn if s.multiplications in _MULTIPLICATIONS and s.largest <= _LARGEST_MATRIX)


def alternatives(products: list[Product], chosen: Schedule, count: int, draw: Random, cpu: Cpu) -> list[Schedule]:
    """From every legal schedule, pruned or not: the model's favourites, the choice's neighbours, the rest at random."""
    favourites, at_random = [], []
    neighbours: list[Schedule] = []
    own = cost.table_of([chosen])
    for view, product in enumerate(products):
        for tile in _register_tiles(product, cpu):
            table = search.legal(product, tile)
            cycles = predict(cost.candidates(product, table, cpu), cpu).cycles
            schedule = partial(cost.schedule_at, table, view=view)
            favourites.append((cycles.min(), schedule(cycles.argmin())))
            at_random += [schedule(draw.randrange(len(table))) for _ in range(count)]
            if view == chosen.view:
                neighbours += map(schedule, np.flatnonzero((table != own).sum(axis=1) == 1))
    best = [schedule for _, schedule in sorted(favourites, key=lambda entry: entry[0])]
    draw.shuffle(neighbours)
    draw.shuffle(at_random)
    distinct = dict.fromkeys(chain([chosen], best[:_RIVALS], neighbours[:_RIVALS], at_random))
    return [*distinct][1 : count + 1]


def _register_tiles(product: Product, cpu: Cpu) -> list[Schedule]:
    """The solver's own, and those with down to half as many rows, which it never considers. No hint limits a task."""
    tiles = []
    for tile, _ in search.register_tiles(product, cpu):
        panels = cost.fewest_panels(product.group, tile.vectors * product.instruction.rows)
        for rows in range(tile.rows, tile.rows // 2, -product.instruction.height):
            tiles.append(replace(tile, rows=rows, task_rows=rows, panels=panels, depth=product.unit))
    return [*dict.fromkeys(tiles)]


def _runner(kernel: Kernel, arrays: dict[Buffer, Array], cpu: Cpu) -> Run:
    native = load_kernel(fingerprint((kernel.parameters, kernel.body)).digest, lambda: kernel, cpu)
    return partial(CpuProgram([[Launch(native, kernel.parameters)]], []), arrays, cpu.cores)


def solved(case: Case, cpu: Cpu) -> Schedule:
    ranges = Gemm(case.contraction).schedules(cpu)
    return replace(next(s for s in ranges if s.up_to is None or case.rows <= s.up_to), up_to=None)


def compiled(case: Case, chosen: Schedule, count: int, cpu: Cpu) -> dict[Schedule, Run]:
    """The choice and then its alternatives, each checked to give the same bits."""
    products = [view.product({"rows": case.rows}) for view in views_of(case.contraction, cpu)]
    runs, result, expected = {}, case.arrays[case.contraction.writes[0]], None
    for schedule in (chosen, *alternatives(products, chosen, count, Random(0), cpu)):
        runs[schedule] = _runner(Gemm(case.contraction).instantiate((schedule,), cpu), case.arrays, cpu)
        result.fill(np.nan)
        runs[schedule]()
        expected = result.copy() if expected is None else expected
        if not np.array_equal(result, expected):
            raise SystemExit(f"{schedule} gives another result than {chosen}")
    return runs


def _seconds(run: Run) -> float:
    """The median of the runs that fill one turn, and of one at least."""
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def _in_turn(runs: list[Run], rounds: int) -> Array:
    """Seconds, by round and run. A machine's speed drifts, so rounds are short and each has its own order."""
    seconds = np.empty((rounds, len(runs)))
    for round_ in range(rounds):
        for index in Random(round_).sample(range(len(runs)), len(runs)):
            seconds[round_, index] = _seconds(runs[index])
    return seconds


@dataclass(frozen=True)
class Result:
    seconds: float  # Of the choice.
    share: float  # Its speed over that of the best.
    screened: list[tuple[Schedule, float]]


def measure(runs: dict[Schedule, Run]) -> Result:
    """Screen all, race the fastest few, and time their winner afresh beside the choice, which is the first of `runs`.

    The rounds that pick the winner are not those that give its time, so luck in the one does not count in the other.
    """
    own, *others = runs
    screened = dict(zip(runs, _in_turn([*runs.values()], _PASSES).min(axis=0), strict=True))
    finalists = sorted(others, key=screened.__getitem__)[:_FINALISTS]
    race = _in_turn([runs[schedule] for schedule in finalists], _ROUNDS)
    winner = finalists[np.median(race / race.mean(axis=1, keepdims=True), axis=0).argmin()]
    chosen, best = _in_turn([runs[own], runs[winner]], 2 * _ROUNDS).T
    return Result(float(np.median(chosen)), min(float(np.median(best / chosen)), 1), [*screened.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--alternatives", type=int, default=100)
    parser.add_argument("--target")
    parser.add_argument("--json", type=Path, help="also write every timing to this file")
    arguments = parser.parse_args()
    os.environ["BITLATHE_CACHE_GB"] = "0"  # None of these kernels is wanted again.
    cpu, results, solving = find_cpu(arguments.target), {}, []
    print(f"{cpu.name}, {cpu.cores} threads\n")
    print("| Contraction | Chosen, ms | Share of the best | Solving, ms |\n|---|---|---|---|")
    for shape in shapes(arguments.seed):
        case, start = shape.case(cpu), time.perf_counter()
        chosen = solved(case, cpu)
        solving.append(1e3 * (time.perf_counter() - start))
        results[shape.name] = result = measure(compiled(case, chosen, arguments.alternatives, cpu))
        print(f"| {shape.name} | {1e3 * result.seconds:.2f} | {result.share:.0%} | {solving[-1]:.0f} |", flush=True)
    shares = [result.share for result in results.values()]
    mean = statistics.geometric_mean(shares)
    print(f"\nGeometric mean {mean:.1%}, least {min(shares):.1%}. Median solve {statistics.median(solving):.0f} ms.")
    if arguments.json:
        arguments.json.write_text(json.dumps({name: asdict(result) for name, result in results.items()}))


if __name__ == "__main__":
    main()
