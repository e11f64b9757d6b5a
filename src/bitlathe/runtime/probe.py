"""LLVM ends the process on code that it cannot handle, as a CPU does. So a user's own text goes to a child first."""

import ctypes
import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Final

from bitlathe.codegen.machine import object_code
from bitlathe.codegen.pipeline import Binary
from bitlathe.runtime.loader import RunEntry, link
from bitlathe.runtime.memory import address, allocate
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import can_run, describe_cpu

_SECONDS: Final = 60
_MOST_LINES: Final = 4
_CHILD: Final = """
import json, sys
sys.path[:], *job = json.load(sys.stdin)
from bitlathe.runtime.probe import attempt
attempt(*job)
"""


def failure_of(text: str, target: Cpu, buffer_bytes: Sequence[int]) -> str | None:
    """Why a kernel's module does not compile, or crashes on buffers of zeros."""
    job = json.dumps([[*map(str, sys.path)], text, target.name, [*buffer_bytes]])
    try:
        result = subprocess.run(
            [sys.executable, "-c", _CHILD], input=job, capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish in {_SECONDS} seconds."
    if not result.returncode:
        return None
    said = [line for line in result.stderr.splitlines() if line.strip()][:_MOST_LINES]
    return (
        "\n".join(said)
        or f"it ended with {signal.strsignal(-result.returncode) if result.returncode < 0 else 'an error'}."
    )


def attempt(text: str, name: str, buffer_bytes: Sequence[int]) -> None:
    target = describe_cpu(name)
    try:
        code = object_code(text, target)
        kernel = link(Binary(code, 0)) if can_run(target) else None
    except RuntimeError as error:
        sys.exit(str(error))
    if kernel:
        buffers = [allocate((nbytes,), "u1") for nbytes in buffer_bytes]
        arguments = (ctypes.c_int64 * len(buffers))(*map(address, buffers))
        RunEntry(kernel.run)(arguments, 0, None)
