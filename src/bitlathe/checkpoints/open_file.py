"""Reading parts of a large file that another program may change meanwhile.

Files are read and not mapped, since touching a mapping past a file's new end kills the process with SIGBUS.
"""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitlathe.checkpoints.files import unreadable
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array


class OpenFile:
    """A file as it was when it was opened: a read gives those bytes, or raises. It may be deleted or replaced.

    Its `stamp` changes whenever its bytes do, and costs nothing to compute.
    """

    def __init__(self, path: Path) -> None:
        try:
            self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        except OSError as error:
            raise unreadable(path, error) from error
        weakref.finalize(self, os.close, self._descriptor)
        self._status = status = os.fstat(self._descriptor)
        self.size = status.st_size
        self.stamp = f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"

    def read(self, start: int, stop: int) -> Array:
        """The bytes in a range, which is cut short at the file's end."""
        content, done = np.empty(max(min(stop, self.size) - start, 0), np.uint8), 0
        try:
            while done < len(content) and (count := os.preadv(self._descriptor, [content[done:].data], start + done)):
                done += count
            now = os.fstat(self._descriptor)
        except OSError as error:
            raise unreadable(self.path, error) from error
        check_unchanged(self.path, self._status, now, is_short=done < len(content))
        return content


@dataclass(frozen=True, slots=True)
class Region:
    """A range of a file's bytes. It is sliced like an array of them, and slicing reads."""

    file: OpenFile
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, some: slice) -> Array:
        start, stop, _ = some.indices(len(self))
        return self.file.read(self.start + start, self.start + stop)


def check_unchanged(path: object, before: os.stat_result, after: os.stat_result, is_short: bool = False) -> None:
    """Refuse a read that came up short, or that may mix two versions of a file, given an `fstat` on each side of it."""
    # A writer can put the modification time back, but not the change time, which linking and unlinking set too.
    is_touched = after.st_ctime_ns != before.st_ctime_ns and after.st_nlink == before.st_nlink
    if is_short or is_touched or (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise ModelError(f"{path} changed while it was being read. Try again when nothing is writing to it.")
