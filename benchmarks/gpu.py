"""Time `linear` on a GPU beside cuBLAS and PyTorch's int4 kernel. Every result is checked before it is timed.

With --compile, time the compiling of the same kernels instead, which needs no card.
"""

import argparse
import copy
import importlib.util
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

import bitlathe as bl
from bitlathe.backends.gpu.launches import launches_of
from bitlathe.backends.gpu.program import device_of
from bitlathe.backends.registry import backend_for
from bitlathe.codegen.pipeline import compile_kernel
from bitlathe.formats.format import F16
from bitlathe.formats.names import weight_format
from bitlathe.frontends.weight import Weight, packed_planes, peak_range
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.pipeline import lower
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f16
from bitlathe.runtime.device import Allocation, DeviceArray
from bitlathe.runtime.sizes import evaluate
from bitlathe.targets.cuda_driver import card
from bitlathe.targets.nvidia import GPUS, Gpu

Case: TypeAlias = tuple[str, int, int, int]  # The weight's format, M, N and K.

SHAPES: Final = ((14336, 57344), (8192, 28672))  # N and K. Even in 3 bits, neither fits in an H100's L2 cache.
_EVERY_M: Final = (1, 16, 32, 128, 4096)
_ROWS: Final = {
    **dict.fromkeys(("int4_g128", "f16"), _EVERY_M),
    **dict.fromkeys(("nf4", "mxfp4", "fp8_e4m3", "int3_g128"), (1, 16)),
}
# A format, its values of M, and the least ratio to the speed of cuBLAS on an H100.
_GOALS: Final = (
    ("int4_g128", (1, 16), 3.0),
    ("int4_g128", (32,), 2.0),
    ("int4_g128", (4096,), 0.8),
    ("f16", _EVERY_M, 0.85),
)

_OURS: Final = "Bitlathe"
_CUBLAS: Final = "cuBLAS f16"
_DEVICE: Final = "cuda"
_TORCH_INT4: Final = "PyTorch int4"
_SAMPLE_ROWS: Final = 256
_GROUP: Final = 128
_ROUNDS: Final = 7
_ROUND_MILLISECONDS: Final = 30
_CALLS_PER_GRAPH: Final = 8  # Of a short product, so that the gap between two replays counts for little.
_MOST_SHORT_ROWS: Final = 128


@dataclass(frozen=True, slots=True)
class Side:
    multiply: Callable[[Any], Any]
    sample: Any  # The exact values of the rows that its weight repeats, in f64.
    dtype: Any = torch.float16
    tolerance: float = 3e-3


def compare(format: str, n: int, k: int) -> Iterator[tuple[int, dict[str, float]]]:
    """For each M, the microseconds of a call by each side."""
    values = np.random.default_rng(0).standard_normal((_SAMPLE_ROWS, k), np.float32) / np.float32(k**0.5)
    sample = bl.quantize(values, format, method="nearest")
    weight, picked = enlarged(sample, n, card(0, None))
    exact, rows = torch.from_numpy(sample.dequantize()).to(_DEVICE).double(), torch.from_numpy(picked).to(_DEVICE)
    sides = {
        _OURS: Side(partial(bl.linear, weight=weight), exact),
        _CUBLAS: Side(partial(torch.nn.functional.linear, weight=exact.half()[rows]), exact),
    }
    if format == f"int4_g{_GROUP}":
        sides[_TORCH_INT4] = _torch_int4(k, rows)
    for m in _ROWS[format]:
        x = torch.randn(m, k, device=_DEVICE)
        yield m, _in_turn({name: _checked_timer(name, side, x.to(side.dtype), rows) for name, side in sides.items()})


def enlarged(sample: Weight, outputs: int, gpu: Gpu) -> tuple[Weight, NDArray[np.int64]]:
    """A large weight, made of a small one's packed strips, and the row of the sample that each of its rows is.

    Quantising it whole would take many minutes. Only `linear` on this GPU can use it.
    """
    small, large = (backend_for(gpu).packing((n, sample.shape[1]), sample.format) for n in (sample.shape[0], outputs))
    height = math.lcm(*(plane.covers[0] for plane in large.planes))
    assert sample.shape[0] % height == outputs % height == 0, f"the rows of {sample.format} go in groups of {height}"
    # In no order, so that a kernel which reads the wrong strip gives a wrong result.
    picks = np.random.default_rng(0).permutation(outputs // height) % (sample.shape[0] // height)

    device, planes = device_of(gpu), []
    with device.current(0):
        for source, plane in zip(packed_planes(sample, small), large.planes, strict=True):
            pieces = source.reshape(sample.shape[0] // height, -1)
            assert plane.shape == (len(source) * outputs // sample.shape[0], *source.shape[1:])
            memory, nbytes = Allocation(device, len(picks) * pieces[0].nbytes), pieces[0].nbytes
            for place, pick in enumerate(picks):
                device.write(memory.address + place * nbytes, pieces[pick].ctypes.data, nbytes, 0)
            strides = tuple(math.prod(plane.shape[axis + 1 :]) * source.itemsize for axis in range(source.ndim))
            planes.append(DeviceArray(memory.address, plane.shape, strides, source.dtype, memory))
        device.wait(0)

    peak_range(sample)  # The copy has no codes on the host to find it from.
    weight = copy.copy(sample)
    weight._packing, weight._planes, weight._on_devices = large, {}, {device: tuple(planes)}
    return weight, (picks[:, None] * height + np.arange(height)).reshape(-1)


def _torch_int4(k: int, rows: Any) -> Side:
    """It takes only bf16, and has a zero point beside each scale. Its time does not depend on the codes."""
    codes = torch.randint(16, (_SAMPLE_ROWS, k), dtype=torch.uint8, device=_DEVICE)
    scales = ((1 + torch.rand(_SAMPLE_ROWS, k // _GROUP, device=_DEVICE)) / (8 * k**0.5)).bfloat16()
    exact = (codes.double() - 8) * scales.double().repeat_interleave(_GROUP, dim=1)
    packed = torch._convert_weight_to_int4pack((codes[:, 0::2] << 4 | codes[:, 1::2])[rows], 8)
    parts = torch.stack([scales, torch.zeros_like(scales)], dim=2)[rows].transpose(0, 1).contiguous()
    return Side(lambda x: torch._weight_int4pack_mm(x, packed, _GROUP, parts), exact, torch.bfloat16, 2e-2)


def _checked_timer(name: str, side: Side, x: Any, rows: Any) -> Callable[[], float]:
    """What gives the microseconds of one call, by replaying the very graph whose result was checked."""
    side.multiply(x)  # To compile and allocate, which a capture forbids.
    graph, calls = torch.cuda.CUDAGraph(), _CALLS_PER_GRAPH if len(x) <= _MOST_SHORT_ROWS else 1
    with torch.cuda.graph(graph):
        results = [side.multiply(x) for _ in range(calls)]
    results[-1].fill_(float("nan"))
    graph.replay()
    expected = (x.double() @ side.sample.T)[:, rows]
    if not (error := float((results[-1].double() - expected).norm() / expected.norm())) < side.tolerance:
        raise SystemExit(f"error: the result of {name} for {len(x)} rows has a relative error of {error:.3g}.")
    replays = max(1, round(_ROUND_MILLISECONDS / _milliseconds(graph, 1)))
    return _Timer(graph, replays, calls, (x, results))


@dataclass(frozen=True, slots=True)
class _Timer:
    graph: Any
    replays: int
    calls: int
    arrays: object  # A graph does not keep its own alive.

    def __call__(self) -> float:
        return 1000 * _milliseconds(self.graph, self.replays) / (self.replays * self.calls)


def _milliseconds(graph: Any, replays: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _in_turn(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """As on a CPU, but with no pause between sides, in which a GPU would lower its clocks."""
    _warm_up, *rounds = ({name: timer() for name, timer in timers.items()} for _ in range(1 + _ROUNDS))
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def verdicts(ratios: Mapping[Case, float]) -> Iterator[str]:
    """For each goal that was measured, whether it is met at all of its shapes."""
    for format, rows, goal in _GOALS:
        cases = [(format, m, n, k) for m in rows for n, k in SHAPES]
        if all(case in ratios for case in cases):
            worst = min(ratios[case] for case in cases)
            verdict = "met" if worst >= goal else "missed"
            yield f"{format} at {goal}x cuBLAS for M in {list(rows)}: {verdict}, with {worst:.2f}x at worst"


def time_products(formats: Sequence[str]) -> None:
    card(0, None)  # Its error says what this machine lacks.
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name(0)}, PyTorch {torch.__version__}\n")
    print("| Weights | M x N x K | Bitlathe, us | Peers, us (our ratio) |\n|---|---|---|---|")
    ratios: dict[Case, float] = {}
    for format, (n, k) in product(formats, SHAPES):
        for m, times in compare(format, n, k):
            ours = times.pop(_OURS)
            ratios[format, m, n, k] = times[_CUBLAS] / ours
            peers = ", ".join(f"{peer} {each:.1f} ({each / ours:.2f}x)" for peer, each in times.items())
            print(f"| {format} | {m} x {n} x {k} | {ours:.1f} | {peers} |", flush=True)
    print("", *verdicts(ratios), sep="\n")


def product_ptx(m: int, n: int, k: int, format: str, gpu: Gpu) -> bytes:
    """From the graph on, and so with the solving."""
    g, rows = Graph(), Size("rows")
    y = nn.linear(g, nn.convert(g, array("x", f16, rows, k), F16), nn.weight("w", (n, k), weight_format(format)))
    g.output(nn.elementwise(g, "y", lambda value: value.cast(f16), y))
    (launch,) = launches_of(lower(g, backend_for(gpu)).steps[-1], partial(evaluate, sizes={rows: m}), gpu)
    return compile_kernel(launch.kernel, gpu).code


def time_compiling(formats: Sequence[str]) -> None:
    triton = importlib.util.find_spec("triton")
    if not (triton and triton.origin):
        raise SystemExit("error: ptxas comes with Triton. Install the `test` extra.")
    ptxas, seconds = Path(triton.origin).parent / "backends/nvidia/bin/ptxas", list[tuple[float, float]]()
    with tempfile.TemporaryDirectory() as folder:
        for gpu, format, (n, k) in product(GPUS.values(), formats, SHAPES):
            for m in _ROWS[format]:
                start = time.perf_counter()
                (Path(folder) / "kernel.ptx").write_bytes(product_ptx(m, n, k, format, gpu))
                middle = time.perf_counter()
                subprocess.run([ptxas, f"--gpu-name={gpu.architecture}", "kernel.ptx"], cwd=folder, check=True)
                seconds.append((middle - start, time.perf_counter() - middle))
    ours, theirs = zip(*seconds, strict=True)
    for name, times in {"to PTX": ours, "ptxas": theirs, "both": [*map(sum, seconds)]}.items():
        print(f"{name}: median {statistics.median(times):.2f} s, most {max(times):.2f} s, of {len(times)} kernels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=_ROWS, default=list(_ROWS))
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    try:
        (time_compiling if arguments.compile else time_products)(arguments.formats)
    except bl.BitlatheError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
