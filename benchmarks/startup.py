"""What a user of `bitlathe run` waits for, and the memory that it takes."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

# A child's peak memory starts at its parent's, so the command reports its own high-water mark as it exits.
_RUN = """
import atexit, pathlib, sys
from bitlathe.cli.main import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text(), file=sys.stderr))
main()
"""


def measure_startup(arguments: list[str], rounds: int, peer: list[str] | None = None) -> dict[str, dict[str, float]]:
    """The model must be downloaded already. `peer` is a command that exits after its first token."""
    cold, warm, theirs = [], [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(_run(arguments, cache))
            warm.append(_run(arguments, cache))
        if peer:
            start = time.perf_counter()
            subprocess.run(peer, capture_output=True, check=True)
            theirs.append(time.perf_counter() - start)
    return {
        f"{name}, {state} cache": {"Bitlathe": statistics.median(run[column] for run in runs)}
        | ({"llama.cpp": statistics.median(theirs)} if peer and not column else {})
        for state, runs in (("empty", cold), ("warm", warm))
        for column, name in enumerate(("seconds to the first token", "peak MB"))
    }


def _run(arguments: list[str], cache: str) -> tuple[float, float]:
    command, environment = [sys.executable, "-c", _RUN, "run", *arguments], os.environ | {"BITLATHE_CACHE": cache}
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        report = process.communicate()[1].decode()
    if process.returncode:
        raise SystemExit(f"bitlathe run failed:\n{report}")
    return seconds, int(report.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
