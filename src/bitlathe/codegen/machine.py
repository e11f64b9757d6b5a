"""LLVM's back end: from its text to an object file or to assembly."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Final

import llvmlite.binding as llvm

from bitlathe.targets.cpu import Cpu
from bitlathe.targets.features import host_architecture
from bitlathe.targets.nvidia import Gpu

GPU_TRIPLE: Final = "nvptx64-nvidia-cuda"


def object_code(text: str, target: Cpu) -> bytes:
    with _module(text, target) as module:
        return bytes(target_machine(target).emit_object(module))


def assembly(text: str, target: Cpu | Gpu, others: Iterable[str] = ()) -> str:
    """The assembly or PTX of one module, with any `others` linked into it."""
    with _module(text, target, others) as module:
        return str(target_machine(target).emit_assembly(module))


def parses_assembly(target: Cpu) -> bool:
    """Whether inline assembly can be used for a target. llvmlite has only the host's assembly parser."""
    return target.machine.family.architecture.name == host_architecture()


@cache
def target_machine(target: Cpu | Gpu) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    if isinstance(target, Gpu):
        # On Blackwell LLVM would hold pairs of f32 in registers of 64 bits, which ptxas copies around every `mma`.
        llvm.set_option("bitlathe", "-nvptx-no-f32x2")
        version = f"+ptx{target.ptx_version}"
        return llvm.Target.from_triple(GPU_TRIPLE).create_target_machine(target.architecture, version, opt=2)
    level = 0 if target.emulator else 2  # Emulated code is for checking results, and so compiles four times faster.
    target = target.machine
    features = ",".join(f"+{feature}" for feature in target.family.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.family.architecture.baseline, features=features, opt=level, reloc="pic", codemodel="small"
    )


@contextmanager
def _module(text: str, target: Cpu | Gpu, others: Iterable[str] = ()) -> Iterator[Any]:
    """Parse and verify a module, and run SROA. The emitter has already unrolled and vectorised."""
    # LLVM's global context would keep every module's constants for ever.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        for other in others:
            module.link_in(llvm.parse_assembly(other, context))
        module.data_layout = str(target_machine(target).target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(target_machine(target), llvm.create_pipeline_tuning_options(0)))
        yield module
