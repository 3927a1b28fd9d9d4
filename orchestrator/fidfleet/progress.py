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
        self._stage, self._total, self._reused = "", 0, 0
        self._first_report: tuple[float, int] | None = None  # its time, and the images done by then
        self._logged_at = 0.0
        self._last_note: str | None = None

    @contextmanager
    def stage(self, name: str, total: int, reused: int = 0) -> Iterator[None]:
        """Show progress through `total` images while the block runs.

        `reused` of them are finished already. They are left out of all that is shown, though the
        counts given to `advance_to` include them.
        """
        self._stage, self._total, self._reused = name, total - reused, reused
        self._first_report, self._logged_at = None, time.monotonic()
        if not self._console.is_terminal or self._console.quiet:
            yield
            return
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=24),
            bars.TextColumn("{task.fields[summary]}"),
        )
        with bars.Progress(*columns, console=self._console, transient=True) as self._bar:
            self._bar.add_task(name, total=self._total or None, summary=self._describe(0))
            try:
                yield
            finally:
                self._bar = None

    def advance_to(self, done: int) -> None:
        """Report that `done` images of the current stage are finished."""
        done = max(done - self._reused, 0)  # a reused shard can turn out to be damaged
        if done and self._first_report is None:
            self._first_report = time.monotonic(), done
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
        if not self._total:  # all are reused, or else the total is not known
            return "no images left to compute" if self._reused else f"{done:,} images"
        counted = f"{done:,}/{self._total:,} images"
        # The rate is measured from the first report. That leaves out loading and waiting, and what
        # a fleet had done before this command began to follow it.
        since, done_then = self._first_report or (0.0, done)
        if done <= done_then:
            return counted
        rate = (done - done_then) / max(time.monotonic() - since, 1e-3)
        left = timedelta(seconds=round(max(self._total - done, 0) / rate))
        return f"{counted}, {rate:,.1f}/s, {left} left"
