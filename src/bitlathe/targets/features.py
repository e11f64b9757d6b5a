"""The instruction sets that both this processor and its operating system allow, by LLVM's names."""

import ctypes
import sys
from functools import cache
from typing import Final

import llvmlite.binding as llvm

from bitlathe.targets import amx
from bitlathe.targets.arm import ARM

# Linux's word of hardware capabilities, and the bit of it, for each of Arm's.
ARM_CAPABILITIES: Final = {"dotprod": (16, 20), "i8mm": (26, 13)}
TILE_PERMISSION: Final = (158, 0x1023, 18)  # Linux's arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
DARWIN_NAMES: Final = {"dotprod": "hw.optional.arm.FEAT_DotProd", "i8mm": "hw.optional.arm.FEAT_I8MM"}

_YMM, _ZMM, _TMM = 0x6, 0xE6, 0x60000
# For code that has no LLVM to ask: CPUID's leaf, subleaf, register and bit, and the state that the system must save.
X86_BITS: Final = {
    "fma": (1, 0, 2, 12, _YMM),
    "f16c": (1, 0, 2, 29, _YMM),
    "avx2": (7, 0, 1, 5, _YMM),
    "bmi2": (7, 0, 1, 8, 0),
    "avxvnni": (7, 1, 0, 4, _YMM),
    "avx512f": (7, 0, 1, 16, _ZMM),
    "avx512dq": (7, 0, 1, 17, _ZMM),
    "avx512bw": (7, 0, 1, 30, _ZMM),
    "avx512vl": (7, 0, 1, 31, _ZMM),
    "avx512vnni": (7, 0, 2, 11, _ZMM),
    "avx512bf16": (7, 1, 0, 5, _ZMM),
    "amx-bf16": (7, 0, 3, 22, _TMM),
    "amx-tile": (7, 0, 3, 24, _TMM),
    "amx-int8": (7, 0, 3, 25, _TMM),
}


@cache
def host_triple() -> str:
    """LLVM's triple for this process. It is cached, as llvmlite takes a lock for it that a fork could leave held."""
    return str(llvm.get_process_triple())


def host_architecture() -> str:
    return host_triple().split("-")[0].replace("arm64", ARM.name)


@cache
def host_features() -> frozenset[str]:
    if host_architecture() == ARM.name:
        return frozenset(filter(_arm_has, ARM_CAPABILITIES))
    try:  # LLVM reports a feature only if the operating system saves its registers.
        reported = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # It cannot tell on this system.
        return frozenset()
    return reported if reported.isdisjoint(amx.FEATURES) or _may_use_tiles() else reported.difference(amx.FEATURES)


def _may_use_tiles() -> bool:
    """Ask Linux to allow AMX, whose instructions are illegal until then. The answer holds for threads and forks."""
    return sys.platform == "linux" and bool(_libc().syscall(*map(ctypes.c_long, TILE_PERMISSION)) == 0)


def _arm_has(feature: str) -> bool:
    """Whether this Arm CPU has a feature, according to the operating system. LLVM does not report these."""
    libc = _libc()
    if hasattr(libc, "getauxval"):
        word, bit = ARM_CAPABILITIES[feature]
        return bool(libc.getauxval(ctypes.c_ulong(word)) >> bit & 1)
    if hasattr(libc, "sysctlbyname"):
        value, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        name = DARWIN_NAMES[feature].encode()
        libc.sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(value.value)
    return False


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
