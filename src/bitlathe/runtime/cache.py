"""The disk cache, for code and for packed weights. It is disposable: whatever is wrong with it, work goes on.

An entry is a file named by its key. It is written under another name and renamed, so it is whole or absent. What a
killed writer leaves counts as an entry that nobody uses. Running processes map entries, so one may be deleted or
replaced at any time but must never change in place: it is read-only.
"""

import hashlib
import mmap
import os
import stat
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Final

import llvmlite
import numpy as np
import platformdirs

from bitlathe.errors import BitlatheError
from bitlathe.formats.codec import Array
from bitlathe.runtime.memory import advise_pages, allocate

DEFAULT_LIMIT_GB: Final = 20.0
_SUFFIX: Final = ".bitlathe"  # Eviction touches no other files, whatever folder the user has pointed it at.
_CHECK_BYTES: Final = 8
_CHECK_BLOCK: Final = 512  # In words: a disk's block, so that one in another's place is seen.
_UNCOUNTED_BYTES: Final = 16 << 20  # By how much each process may overfill a cache that others are filling too.

_room: dict[tuple[Path, int], int] = {}  # By the folder and its limit.


def cache_folder() -> Path:
    folder = os.environ.get("BITLATHE_CACHE") or platformdirs.user_cache_dir("bitlathe")
    return Path(os.path.expanduser(folder))  # Unlike Path's method, it leaves an unknown ~user alone.


def cache_limit() -> int:
    text = os.environ.get("BITLATHE_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 1e9)
    raise BitlatheError(f"BITLATHE_CACHE_GB is {text!r}. Set it to a number of gigabytes, such as 20, or to 0.")


def cache_usage() -> int:
    return sum(status.st_size for _, status in _entries())


def cache_key(*parts: str) -> str:
    """A key that also covers the compiler's own source and LLVM's version."""
    return hashlib.sha256("\0".join((_compiler_digest(), *parts)).encode(errors="surrogateescape")).hexdigest()[:40]


def load(key: str) -> Array | None:
    """An entry's bytes, mapped into memory, unless it is absent or damaged."""
    path = cache_folder() / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # An empty file cannot be mapped.
        return None
    advise_pages(mapping, huge=True)
    raw = np.frombuffer(mapping, np.uint8)
    content = raw[:-_CHECK_BYTES]
    if raw[-_CHECK_BYTES:].tobytes() != _checksum(key, content):
        return None
    with suppress(OSError):
        os.utime(path)  # Eviction goes by last use.
    return content


def save(key: str, size: int, fill: Callable[[Array], None]) -> Array:
    """Have `fill` write `size` bytes, and keep them if there is room. They are returned either way."""
    content = allocate((size,), np.uint8, huge_pages=True)
    fill(content)
    if size + _CHECK_BYTES > cache_limit():
        return content
    with suppress(OSError):
        _make_room(size + _CHECK_BYTES)
        _write(key, content)
    return content


def _write(key: str, content: Array) -> None:
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # It holds code that will be run.
    handle, name = tempfile.mkstemp(_SUFFIX, "partial-", folder)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content.data)
            file.write(_checksum(key, content))
        os.chmod(name, stat.S_IRUSR)
        Path(name).replace(folder / (key + _SUFFIX))
    finally:
        Path(name).unlink(missing_ok=True)


def _make_room(incoming: int) -> None:
    """Listing the folder costs more than compiling a kernel, so small entries go on an earlier count."""
    place = cache_folder(), cache_limit()
    room = _room.get(place, 0) - incoming
    _room[place] = room if room >= 0 else min(_evict(incoming), _UNCOUNTED_BYTES)


def _evict(incoming: int) -> int:
    """Delete the least recently used entries until `incoming` bytes fit. Returns the bytes that will then be spare."""
    entries = sorted(_entries(), key=lambda entry: entry[1].st_mtime)
    excess = sum(status.st_size for _, status in entries) + incoming - cache_limit()
    for path, status in entries:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size
    return -excess


def _entries() -> list[tuple[Path, os.stat_result]]:
    found = []
    with suppress(OSError):
        for path in cache_folder().glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):  # Another process has just removed it.
                found.append((path, path.stat()))
    return found


def _checksum(key: str, content: Array) -> bytes:
    """A hash of the sums of blocks of words: it runs at the speed of memory, so every load can afford it."""
    whole = len(content) // (8 * _CHECK_BLOCK) * (8 * _CHECK_BLOCK)
    sums = content[:whole].view(np.uint64).reshape(-1, _CHECK_BLOCK).sum(axis=1, dtype=np.uint64)
    summary = f"{key} {len(content)} {zlib.crc32(content[whole:].data)}".encode() + sums.tobytes()
    return hashlib.sha256(summary).digest()[:_CHECK_BYTES]


@cache
def _compiler_digest() -> str:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
