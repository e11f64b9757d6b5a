"""Hash what the compiler makes of a wide set of programs on every target, so that a refactor can show what it changed.

    python tools/replay.py --save before.json
    python tools/replay.py --compare before.json    # After the change. The exit status is 1 if anything differs.

Each program has three hashes: its kernels' LLVM text, its plan of waves and memory, and its packed weights. None of
them depends on a name in the compiler's source, and no hardware is needed.
"""

import argparse
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Final

import numpy as np

from bitlathe.backends.registry import backend_for
from bitlathe.checkpoints.locate import locate
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.pipeline import llvm_module
from bitlathe.decode.packing import Packing
from bitlathe.formats.codec import Array
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.frontends.expressions.graph import expression_graph
from bitlathe.frontends.expressions.statements import Statements
from bitlathe.frontends.weight import packed_planes, quantize
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.attention import dense_attention
from bitlathe.graph.ops.convolution import convolution
from bitlathe.graph.pipeline import Lowering, lower
from bitlathe.ir.builder import array, free_parameters
from bitlathe.ir.expr import Buffer, Size, maximum
from bitlathe.ir.printer import show
from bitlathe.ir.types import f32
from bitlathe.llm.models import build_network, read_architecture
from bitlathe.llm.precision import Precision
from bitlathe.progress import silent
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import CPUS, describe_target
from bitlathe.targets.nvidia import GPUS, Gpu

Program = tuple[Graph, list[Buffer]]  # With the inputs that are constant.
Hashes = dict[str, dict[str, str]]  # By the program and the target, and then by the part.

MODEL: Final = Path(__file__).parents[1] / "tests/data/saved_v1"
SIZES: Final = {"rows": 40, "tokens": 40, "context": 100}  # For a GPU, whose kernels depend on a call's sizes.
TARGETS: Final = (*{family.name: name for name, (family, _) in CPUS.items()}.values(), *GPUS)


def linear(weights: str, activations: str, inputs: int, target: Cpu | Gpu) -> Program:
    g, x, w = Graph(), array("x", f32, Size("rows"), inputs), nn.weight("w", (200, inputs), weight_format(weights))
    g.output(nn.linear(g, nn.convert(g, x, activation_format(activations)), w))
    return g, []


def expression(text: str, sizes: dict[str, int], target: Cpu | Gpu) -> Program:
    return expression_graph(Statements.parse(text, sizes, {}))[0], []


def attention(target: Cpu | Gpu) -> Program:
    g, (q, k, v) = Graph(), (array(name, f32, 2, 4, 70, 32) for name in "qkv")
    g.output(dense_attention(g, q, k, v, None, None, is_causal=True))
    return g, []


def convolutions(target: Cpu | Gpu) -> Program:
    g, x = Graph(), array("x", f32, 1, 32, 14, 14)
    filters = [array("filters", f32, 32, 32, 3, 3) for _ in range(2)]
    for each in filters:
        x = nn.elementwise(g, "relu", lambda y: maximum(y, 0), convolution(g, x, each, (1, 1), (1, 1), (1, 1)))
    g.output(x)
    return g, filters


def model(precision: Precision, target: Cpu | Gpu) -> Program:
    checkpoint = locate(MODEL, read_architecture, silent)
    net, logits = build_network(read_architecture(checkpoint), checkpoint.tensors, precision, target)
    net.graph.output(logits)
    return net.graph, []


_PAIRS: Final = (
    ("f16", "f32"),
    ("bf16", "bf16"),
    ("int4_g32", "int8_g32"),
    ("int3_g32", "f16"),
    ("q4_k", "int8_g32"),
    ("nf4", "f32"),
    ("mxfp4", "mxfp8"),
    ("fp8_e4m3", "fp8_e4m3"),
)
_SOFTMAX: Final = "M[i] max= X[i,j]; S[i] += exp(X[i,j] - M[i]); Y[i,j] = exp(X[i,j] - M[i]) / S[i]"
PROGRAMS: Final[dict[str, Callable[[Cpu | Gpu], Program]]] = {
    **{
        f"linear {weights} {activations}": partial(linear, weights, activations, 512) for weights, activations in _PAIRS
    },
    "long linear": partial(linear, "f32", "f32", 4096),
    "matmul": partial(expression, "C[i,j] += A[i,k] * B[k,j]", {"i": 300, "j": 200, "k": 500}),
    "batched": partial(expression, "C[b,i,j] += A[b,i,k] * B[b,j,k]", {"b": 3, "i": 33, "j": 47, "k": 64}),
    "softmax": partial(expression, _SOFTMAX, {"i": 64, "j": 1000}),
    "attention": attention,
    "convolutions": convolutions,
    "model": partial(model, Precision.parse(activations="f16", cache="f16")),
    "quantised model": partial(model, Precision.parse("int4_g32", activations="int8_g32", cache="int8")),
}


def hashes_of(program: Program, target: Cpu | Gpu) -> dict[str, str]:
    (graph, constants), backend, code = program, backend_for(target), {}
    plan = lower(graph, backend, Lowering(constants, merges_weights=True))
    for digest, (group, _) in plan.groups.items():
        built = backend.kernels(group, SIZES)
        # In the order of their first use, which no dataclass's order of fields can change.
        kernels = (replace(kernel, name="kernel", parameters=free_parameters(kernel.body)) for kernel in built)
        code[digest] = _hash(llvm_module(kernel, target, Dump("replay"))[0] for kernel in kernels)
    numbers = {digest: number for number, digest in enumerate(plan.groups)}
    waves = [[numbers[step.digest] for step in wave] for wave in plan.waves]
    regions = sorted(show(region[0].nbytes) for region in plan.regions)
    packed = (plane.tobytes() for decoder in plan.weights.values() for plane in _packed(decoder.packing))
    return {"code": _hash(code.values()), "plan": _hash([str((waves, regions))]), "weights": _hash(packed)}


def _packed(packing: Packing) -> tuple[Array, ...]:
    values = np.random.default_rng(0).standard_normal(packing.shape)
    return packed_planes(quantize(values, packing.format, method="nearest"), packing)


def _hash(parts: Iterable[str | bytes]) -> str:
    return hashlib.sha256(b"\0".join(x.encode() if isinstance(x, str) else x for x in parts)).hexdigest()[:16]


def replay(pattern: str = "") -> Hashes:
    """Of the programs and targets whose label, such as "matmul on sm_89", holds the regular expression."""
    found = {}
    for target_name in TARGETS:
        target = describe_target(target_name)
        target = target.with_cores(4) if isinstance(target, Cpu) else target
        assert isinstance(target, Cpu | Gpu)
        for name, program in PROGRAMS.items():
            if re.search(pattern, label := f"{name} on {target_name}"):
                found[label] = hashes_of(program(target), target)
    return found


def differences(before: Hashes, after: Hashes) -> Iterator[str]:
    for label, hashes in after.items():
        if changed := [part for part, value in hashes.items() if before.get(label, {}).get(part) != value]:
            yield f"{label}: {', '.join(changed)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for labels")
    parser.add_argument("--save", type=Path, metavar="FILE")
    parser.add_argument("--compare", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    found = replay(arguments.only)
    changed = [*differences(json.loads(arguments.compare.read_text()), found)] if arguments.compare else []
    if arguments.save:
        arguments.save.write_text(json.dumps(found, indent=1))
    print(*changed, f"{len(found)} programs hashed, {len(changed)} changed", sep="\n")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
