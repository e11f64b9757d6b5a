"""Progress on standard error: a bar on a terminal, plain lines elsewhere, and nothing for work that is soon over."""

import sys
import threading
import time
from typing import TYPE_CHECKING, Final, Self

if TYPE_CHECKING:
    from rich.console import Console

_QUIET_SECONDS: Final = 0.75
_TICK_SECONDS: Final = 0.1
_TICKS_PER_LINE: Final = 30
_STEADY_SECONDS: Final = 5
_LEAP: Final = 0.1  # A step of more of the total is work that was found done, and says nothing of the rate.


class Status:
    """A `Progress` callback that draws on standard error from its own thread, so that a report costs nothing."""

    def __init__(self) -> None:
        self._latest = ("Starting", 0, 0)
        self._start = (0, 0, 0.0)  # The first report of the current total, with its time.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True)

    def __call__(self, activity: str, done: int, total: int) -> None:
        if total != self._latest[2] or not 0 <= done - self._latest[1] <= total * _LEAP:
            self._start = total, done, time.monotonic()
        self._latest = activity, done, total

    def _time_left(self) -> str:
        """The time left at the rate so far, or an empty string until that rate is steady."""
        (_, done, total), (own_total, first, started) = self._latest, self._start
        elapsed = time.monotonic() - started
        if total != own_total or done <= first or elapsed < _STEADY_SECONDS:
            return ""
        minutes = elapsed * (total - done) / (done - first) / 60
        return f"about {minutes:.0f} min left" if minutes >= 1 else "under a minute left"

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _draw(self) -> None:
        if self._closed.wait(_QUIET_SECONDS):
            return
        from rich.console import Console  # Only now, since a quick start has no use for it.

        console = Console(stderr=True)
        if console.is_interactive:
            self._draw_bar(console)
        else:
            self._print_lines()

    def _draw_bar(self, console: "Console") -> None:
        from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

        label = TextColumn("{task.description}", markup=False)
        columns = (
            SpinnerColumn(),
            label,
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[left]}"),
        )
        with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
            while not self._closed.is_set():
                activity, done, total = self._latest
                if not bar.tasks or (bar.tasks[0].description, bar.tasks[0].total) != (activity, total or None):
                    for task in bar.task_ids:
                        bar.remove_task(task)
                    bar.add_task(activity, total=total or None, left="")
                bar.update(bar.task_ids[0], completed=done, left=self._time_left(), refresh=True)
                self._closed.wait(_TICK_SECONDS)

    def _print_lines(self) -> None:
        shown, ticks = "", 0
        while not self._closed.is_set():
            activity, done, total = self._latest
            if activity != shown or ticks == _TICKS_PER_LINE:
                share = ", ".join(filter(None, (f" {done / total:.0%}", self._time_left()))) if total else ""
                print(f"{activity}...{share}", file=sys.stderr, flush=True)
                shown, ticks = activity, 0
            ticks += 1
            self._closed.wait(_TICK_SECONDS)
