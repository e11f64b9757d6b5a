"""The entry point: a user's mistake ends in one line, and never in a traceback."""

import gc
import io
import os
import signal
import sys
import threading

from bitlathe.errors import BitlatheError

_INTERRUPTED = 130
_RETRY_SECONDS = 0.01
_YOUNG_OBJECTS = 50_000  # Between collections. At the default, they take a tenth of a warm start.


def _keep_interrupts(lost: "sys.UnraisableHookArgs") -> None:
    """Resend an interrupt that Python dropped because it arrived in a finaliser. Compiling runs thousands of those."""
    if isinstance(lost.exc_value, KeyboardInterrupt):
        threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    else:
        sys.__unraisablehook__(lost)


def main() -> None:
    sys.unraisablehook = _keep_interrupts
    gc.set_threshold(_YOUNG_OBJECTS)
    sys.stderr = sys.stderr or io.StringIO()  # If it is closed, `print` would put progress among the answer.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        from bitlathe.cli.commands import app  # Slow enough to be interrupted.

        app(prog_name="bitlathe")
    except BitlatheError as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory ({error}). Use a smaller model, or --weights int4_g32.")
    except OSError as error:  # Such as an output that is full.
        print(f"error: {error}", file=sys.stderr)
        os._exit(1)  # An orderly exit would try to flush it again.
    except KeyboardInterrupt:
        os._exit(_INTERRUPTED)
    except SystemExit as exit:
        if exit.code == _INTERRUPTED:  # Typer's form of an interrupt. An orderly exit would wait for downloads.
            os._exit(_INTERRUPTED)
        raise
