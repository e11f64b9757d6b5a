"""Scripts that run in a process of their own, with no PyTorch, and that fork, start threads or get killed there."""

import os
import subprocess
import sys
from pathlib import Path

PRELUDE = """
import faulthandler, itertools, os, signal, sys, threading, traceback
from pathlib import Path
import numpy as np
import bitlathe as bl

def forked(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(120)
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def whole(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)

def check_einsum(n):
    x = whole(3, n)
    assert (bl.einsum("ij->ji", x) == x.T).all()

def check_linear(n):
    x, w = whole(40, n), whole(64, n)
    assert (bl.linear(x, bl.quantize(w, "f16")) == x @ w.T).all()
"""


def run_script(code, folder, **environment):
    """It runs in `folder`, after the prelude, and must end well and in silence. Its output is returned."""
    (script := Path(folder) / "script.py").write_text(PRELUDE + code)
    environment = os.environ | {"BITLATHE_THREADS": "2", "OMP_NUM_THREADS": "1"} | environment
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", script]  # Of threads, at a fork.
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout
