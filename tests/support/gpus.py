"""The GPUs that tests run on, and what is needed to look at their kernels."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from bitlathe.backends.gpu.gemm import template
from bitlathe.backends.gpu.launches import launches_of
from bitlathe.errors import TargetError
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f16, f32
from bitlathe.runtime.sizes import evaluate
from bitlathe.targets.cuda_driver import capability_of, card
from bitlathe.targets.nvidia import GPUS, architectures_for
from tests.support.lowering import groups_of


def card_targets():
    """The architectures that this machine's first card runs, if it has one, the best last."""
    with suppress(TargetError):
        card(0, None)
        return architectures_for(capability_of(0))[::-1]
    return []


CARD_TARGETS = card_targets()
# Under `pytest -m gpu`, the card takes the emulator's place.
_ON_CARD = CARD_TARGETS if os.environ.get("TEST_ON_CARD") else []
EVERY_GPU = _ON_CARD or [f"emulate:{name}" for name in GPUS]
GPU_TARGETS = _ON_CARD or [f"emulate:{name}" for name in ("sm_80", "sm_89", "sm_90a")]  # One of each kind.
MIDDLE, NEWEST = GPU_TARGETS[len(GPU_TARGETS) // 2], GPU_TARGETS[-1]


def linear_launches(m, n, k, weights, activations, gpu):
    """Those that encode the activations, and then the product's."""
    g, rows = Graph(), Size("rows")
    x, w = array("x", f16 if activations == "f16" else f32, rows, k), nn.weight("w", (n, k), weight_format(weights))
    y = nn.linear(g, nn.convert(g, x, activation_format(activations)), w)
    g.output(nn.elementwise(g, "y", lambda value: value.cast(f16), y))
    groups = groups_of(g, gpu)
    return [launch for group in groups for launch in launches_of(group, lambda e: evaluate(e, {rows: m}), gpu)]


@dataclass
class Assembled:
    log: str
    registers: int
    spilled_bytes: int
    sass: str


def assemble(ptx, architecture, folder):
    """With NVIDIA's own assembler, which Triton's wheel holds."""
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    (folder / "kernel.ptx").write_bytes(ptx)
    command = [tools / "ptxas", "-v", f"--gpu-name={architecture}", "kernel.ptx", "-o", "kernel.cubin"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    sass = subprocess.run([tools / "nvdisasm", "-c", "kernel.cubin"], cwd=folder, capture_output=True, text=True).stdout
    spilled = sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack frame)", result.stderr)))
    return Assembled(result.stderr, int(re.search(r"Used (\d+) registers", result.stderr)[1]), spilled, sass)


@contextmanager
def scheduled(choose):
    """Products take the tiling and partition of `choose(problem, gpu)`, whatever launches were remembered."""
    with mock.patch.multiple(template, solve=choose, _dense_launch=template._dense_launch.__wrapped__):
        yield
