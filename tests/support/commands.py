"""Running Python and the `bitlathe` command."""

import os
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from bitlathe.cli.commands import app

COMMAND = str(Path(sys.executable).with_name("bitlathe"))


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120, env=os.environ | environment
    )


def bitlathe(*arguments, **environment):
    command = [sys.executable, "-m", "bitlathe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)


def command(*arguments):
    """In this process, whose compiled kernels are shared between tests."""
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
