"""Locks that survive `fork`."""

import os
import threading
from typing import Any
from weakref import WeakSet

_all: WeakSet[Any] = WeakSet()


def fork_safe_lock() -> "threading.Lock":
    """In a child process it is free again, since whichever thread held it does not exist there."""
    lock = threading.Lock()
    _all.add(lock)
    return lock


def _release_all() -> None:
    for lock in _all:
        if lock.locked():
            lock.release()


os.register_at_fork(after_in_child=_release_all)
