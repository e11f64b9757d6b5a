"""Running real machine code from C: on this machine if it can, and otherwise under qemu."""

import shutil
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest

from bitlathe.codegen.pipeline import compile_kernel
from bitlathe.ir.expr import Buffer
from bitlathe.targets.features import host_architecture
from bitlathe.targets.host import describe_target, runnable_targets

STRICT = ("-O1", "-Wall", "-Wextra", "-pedantic", "-Werror")
# The oldest of qemu's CPUs that has each family, so that a newer instruction would be illegal.
QEMU_CPUS = {"neon": "cortex-a72", "neon-dotprod": "neoverse-n1", "neon-i8mm": "max", "portable": "qemu64"}
QEMU_CPUS |= {"avx2": "Haswell"}

KERNEL_RUNNER = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int64_t tasks(int64_t *arguments);
void run(int64_t *arguments, int64_t task, void *scratch);

/* The input is words: how many arguments there are, the scratch's size, then each argument's length and content. */
int main(void) {
    FILE *input = fopen("input", "rb");
    int64_t head[2], arguments[64], lengths[64];
    PREPARE;
    if (fread(head, 8, 2, input) != 2) return 1;
    for (int i = 0; i < head[0]; i++) {
        if (!fread(&lengths[i], 8, 1, input)) return 1;
        void *place = lengths[i] < 0 ? &arguments[i] : (void *)(arguments[i] = (int64_t)malloc(lengths[i]));
        if (lengths[i] && !fread(place, labs(lengths[i]), 1, input)) return 1;
    }
    void *scratch = aligned_alloc(128, head[1] + 128);
    for (int64_t task = 0; task < tasks(arguments); task++) run(arguments, task, scratch);
    for (int i = 0; i < head[0]; i++)
        if (lengths[i] > 0) fwrite((void *)arguments[i], 1, lengths[i], stdout);
}
"""


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    launcher: tuple[str, ...] = ()

    def build(self, folder, source, *arguments):
        (folder / "main.c").write_text(source)
        command = [self.compiler, *STRICT, "main.c", *map(str, arguments), "-lm", "-pthread", "-o", "main"]
        result = subprocess.run(command + ["-static"] * bool(self.launcher), cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0 and not result.stderr, result.stderr

    def run(self, folder, *arguments):
        command = [*self.launcher, "./main", *map(str, arguments)]
        return subprocess.run(command, cwd=folder, capture_output=True, timeout=120)


def toolchain(name, qemu_cpu=None):
    """Skips the test if there is none."""
    family = describe_target(name).family
    architecture = family.architecture.name
    compiler = "cc" if architecture == host_architecture() else f"{architecture}-linux-gnu-gcc"
    launcher = ()
    if qemu_cpu or name not in runnable_targets():
        if not (qemu_cpu := qemu_cpu or QEMU_CPUS.get(family.name)):
            pytest.skip(f"neither this machine nor qemu has {family.name}")
        launcher = (f"qemu-{architecture}", "-cpu", qemu_cpu)
    if missing := [program for program in (compiler, *launcher[:1]) if not shutil.which(program)]:
        pytest.skip(f"this needs {' and '.join(missing)}; .ci/run names the packages")
    return Toolchain(compiler, launcher)


def run_real(kernel, arrays, name, folder):
    """The arrays after the target's own code for the kernel has run on copies of them."""
    tools, cpu = toolchain(name), describe_target(name)
    binary, words = compile_kernel(kernel, cpu), lambda *values: np.array(values, np.int64).tobytes()
    parts = [
        words(arrays[p].nbytes) + arrays[p].tobytes() if isinstance(p, Buffer) else words(-8, arrays[p])
        for p in kernel.parameters
    ]
    (folder / "input").write_bytes(words(len(parts), binary.scratch_bytes) + b"".join(parts))
    (folder / "kernel.o").write_bytes(binary.code)
    prepare = "syscall(158, 0x1023, 18)" if "amx-tile" in cpu.family.features else ""
    tools.build(folder, KERNEL_RUNNER, f"-DPREPARE={prepare}", "kernel.o")
    result, after, offset = tools.run(folder), dict(arrays), 0
    assert result.returncode == 0, result.stderr
    for buffer in (p for p in kernel.parameters if isinstance(p, Buffer)):
        after[buffer] = np.ndarray(arrays[buffer].shape, arrays[buffer].dtype, result.stdout, offset).copy()
        offset += arrays[buffer].nbytes
    return after
