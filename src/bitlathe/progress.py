"""How slow work tells a caller where it stands, and a pool of threads that does so."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeAlias, TypeVar

T = TypeVar("T")

# Called with the activity, the units done and the units in all (0 where that is unknown).
Progress: TypeAlias = Callable[[str, int, int], None]


def silent(activity: str, done: int, total: int) -> None:
    """Report nothing."""


def side_by_side(
    jobs: Sequence[Callable[[], None]], threads: int, activity: str = "", progress: Progress = silent
) -> None:
    """Run jobs in NumPy, which releases the interpreter's lock. An error or an interrupt drops those that are left."""
    with results_of(jobs, threads) as results:
        for done, _ in enumerate(results, start=1):
            progress(activity, done, len(jobs))


@contextmanager
def results_of(jobs: Collection[Callable[[], T]], threads: int) -> Iterator[Iterator[T]]:
    """Run jobs on up to `threads` threads, and give their results in order. Leaving the block drops any not begun."""
    results: Iterator[T] = map(operator.call, jobs)
    with ExitStack() as ending:
        if min(len(jobs), threads) > 1:
            executor = ThreadPoolExecutor(threads)
            ending.callback(executor.shutdown, cancel_futures=True)
            with suppress(RuntimeError):  # An executor takes no work once the main thread has ended.
                results = executor.map(operator.call, jobs)
        yield results
