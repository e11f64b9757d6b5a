"""Seconds to compile a GPU's product, to PTX and through `ptxas`. It needs no card."""

import importlib.util
import statistics
import subprocess
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Final

from bitlathe.backends.gpu.launches import launches_of
from bitlathe.backends.registry import backend_for
from bitlathe.codegen.pipeline import compile_kernel
from bitlathe.formats.format import F16
from bitlathe.formats.names import weight_format
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.pipeline import lower
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f16
from bitlathe.runtime.sizes import evaluate
from bitlathe.targets.nvidia import GPUS, Gpu

_ARCHITECTURES: Final = ("sm_80", "sm_89", "sm_90a")
_SHAPES: Final = ((14336, 57344), (8192, 28672))  # N and K.
_ROWS: Final = {
    **dict.fromkeys(("int4_g128", "f16"), (1, 16, 32, 128, 4096)),
    **dict.fromkeys(("nf4", "mxfp4", "fp8_e4m3", "int3_g128"), (1, 16)),
}


def product_ptx(m: int, n: int, k: int, format: str, gpu: Gpu) -> bytes:
    """From the graph on, and so with the solving."""
    g, rows = Graph(), Size("rows")
    y = nn.linear(g, nn.convert(g, array("x", f16, rows, k), F16), nn.weight("w", (n, k), weight_format(format)))
    g.output(nn.elementwise(g, "y", lambda value: value.cast(f16), y))
    (launch,) = launches_of(lower(g, backend_for(gpu)).steps[-1], partial(evaluate, sizes={rows: m}), gpu)
    return compile_kernel(launch.kernel, gpu).code


def main() -> None:
    triton = importlib.util.find_spec("triton")
    if not (triton and triton.origin):
        raise SystemExit("error: ptxas comes with Triton. Install the `test` extra.")
    ptxas, seconds = Path(triton.origin).parent / "backends/nvidia/bin/ptxas", list[tuple[float, float]]()
    with tempfile.TemporaryDirectory() as folder:
        for gpu, format, (n, k) in product(map(GPUS.__getitem__, _ARCHITECTURES), _ROWS, _SHAPES):
            for m in _ROWS[format]:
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
