"""From a kernel to machine code.

LLVM calls helpers that may not exist, so functions and 16-bit float casts are first expanded to our own arithmetic, and
look-ups to the target's shuffles. Only its SROA pass and its back end run: the emitter itself hoists index arithmetic
out of loops. llvmlite parses only the host's assembly, so every CPU instruction has a spelling without any.
"""

from dataclasses import dataclass

from bitlathe.codegen import machine
from bitlathe.codegen.assign_tiles import assign_tiles
from bitlathe.codegen.dependent_launch import wait_for_previous_kernel
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.emit import emit, module_text
from bitlathe.codegen.emit_gpu import emit_gpu
from bitlathe.codegen.emulate import emulate
from bitlathe.codegen.expand_atomics import expand_atomics
from bitlathe.codegen.expand_booleans import expand_booleans
from bitlathe.codegen.expand_casts import expand_casts
from bitlathe.codegen.expand_lookups import expand_lookups
from bitlathe.codegen.expand_math import expand_math
from bitlathe.codegen.flatten import flatten_buffers
from bitlathe.ir.printer import show
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.verify import verify
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


@dataclass(frozen=True, slots=True)
class Binary:
    """A position-independent object file with the entry points that `emit` describes, or a GPU's PTX."""

    code: bytes
    scratch_bytes: int


def lower_kernel(kernel: Kernel, target: Cpu | Gpu, dump: Dump) -> Kernel:
    def after(stage: str, result: Kernel) -> Kernel:
        dump.write(f"{stage}.txt", lambda: show(result))
        return result if result == kernel else verify(result)

    kernel = after("built", verify(kernel))
    kernel = after("expand-atomics", expand_atomics(kernel, isinstance(target, Gpu)))
    kernel = after("expand-math", expand_math(kernel, target))
    kernel = after("expand-casts", expand_casts(expand_booleans(kernel), target))
    if isinstance(target, Cpu):
        kernel = after("expand-lookups", expand_lookups(kernel, target))
    kernel = after("flatten", flatten_buffers(kernel))
    kernel = after("simplify", simplify(kernel))  # After flattening, which puts split indices back together.
    if isinstance(target, Gpu):
        return after("dependent-launch", wait_for_previous_kernel(kernel)) if target.has_dependent_launch else kernel
    if target.emulator:
        return after("emulate", emulate(kernel, target))
    return after("assign-tiles", assign_tiles(kernel, target)) if target.family.tall_instructions else kernel


def llvm_module(kernel: Kernel, target: Cpu | Gpu, dump: Dump) -> tuple[str, int]:
    """The text of a module that holds one kernel, and the bytes of scratch that a task needs."""
    if isinstance(target, Gpu):
        return emit_gpu(lower_kernel(kernel, target, dump), target)
    emitted = emit(lower_kernel(kernel, target, dump), target)
    return module_text(emitted.parts, target), emitted.scratch_bytes


def compile_kernel(kernel: Kernel, target: Cpu | Gpu, label: str = "") -> Binary:
    dump = Dump(f"{kernel.name}-{label}" if label else kernel.name)
    text, scratch_bytes = llvm_module(kernel, target, dump)
    dump.write("llvm.ll", lambda: text)
    dump.write("assembly.s", lambda: machine.assembly(text, target))
    code = machine.assembly(text, target).encode() if isinstance(target, Gpu) else machine.object_code(text, target)
    return Binary(code, scratch_bytes)
