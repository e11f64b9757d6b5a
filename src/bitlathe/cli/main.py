"""The entry point: a user's mistake ends in one line, and never in a traceback."""

import io
import os
import sys

from bitlathe.errors import BitlatheError

_INTERRUPTED = 130


def main() -> None:
    sys.stderr = sys.stderr or io.StringIO()  # If it is closed, `print` would put progress among the answer.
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
