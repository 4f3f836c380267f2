"""A bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from preflight._core.event_sink import ShowProgress

_LOG_EVERY_S = 5.0


@contextlib.contextmanager
def showing_progress() -> Iterator[ShowProgress]:
    console = Console(stderr=True, force_jupyter=False)
    if not console.is_terminal or console.is_dumb_terminal:
        yield _Log().show
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[count]}")
    # No thread of its own: readers are forked while it shows.
    bar = Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    with bar:
        task = bar.add_task("building", total=None, count="")

        def show(stage: str, done: int, total: int | None) -> None:
            bar.tasks[0].total = total
            bar.update(task, description=stage, completed=done, count=_count(done, total), refresh=True)

        yield show


class _Log:
    def __init__(self) -> None:
        self._shown_at = time.monotonic()

    def show(self, stage: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._shown_at > _LOG_EVERY_S:
            self._shown_at = time.monotonic()
            print(f"preflight: {stage}: {_count(done, total)}", file=sys.stderr, flush=True)


def _count(done: int, total: int | None) -> str:
    return f"{done:,}" if total is None else f"{done:,} of {total:,}"
