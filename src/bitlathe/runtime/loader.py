"""Kernels as callable code: from this process if it has them, else from the disk cache, else from the compiler."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count
from typing import Any, Final
from weakref import WeakValueDictionary

import llvmlite.binding as llvm
import numpy as np

from bitlathe.codegen.dump import dump_folder
from bitlathe.codegen.emit import RUN, TASKS
from bitlathe.codegen.machine import target_machine
from bitlathe.codegen.pipeline import Binary, compile_kernel
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.stmt import Kernel
from bitlathe.progress import Progress, results_of, silent
from bitlathe.runtime import cache as disk
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import host
from bitlathe.targets.nvidia import Gpu

RunEntry: Final = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)  # See `codegen.emit`.

_HEADER_BYTES: Final = 8  # An entry is the size of the scratch, then the object file.
_WORTH_THREADS: Final = 4  # Kernels.
_SPARE_KERNELS: Final = 128
_JIT_LIBRARIES: Final = 256
_TURN_SECONDS: Final = 1e-3  # A thread waits for its turn after each call of LLVM's, and a kernel takes dozens.


@dataclass(frozen=True, slots=True, weakref_slot=True)
class NativeKernel:
    """The addresses of a kernel's entry points. Whoever keeps an address must keep this too."""

    run: int
    tasks: int
    scratch_bytes: int
    library: Any  # The code is unloaded when this is collected.


_loaded: Final = WeakValueDictionary[str, NativeKernel]()
_recent: Final = deque[NativeKernel](maxlen=_SPARE_KERNELS)  # They outlive their programs, in case of a recompile.
_lock = threading.RLock()
_library_numbers = count()

# A fork waits for these, since LLVM's state is whole only between its calls. The last is taken first.
for _held in (llvm.ffi.lib._lock._lock, _lock):
    os.register_at_fork(before=_held.acquire, after_in_parent=_held.release, after_in_child=_held.release)


def load_kernel(digest: str, build: Callable[[], Kernel], target: Cpu) -> NativeKernel:
    """`digest` must determine what `build` returns; it is called only if the code is nowhere to be found."""
    return load_kernels({digest: build}, target)[digest]


def load_kernels(
    builders: Mapping[str, Callable[[], Kernel]], target: Cpu, progress: Progress = silent
) -> dict[str, NativeKernel]:
    """Like `load_kernel`, for several kernels by their digests. Those that are missing compile side by side."""
    machine = fingerprint(target).digest
    keys = {digest: disk.cache_key("code", digest, machine) for digest in builders}
    with _lock:
        found, missing = {}, {}
        for digest, key in keys.items():
            if kernel := _loaded.get(key):
                found[key] = kernel
            elif binary := _read(key):
                found[key] = _load(key, binary)
            else:
                missing[key] = partial(_compile, key, builders[digest], target)
        with _side_by_side(missing.values()) as binaries:
            for done, key in enumerate(missing):
                progress("Compiling", done, len(missing))
                _write(key, binary := next(binaries))
                found[key] = _load(key, binary)
        return {digest: found[key] for digest, key in keys.items()}


def _load(key: str, binary: Binary) -> NativeKernel:
    _loaded[key] = kernel = link(binary)
    _recent.append(kernel)
    return kernel


@contextmanager
def _side_by_side(jobs: Collection[Callable[[], Binary]]) -> Iterator[Iterator[Binary]]:
    """Compile on up to two threads: Python and llvmlite each run one at a time, but can overlap each other."""
    threads, turn = min(host().cores, 2) if len(jobs) >= _WORTH_THREADS else 1, sys.getswitchinterval()
    with ExitStack() as ending:
        if threads > 1:
            ending.callback(sys.setswitchinterval, turn)
            sys.setswitchinterval(min(turn, _TURN_SECONDS))
        yield ending.enter_context(results_of(jobs, threads))


def ptx_of(kernel: Kernel, target: Gpu) -> Binary:
    digest = fingerprint((kernel.name, kernel.resident, kernel.parameters, kernel.body)).digest
    key = disk.cache_key("ptx", digest, target.architecture)
    with _lock:
        if (binary := _read(key)) is None:
            _write(key, binary := compile_kernel(kernel, target, key[:8]))
        return binary


def _compile(key: str, build: Callable[[], Kernel], target: Cpu) -> Binary:
    return compile_kernel(build(), target, key[:8])


def _read(key: str) -> Binary | None:
    entry = None if dump_folder() else disk.load(key)
    if entry is None:
        return None
    return Binary(entry[_HEADER_BYTES:].tobytes(), int.from_bytes(entry[:_HEADER_BYTES].tobytes()))


def _write(key: str, binary: Binary) -> None:
    entry = np.frombuffer(binary.scratch_bytes.to_bytes(_HEADER_BYTES) + binary.code, np.uint8)
    disk.save(key, len(entry), lambda content: np.copyto(content, entry))


def link(binary: Binary) -> NativeKernel:
    number = next(_library_numbers)  # A name is never free again, even if an interrupt drops the result.
    builder = llvm.JITLibraryBuilder().add_object_img(binary.code).add_current_process()
    library = builder.export_symbol(RUN).export_symbol(TASKS).link(_jit(number // _JIT_LIBRARIES), f"library{number}")
    return NativeKernel(library[RUN], library[TASKS], binary.scratch_bytes, library)


@lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    """A JIT keeps a record of every library that it has had, so it is retired, and is freed with its last library."""
    target_machine(host())  # Registers the native back end with LLVM.
    # JITLink keeps an object's sections together. The older linker may put them too far apart, and then aborts.
    return llvm.create_lljit_compiler(use_jit_link=True)
