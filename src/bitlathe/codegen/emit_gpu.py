"""LLVM text for a GPU's kernel. It takes each parameter by value, and all its shared memory from its launch."""

from bitlathe.codegen.emit import Emitter
from bitlathe.codegen.emit_memory import ADDRESS_SPACES
from bitlathe.codegen.machine import GPU_TRIPLE
from bitlathe.ir.expr import Buffer, Memory, static
from bitlathe.ir.stmt import For, Kernel, LoopKind
from bitlathe.targets.nvidia import MOST_REGISTERS, REGISTERS, Gpu
from bitlathe.targets.ptx import TILE_ALIGNMENT


def grid_loops(kernel: Kernel) -> tuple[For, For]:
    """A GPU kernel's loop over blocks, and the loop over a block's threads."""
    match kernel.body:
        case (For(kind=LoopKind.PARALLEL, body=(For(kind=LoopKind.THREADS) as threads,)) as blocks,):
            return blocks, threads
    raise AssertionError(f"kernel {kernel.name} is no grid of threads")


def emit_gpu(kernel: Kernel, target: Gpu) -> tuple[str, int]:
    """The module's text and its bytes of shared memory."""
    emitter, (blocks, threads), shared = Emitter(target), grid_loops(kernel), ADDRESS_SPACES[Memory.SHARED]
    out, values, parameters = emitter.out, emitter.values, []
    for position, parameter in enumerate(kernel.parameters):
        name = f"%parameter.{position}"
        if not isinstance(parameter, Buffer):
            values.variables[parameter] = name
            parameters.append(f"i64 {name}")
            continue
        values.memory.pointers[parameter] = name
        by_value = parameter.memory is Memory.PARAMETER
        attributes = f'byval([{parameter.extents[0]} x i8]) align 64 "nvvm.grid_constant" ' if by_value else ""
        parameters.append(f"ptr {attributes}{name}")
    out.line(f"%scratch = addrspacecast {shared} @shared to ptr")
    for loop, register in ((blocks, "ctaid"), (threads, "tid")):
        number = out.define(f"call i32 @llvm.nvvm.read.ptx.sreg.{register}.x()")
        values.variables[loop.var] = out.define(f"zext i32 {number} to i64")
    emitter.block(threads.body)
    out.line("ret void")

    count = static(threads.extent)
    registers = min(REGISTERS // (count * kernel.resident) // 8 * 8, MOST_REGISTERS)
    parts = [
        f'target triple = "{GPU_TRIPLE}"',
        f"@shared = external addrspace(3) global [0 x i8], align {TILE_ALIGNMENT}",
        out.text(f"ptx_kernel void @{kernel.name}({', '.join(parameters)}) #0"),
        *out.declarations,
        f'attributes #0 = {{ nounwind convergent "nvvm.reqntid"="{count}" "nvvm.maxnreg"="{registers}" }}',
    ]
    return "\n\n".join(parts), emitter.scratch_peak
