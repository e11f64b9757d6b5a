"""The code of a graph's kernels, as text."""

from collections.abc import Iterable
from typing import Final

from bitlathe.analysis.access_patterns import Sizes
from bitlathe.codegen import machine
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.pipeline import llvm_module
from bitlathe.errors import BitlatheError
from bitlathe.graph.backend import Backend
from bitlathe.graph.groups import Group
from bitlathe.ir.printer import show
from bitlathe.targets.nvidia import Gpu

STAGES: Final = ("ir", "llvm", "asm")


def listing(groups: Iterable[Group], sizes: Sizes, backend: Backend, stage: str) -> str:
    """Every kernel's code, under its group's name."""
    if stage not in STAGES:
        raise BitlatheError(f"cannot emit {stage!r:.40}. Use one of {', '.join(STAGES)}.")
    parts, target = [], backend.target
    comment = ";" if stage == "llvm" else "//" if isinstance(target, Gpu) and stage == "asm" else "#"
    for group in groups:
        for kernel in backend.kernels(group, sizes):
            text = show(kernel) if stage == "ir" else llvm_module(kernel, target, Dump(kernel.name))[0]
            parts.append(f"{comment} {group.name}\n{machine.assembly(text, target) if stage == 'asm' else text}")
    return "\n\n".join(parts)
