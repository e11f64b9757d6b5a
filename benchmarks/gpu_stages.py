"""A part of the GPU check, in a process of its own. What it has recorded survives a crash or a kernel that hangs."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

ROOT: Final = Path(__file__).resolve().parents[1]
_RECORDS: Final = "GPU_CHECK_RECORDS"  # The variable that names a stage's file.


@dataclass(frozen=True, slots=True)
class Stage:
    status: str  # "passed", "failed" or "timed out".
    seconds: float
    records: list[dict[str, Any]]


def record(**fields: Any) -> None:
    """Called within a stage. It does nothing if the script was started by hand."""
    if path := os.environ.get(_RECORDS):
        with open(path, "a") as file:
            file.write(json.dumps(fields) + "\n")


def run_stage(arguments: Sequence[str], variables: Mapping[str, str], seconds: float, log: Path) -> Stage:
    """`arguments` are for this Python, and its output is added to `log`."""
    start = time.monotonic()
    with tempfile.NamedTemporaryFile("r") as records, log.open("a") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env={**os.environ, **variables, _RECORDS: records.name},
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):  # Its workers too, which would keep the card busy.
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # A process that is inside the driver may be slow to die.
                process.wait(5)
        whole = [json.loads(line) for line in records if line.endswith("\n")]
    return Stage(status, round(time.monotonic() - start, 1), whole)
