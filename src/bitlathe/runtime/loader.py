"""Kernels as callable code: from this process if it has them, else from the disk cache, else from the compiler."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Final

import llvmlite.binding as llvm
import numpy as np

from bitlathe.codegen.dump import dump_folder
from bitlathe.codegen.emit import RUN, TASKS
from bitlathe.codegen.machine import target_machine
from bitlathe.codegen.pipeline import Binary, compile_kernel
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.stmt import Kernel
from bitlathe.runtime import cache as disk
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import host
from bitlathe.targets.nvidia import Gpu

_HEADER_BYTES: Final = 8  # An entry is the size of the scratch, then the object file.


@dataclass(frozen=True, slots=True)
class NativeKernel:
    """The addresses of a kernel's entry points."""

    run: int
    tasks: int
    scratch_bytes: int
    library: Any  # The code is unloaded when this is collected.


_loaded: dict[str, NativeKernel] = {}
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load_kernel(digest: str, build: Callable[[], Kernel], target: Cpu) -> NativeKernel:
    """`digest` must determine what `build` returns; it is called only if the code is nowhere to be found."""
    key = disk.cache_key("code", digest, fingerprint(target).digest)
    with _lock:
        if key not in _loaded:
            _loaded[key] = _link(key, _binary(key, build, target))
        return _loaded[key]


def ptx_of(kernel: Kernel, target: Gpu) -> Binary:
    digest = fingerprint((kernel.name, kernel.resident, kernel.parameters, kernel.body)).digest
    with _lock:
        return _binary(disk.cache_key("ptx", digest, target.architecture), lambda: kernel, target)


def _binary(key: str, build: Callable[[], Kernel], target: Cpu | Gpu) -> Binary:
    binary = None if dump_folder() else _read(key)
    if binary is None:
        binary = compile_kernel(build(), target, key[:8])
        _write(key, binary)
    return binary


def _read(key: str) -> Binary | None:
    entry = disk.load(key)
    if entry is None:
        return None
    return Binary(entry[_HEADER_BYTES:].tobytes(), int.from_bytes(entry[:_HEADER_BYTES].tobytes()))


def _write(key: str, binary: Binary) -> None:
    entry = np.frombuffer(binary.scratch_bytes.to_bytes(_HEADER_BYTES) + binary.code, np.uint8)
    disk.save(key, len(entry), lambda content: np.copyto(content, entry))


def _link(name: str, binary: Binary) -> NativeKernel:
    builder = llvm.JITLibraryBuilder().add_object_img(binary.code).add_current_process()
    library = builder.export_symbol(RUN).export_symbol(TASKS).link(_jit(), name)
    return NativeKernel(library[RUN], library[TASKS], binary.scratch_bytes, library)


@cache
def _jit() -> Any:
    target_machine(host())  # Registers the native back end with LLVM.
    return llvm.create_lljit_compiler()
