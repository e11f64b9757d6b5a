"""Locks that survive `fork`, and a cached property that needs none."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

_all: WeakSet[Any] = WeakSet()


def fork_safe_lock() -> "threading.Lock":
    """A lock that is free again in a forked child, since whichever thread held it does not exist there."""
    lock = threading.Lock()
    _all.add(lock)
    return lock


def _release_all() -> None:
    for lock in _all:
        if lock.locked():
            lock.release()


os.register_at_fork(after_in_child=_release_all)

if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property:
        """Python 3.11's has one lock for all instances, which a child may inherit held. Here the first result wins."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self._function, self.__doc__ = function, function.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self._function.__name__, self._function(instance))
