"""Numbered files of the IR after every pass, written when BITLATHE_DUMP names a folder."""

import os
from collections.abc import Callable
from pathlib import Path

from bitlathe.errors import BitlatheError


def dump_folder() -> Path | None:
    folder = os.environ.get("BITLATHE_DUMP")
    return Path(folder) if folder else None


class Dump:
    def __init__(self, name: str) -> None:
        root = dump_folder()
        self._folder = root and root / name
        self._count = 0

    def write(self, stage: str, text: Callable[[], str]) -> None:
        """Write the next numbered file, if dumping is on. Only then is `text` called."""
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{self._count:02}-{stage}").write_text(text() + "\n", encoding="utf-8")
        except OSError as error:
            raise BitlatheError(f"cannot write to {self._folder}: {error.strerror}. Change BITLATHE_DUMP.") from error
        self._count += 1
