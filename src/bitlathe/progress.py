"""How slow work tells a caller where it stands."""

from collections.abc import Callable
from typing import TypeAlias

# Called with the activity, the units done and the units in all (0 where that is unknown).
Progress: TypeAlias = Callable[[str, int, int], None]


def silent(activity: str, done: int, total: int) -> None:
    """Report nothing."""
