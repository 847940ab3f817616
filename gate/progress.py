"""Progress reporting for long-running commands."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

LOG_INTERVAL_SECONDS = 10


@contextmanager
def show_progress(
    title: str, total: int | None, completed: int = 0, *, show: bool = True
) -> Iterator[Callable[[], None]]:
    """Show progress on stderr, and yield a function that marks one more step as completed."""
    if show and not sys.stderr.isatty():
        yield _create_line_reporter(title, total, completed)
        return
    columns = [
        progress.TextColumn(title, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    ]
    with progress.Progress(*columns, console=Console(stderr=True), disable=not show) as display:
        task = display.add_task(title, total=total, completed=completed)
        yield lambda: display.advance(task)


def _create_line_reporter(title: str, total: int | None, completed: int) -> Callable[[], None]:
    """Return a step callback that prints a line periodically, for a stderr that is not a TTY."""
    last_printed_at = -float("inf")

    def advance() -> None:
        nonlocal completed, last_printed_at
        completed += 1
        if completed == total or time.monotonic() - last_printed_at > LOG_INTERVAL_SECONDS:
            last_printed_at = time.monotonic()
            print(f"{title} {completed}/{total or '?'}", file=sys.stderr, flush=True)

    return advance
