"""Run seeds in a child process, so that a crash or a hang ends only its own case."""

import faulthandler
import gc
import os
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing import Pipe

from bitlathe.emulator.faults import EmulationError
from bitlathe.errors import BitlatheError
from bitlathe.formats.elements import bfloat16
from tests.fuzzing.check import check
from tests.fuzzing.generate import generate

_CASES_PER_CHILD = 100  # Compiled code is never unloaded.
_MOST_CPU_SECONDS = 60


@dataclass(frozen=True)
class Outcome:
    seed: int
    kind: str  # "passed", "passed loosely", "refused", "failed" or "crashed".
    detail: str = ""
    seconds: float = 0

    @property
    def is_fault(self):
        return self.kind in ("failed", "crashed")


def outcome_of(seed):
    start = time.process_time()
    try:
        kind, detail = "passed" if check(generate(seed)) else "passed loosely", ""
    except BitlatheError as error:
        kind, detail = "failed" if isinstance(error, EmulationError) else "refused", str(error)
    except Exception:
        kind, detail = "failed", traceback.format_exc(limit=-4)
    return Outcome(seed, kind, detail, time.process_time() - start)


def outcomes(seeds):
    bfloat16()  # Slow to import, so no child should.
    pending = list(seeds)
    while pending:
        for outcome in _in_a_child(pending[:_CASES_PER_CHILD]):
            pending.pop(0)
            yield outcome


def _in_a_child(seeds):
    receiver, sender = Pipe(duplex=False)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        if not (child := os.fork()):
            _serve(seeds, sender, log)
        sender.close()
        try:
            for seed in seeds:  # noqa: B007
                yield receiver.recv()
        except EOFError:
            code, child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), None
            log.seek(0)
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            yield Outcome(seed, "crashed", f"{log.read()[:1500]}\n{cause}")
        finally:
            if child:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _serve(seeds, sender, log):
    try:
        os.dup2(log.fileno(), sys.stderr.fileno())
        faulthandler.enable(all_threads=False)
        gc.freeze()
        gc.set_threshold(100_000)
        for seed in seeds:
            signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
            sender.send(outcome_of(seed))
    finally:
        os._exit(0)
