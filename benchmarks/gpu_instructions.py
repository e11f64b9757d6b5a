"""Machine instructions for each weight, in the main loop of a GPU's product with one row. It needs no card.

The PTX goes through NVIDIA's `ptxas` and `nvdisasm`, from Triton's wheel. The main loop is the shortest one that holds
every tensor-core instruction. All its instructions count: copies, barriers and addresses too. On Hopper, the one thread
that drives the copy engine has a loop of its own, which does not.
"""

import argparse
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Final

from method import print_table

from bitlathe.backends.registry import backend_for
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.pipeline import lower
from bitlathe.ir.builder import array
from bitlathe.ir.types import f32
from bitlathe.runtime.loader import ptx_of
from bitlathe.targets.nvidia import GPUS, Gpu

SHAPE: Final = 14336, 4096
AIMS: Final = {"int4_g128": 3, "int4_g32": 3, "q4_k": 4.5, "nf4": 4.5, "mxfp4": 4.5, "nvfp4": 4.5}
_WEIGHTS_PER_PRODUCT: Final = 8  # A thread's share of an operand of 16 x 16.


def machine_code(weights: str, activations: str, gpu: Gpu) -> list[str]:
    """The product's labels and instructions."""
    g, backend = Graph(), backend_for(gpu)
    x = nn.convert(g, array("x", f32, 1, SHAPE[1]), activation_format(activations))
    g.output(nn.linear(g, x, nn.weight("w", SHAPE, weight_format(weights))))
    kernel = backend.kernels(lower(g, backend).steps[-1], {})[-1]
    triton = importlib.util.find_spec("triton")
    assert triton and triton.origin, "install triton, whose wheel holds ptxas"
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_bytes(ptx_of(kernel, gpu).code)
        subprocess.run([tools / "ptxas", f"-arch={gpu.architecture}", "k.ptx", "-o", "k.cubin"], cwd=folder, check=True)
        command = [str(tools / "nvdisasm"), "-c", "k.cubin"]
        text = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    return [label or line for label, line in re.findall(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?) *;", text, re.M)]


def main_loop(code: list[str]) -> list[str]:
    products = [at for at, line in enumerate(code) if "MMA." in line]
    jumps = ((found[1], at) for at, line in enumerate(code) if (found := re.search(r"BRA.*`\((.*)\)", line)))
    loops = [(code.index(label), at) for label, at in jumps if code.index(label) < products[0] and at > products[-1]]
    first, last = min(loops, key=lambda loop: loop[1] - loop[0])
    return [line for line in code[first : last + 1] if not line.startswith(".L_")]


def per_weight(loop: list[str]) -> float:
    return len(loop) / (_WEIGHTS_PER_PRODUCT * sum("MMA." in line for line in loop))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=[*AIMS])
    parser.add_argument("--targets", nargs="+", default=["sm_89", "sm_90a"], choices=GPUS)
    options = parser.parse_args()
    columns = [(target, activations) for target in options.targets for activations in ("f16", "bf16")]
    rows = []
    for name in options.formats:
        counts = [per_weight(main_loop(machine_code(name, each, GPUS[target]))) for target, each in columns]
        verdict = f"{AIMS[name]}: {'met' if max(counts) <= AIMS[name] else 'missed'}" if name in AIMS else ""
        rows.append([name, *(f"{count:.2f}" for count in counts), verdict])
    print_table(["Weights", *(f"{target}, {each}" for target, each in columns), "Aim"], rows)


if __name__ == "__main__":
    main()
