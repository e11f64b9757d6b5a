"""The code of a graph's kernels, as text."""

from collections.abc import Iterable
from typing import Final

from bitlathe.codegen import machine
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.pipeline import llvm_module
from bitlathe.errors import BitlatheError, TargetError
from bitlathe.ir.printer import show
from bitlathe.ir.stmt import Kernel
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.target import Target

STAGES: Final = ("ir", "llvm", "asm")


def generating(target: Target, stage: str) -> Cpu | Gpu:
    if stage not in STAGES:
        raise BitlatheError(f"cannot emit {stage!r:.40}. Use one of {', '.join(STAGES)}.")
    if not isinstance(target, Cpu | Gpu):
        raise TargetError(f"no code is generated for {target.name}: it is only scheduled and simulated. Use a CPU.")
    return target


def listing(kernels: Iterable[tuple[str, Kernel]], target: Cpu | Gpu, stage: str) -> str:
    """Each under its title."""
    parts, comment = [], ";" if stage == "llvm" else "//" if isinstance(target, Gpu) and stage == "asm" else "#"
    for title, kernel in kernels:
        text = show(kernel) if stage == "ir" else llvm_module(kernel, target, Dump(kernel.name))[0]
        parts.append(f"{comment} {title}\n{machine.assembly(text, target) if stage == 'asm' else text}")
    return "\n\n".join(parts)
