"""Progress on standard error: a bar in a terminal, and occasional lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

_LINE_SECONDS = 15


class Progress:
    """Shows one stage at a time. Rates leave out what was done before a stage began."""

    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._bar: bars.Progress | None = None
        self._stage, self._total, self._first = "", 0, 0
        self._began = self._last_line = 0.0
        self._note: str | None = None

    @contextmanager
    def stage(self, name: str, total: int, done: int = 0) -> Iterator[None]:
        """Count `total` images."""
        self._stage, self._total, self._first = name, total, done
        self._began = self._last_line = time.monotonic()
        if not self._console.is_terminal or self._console.quiet:
            yield
            return
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=24),
            bars.TextColumn("{task.fields[figures]}"),
        )
        with bars.Progress(*columns, console=self._console, transient=True) as self._bar:
            self._bar.add_task(name, total=total, completed=done, figures=self._figures(done))
            try:
                yield
            finally:
                self._bar = None

    def advance_to(self, done: int) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, figures=self._figures(done))
        elif time.monotonic() - self._last_line > _LINE_SECONDS:
            self._last_line = time.monotonic()
            self._console.print(f"{self._stage}: {self._figures(done)}", soft_wrap=True)

    def note(self, text: str | None) -> None:
        """Say something once, until it changes."""
        if text and text != self._note:
            self._console.print(text, soft_wrap=True)
        self._note = text

    def _figures(self, done: int) -> str:
        counted = f"{done:,}/{self._total:,} images"
        if done <= self._first:
            self._began = time.monotonic()  # loading and waiting are not part of the rate
            return counted
        rate = (done - self._first) / max(time.monotonic() - self._began, 1e-3)
        left = timedelta(seconds=round((self._total - done) / rate))
        return f"{counted}, {rate:,.1f}/s, {left} left"
