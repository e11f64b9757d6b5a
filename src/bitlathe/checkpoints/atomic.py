"""Changing the files of a folder in one step, so that a kill or a crash leaves either the old ones or the new."""

import ctypes
import fcntl
import filecmp
import glob
import os
import shutil
import stat
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

_PARTIAL: Final = ".bitlathe-partial"
_AT_FDCWD: Final = -100
_EXCHANGE: Final = 2  # Linux's RENAME_EXCHANGE, and macOS's RENAME_SWAP.


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """An empty folder beside `destination`, which lasts until the block ends. Those of killed writers are removed.

    It has the usual permissions, but lies in a private folder, so that nobody reads a file before it has its own.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{destination.name:.40}."
    for abandoned in destination.parent.glob(f"{glob.escape(prefix)}*{_PARTIAL}"):
        with suppress(OSError), _opened(abandoned) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(abandoned)
    path = destination.with_name(f"{prefix}{uuid.uuid4().hex[:12]}{_PARTIAL}")
    path.mkdir(0o700)
    try:
        with _opened(path) as handle:
            with suppress(OSError):  # Where there are no locks, nobody else can take one either.
                fcntl.flock(handle, fcntl.LOCK_EX)
            (path / "new").mkdir()
            yield path / "new"
    finally:
        shutil.rmtree(path, ignore_errors=True)


def publish(staged: Path, folder: Path, owned: Collection[str]) -> None:
    """Make the `owned` files of `folder` those of `staged`. Its other files stay as they are, and so does access."""
    _keep_access_below(folder, staged)
    for path in (*staged.iterdir(), staged):
        _sync(path)
    changed = [name for name in owned if not _are_same(staged / name, folder / name)]
    if not folder.exists() or not any(folder.iterdir()):
        staged.replace(folder)
    elif len(changed) == 1 and (staged / changed[0]).exists():  # The folder itself can stay, and a shell in it.
        (staged / changed[0]).replace(folder / changed[0])
        _sync(folder)
    elif changed:
        _carry_over(folder, staged, owned)
        _keep_access_below(folder, staged)
        _sync(staged)
        _exchange(staged, folder)
    _sync(folder.parent)


def replace_files(staged: Path, files: Sequence[Path]) -> None:
    """Put the files of `staged` in the place of their namesakes, in a folder that is not ours to swap.

    That takes a rename for each. An error between them is undone, and a kill leaves the old ones beside `staged`.
    """
    (old := staged.with_name("old")).mkdir()
    for file in files:
        if file.exists():
            keep_access(file, staged / file.name)
            _link(str(file), str(old / file.name))
        _sync(staged / file.name)
    try:
        for file in files:
            (staged / file.name).replace(file)
    except BaseException:
        for file in files:
            with suppress(FileNotFoundError):
                (old / file.name).replace(file)
        raise
    _sync(files[0].parent)


def keep_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, permissions and access control list of `old`, which it is to replace."""
    wanted, own = old.stat(), new.stat()
    for owner, group in ((wanted.st_uid, -1), (-1, wanted.st_gid)):
        with suppress(OSError):  # Only root can give a file away, and only a member can give it to a group.
            os.chown(new, owner, group)
    shutil.copystat(old, new)
    os.utime(new, ns=(own.st_atime_ns, own.st_mtime_ns))
    if new.stat().st_gid != wanted.st_gid:  # Another group gets no more than everyone had.
        new.chmod(stat.S_IMODE(wanted.st_mode) & (~stat.S_IRWXG | (wanted.st_mode & stat.S_IRWXO) << 3))


def is_of_another_kind(path: Path, marks: tuple[bytes, ...]) -> bool:
    """Whether a file has content that starts with none of `marks`, in either case. A device or a pipe has none."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256).lower()
    return bool(start) and not start.startswith(tuple(mark.lower() for mark in marks))


def _keep_access_below(folder: Path, staged: Path) -> None:
    for new in (*staged.rglob("*"), staged):
        old = folder / new.relative_to(staged)
        if old.exists() and not new.is_symlink() and not old.samefile(new):
            keep_access(old, new)


def _carry_over(folder: Path, staged: Path, owned: Collection[str]) -> None:
    def skipped(parent: str, names: list[str]) -> Collection[str]:
        return owned if Path(parent) == folder else ()

    shutil.copytree(folder, staged, symlinks=True, ignore=skipped, copy_function=_link, dirs_exist_ok=True)


def _exchange(staged: Path, folder: Path) -> None:
    libc, new, old = ctypes.CDLL(None), os.fsencode(staged), os.fsencode(folder)
    if hasattr(libc, "renameat2") and libc.renameat2(_AT_FDCWD, new, _AT_FDCWD, old, _EXCHANGE) == 0:
        return
    if hasattr(libc, "renamex_np") and libc.renamex_np(new, old, _EXCHANGE) == 0:
        return
    # This file system cannot swap. A kill between the two renames leaves the old folder whole, under another name.
    aside = staged.parent.with_suffix(".bitlathe-old")
    try:
        folder.rename(aside)
        staged.rename(folder)
    finally:
        if aside.exists():
            aside.rename(staged if folder.exists() else folder)


def _are_same(new: Path, old: Path) -> bool:
    if new.is_file() and old.is_file():
        return filecmp.cmp(new, old, shallow=False)
    return not os.path.lexists(new) and not os.path.lexists(old)


def _link(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        _sync(Path(shutil.copy2(source, destination)))


def _sync(path: Path) -> None:
    with _opened(path) as handle:
        os.fsync(handle)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    handle = os.open(path, os.O_RDONLY)
    try:
        yield handle
    finally:
        os.close(handle)
