"""Progress on standard error: a bar in a terminal, and occasional lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

_LOG_INTERVAL_SECONDS = 15


class Progress:
    """Shows the progress of one stage at a time, or nothing if `shown` is false."""

    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._bar: bars.Progress | None = None
        self._stage, self._total, self._initial = "", 0, 0
        self._started_at = self._logged_at = 0.0
        self._last_note: str | None = None

    @contextmanager
    def stage(self, name: str, total: int, done: int = 0) -> Iterator[None]:
        """Show progress through `total` images while the block runs.

        `done` images are finished already. They count as progress, but not toward the rate.
        """
        self._stage, self._total, self._initial = name, total, done
        self._started_at = self._logged_at = time.monotonic()
        if not self._console.is_terminal or self._console.quiet:
            yield
            return
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=24),
            bars.TextColumn("{task.fields[summary]}"),
        )
        with bars.Progress(*columns, console=self._console, transient=True) as self._bar:
            self._bar.add_task(name, total=total, completed=done, summary=self._describe(done))
            try:
                yield
            finally:
                self._bar = None

    def advance_to(self, done: int) -> None:
        """Report that `done` images of the current stage are finished."""
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, summary=self._describe(done))
        elif time.monotonic() - self._logged_at > _LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            self._console.print(f"{self._stage}: {self._describe(done)}", soft_wrap=True)

    def note(self, text: str | None) -> None:
        """Print a message, unless it repeats the previous one. None only resets that check."""
        if text and text != self._last_note:
            self._console.print(text, soft_wrap=True)
        self._last_note = text

    def _describe(self, done: int) -> str:
        counted = f"{done:,}/{self._total:,} images"
        if done <= self._initial:
            self._started_at = time.monotonic()  # loading and waiting are not part of the rate
            return counted
        rate = (done - self._initial) / max(time.monotonic() - self._started_at, 1e-3)
        left = timedelta(seconds=round((self._total - done) / rate))
        return f"{counted}, {rate:,.1f}/s, {left} left"
