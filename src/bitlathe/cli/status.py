"""Progress on standard error: a bar on a terminal, plain lines elsewhere, and nothing for work that is soon over."""

import sys
import threading
from typing import Final, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

_QUIET_SECONDS: Final = 0.75
_TICK_SECONDS: Final = 0.1
_TICKS_PER_LINE: Final = 30


class Status:
    """A `Progress` callback that draws on standard error from its own thread, so that a report costs nothing."""

    def __init__(self) -> None:
        self._latest = ("Starting", 0, 0)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True)

    def __call__(self, activity: str, done: int, total: int) -> None:
        self._latest = activity, done, total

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
        console = Console(stderr=True)
        if console.is_interactive:
            self._draw_bar(console)
        else:
            self._print_lines()

    def _draw_bar(self, console: Console) -> None:
        label = TextColumn("{task.description}", markup=False)
        columns = SpinnerColumn(), label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
            while not self._closed.is_set():
                activity, done, total = self._latest
                if not bar.tasks or (bar.tasks[0].description, bar.tasks[0].total) != (activity, total or None):
                    for task in bar.task_ids:
                        bar.remove_task(task)
                    bar.add_task(activity, total=total or None)
                bar.update(bar.task_ids[0], completed=done, refresh=True)
                self._closed.wait(_TICK_SECONDS)

    def _print_lines(self) -> None:
        shown, ticks = "", 0
        while not self._closed.is_set():
            activity, done, total = self._latest
            if activity != shown or ticks == _TICKS_PER_LINE:
                print(f"{activity}... {done / total:.0%}" if total else f"{activity}...", file=sys.stderr, flush=True)
                shown, ticks = activity, 0
            ticks += 1
            self._closed.wait(_TICK_SECONDS)
