"""Time the compiling of the benchmark's GPU kernels, to PTX and then by NVIDIA's assembler. It needs no card."""

import importlib.util
import statistics
import subprocess
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

from gpu_goals import ROWS, SHAPES

from bitlathe.codegen.dump import Dump
from bitlathe.codegen.pipeline import compile_kernel
from bitlathe.dsl.builder import array
from bitlathe.formats.format import F16
from bitlathe.formats.names import weight_format
from bitlathe.graph import ops
from bitlathe.graph.compile import group_graph
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f16
from bitlathe.kernels.gpu.launches import launches_of
from bitlathe.runtime.sizes import evaluate
from bitlathe.targets.nvidia import GPUS, Gpu


def product_ptx(m: int, n: int, k: int, format: str, gpu: Gpu) -> bytes:
    """From the graph on, and so with the solving."""
    g, rows = Graph(), Size("rows")
    y = ops.linear(g, ops.convert(g, array("x", f16, rows, k), F16), ops.weight("w", (n, k), weight_format(format)))
    g.output(ops.elementwise(g, "y", lambda value: value.cast(f16), y))
    (launch,) = launches_of(group_graph(g, Dump("graph"), gpu).groups[-1], partial(evaluate, sizes={rows: m}), gpu)
    return compile_kernel(launch.kernel, gpu).code


def main() -> None:
    triton = importlib.util.find_spec("triton")
    if not (triton and triton.origin):
        raise SystemExit("error: ptxas comes with Triton. Install the `test` extra.")
    ptxas, seconds = Path(triton.origin).parent / "backends/nvidia/bin/ptxas", list[tuple[float, float]]()
    with tempfile.TemporaryDirectory() as folder:
        for gpu, format, (n, k) in product(GPUS.values(), ROWS, SHAPES):
            for m in ROWS[format]:
                start = time.perf_counter()
                (Path(folder) / "kernel.ptx").write_bytes(product_ptx(m, n, k, format, gpu))
                middle = time.perf_counter()
                subprocess.run([ptxas, f"--gpu-name={gpu.architecture}", "kernel.ptx"], cwd=folder, check=True)
                seconds.append((middle - start, time.perf_counter() - middle))
    ours, theirs = zip(*seconds, strict=True)
    for name, times in {"to PTX": ours, "ptxas": theirs, "both": [*map(sum, seconds)]}.items():
        print(f"{name}: median {statistics.median(times):.2f} s, most {max(times):.2f} s, of {len(times)} kernels")


if __name__ == "__main__":
    main()
