"""How slow work tells a caller where it stands, and a pool of threads that does so."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

# Called with the activity, the units done and the units in all (0 where that is unknown).
Progress: TypeAlias = Callable[[str, int, int], None]


def silent(activity: str, done: int, total: int) -> None:
    """Report nothing."""


def side_by_side(jobs: Sequence[Callable[[], None]], threads: int, activity: str, progress: Progress) -> None:
    """Run jobs in NumPy, which releases the interpreter's lock. An error or an interrupt drops those that are left."""
    pool = ThreadPoolExecutor(threads)
    try:
        for done, _ in enumerate(pool.map(lambda job: job(), jobs), start=1):
            progress(activity, done, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
