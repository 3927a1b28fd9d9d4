"""Runs each watch on its schedule, on Celery beat.

A pass runs here, as a child process, and not as a task: checkpoints may be on this machine's
disk, and a worker's GPU should not wait on a pass that is waiting on workers.
"""

import json
import logging
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from subprocess import PIPE, STDOUT, Popen
from threading import Thread
from typing import IO, Any

from celery import Celery, beat, schedules
from structlog.contextvars import bound_contextvars

from fidfleet.config.settings import FILE
from fidfleet.nightly.watch import Watch, WatchConfig
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import BadInput
from fidfleet_storage.repositories.passes import last_passes

log = logging.getLogger(__name__)

_NEVER = datetime(2000, 1, 1, tzinfo=UTC)
# Not passed as arguments, because any user can list those, and a URL may hold a password.
_OVERRIDES_VARIABLE = "FIDFLEET_SCHEDULER_OPTIONS"


def inherited_overrides() -> dict[str, str]:
    """Return the --store and --broker of the scheduler that started this process, if any."""
    return dict(json.loads(os.environ.get(_OVERRIDES_VARIABLE, "{}")))


def schedule_of(config: WatchConfig) -> Any:
    """Parse a watch's cron expression or interval into a Celery schedule."""
    app = Celery(set_as_current=False)
    app.conf.timezone = config.timezone  # Celery has one time zone per app
    if isinstance(config.schedule, int):
        return schedules.schedule(config.schedule, app=app)
    try:
        minute, hour, day, month, weekday = config.schedule.split()
        if day != "*" and weekday != "*":
            raise ValueError("give a day of the month or of the week, and not both")
        # Cron accepts 7 for Sunday, but Celery accepts only 0.
        weekday = re.sub(r"(?<![\d/-])7\b", "0", re.sub(r"-7\b", "-6,0", weekday))
        schedule = schedules.crontab(minute, hour, weekday, day, month, app=app)
        schedule.is_due(_NEVER)
    except (ValueError, RuntimeError, schedules.ParseException) as error:
        raise BadInput(
            f"The schedule {config.schedule!r} of watch {config.name} in {FILE} is not valid "
            f'({error}). Give five cron fields, such as "0 2 * * *", or a number of seconds.'
        ) from error
    return schedule


def run_on_schedule(watches: Sequence[Watch], overrides: Mapping[str, str]) -> None:
    """Start a pass over each watch whenever it is due, until interrupted.

    `overrides` holds the command's own --store and --broker, which each pass inherits.
    """
    entries, one_at_a_time = {}, False
    for watch in watches:
        name = watch.config.name
        workspace = Workspace.connect(watch.spec.run)
        one_at_a_time |= not workspace.settings.broker  # they would share this machine's GPU
        # The last run comes from the store, so that a missed one is due at once, on any machine.
        _, success = last_passes(workspace.store).get(name, (None, None))
        last_run = datetime.fromtimestamp(success.time, UTC) if success else _NEVER
        entries[name] = dict(task=name, schedule=schedule_of(watch.config), last_run_at=last_run)
    passes = _PassProcesses({_OVERRIDES_VARIABLE: json.dumps(overrides)}, one_at_a_time)

    class Scheduler(beat.Scheduler):  # type: ignore[misc]
        producer = None  # it sends no messages

        def setup_schedule(self) -> None:
            self.update_from_dict(entries)

        def apply_entry(self, entry: Any, producer: object = None) -> None:
            passes.due[entry.name] = None

        def tick(self) -> float:
            pause: float = super().tick()
            passes.start_due()
            return pause

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log.info("Watching %s", ", ".join(entries))
    with closing(passes), suppress(KeyboardInterrupt):
        beat.Service(Celery(set_as_current=False), max_interval=1, scheduler_cls=Scheduler).start()


class _PassProcesses:
    """Runs passes as child processes, at most one for each watch. `due` is an ordered set."""

    def __init__(self, environment: Mapping[str, str], one_at_a_time: bool) -> None:
        self._environment, self._one_at_a_time = environment, one_at_a_time
        self.due: dict[str, None] = {}
        self._running: dict[str, Popen[bytes]] = {}

    def start_due(self) -> None:
        """Start the passes that are due and need not wait for another."""
        self._running = {name: p for name, p in self._running.items() if p.poll() is None}
        for name in list(self.due):
            if name not in self._running and not (self._one_at_a_time and self._running):
                del self.due[name]
                log.info("Starting a pass over %s", name)
                command = [sys.executable, "-m", "fidfleet", "nightly", "--once", "--watch", name]
                environment = {**os.environ, **self._environment}
                process = Popen(command, env=environment, stdout=PIPE, stderr=STDOUT)
                self._running[name] = process
                Thread(target=_log_output, args=(name, process.stdout), daemon=True).start()

    def close(self) -> None:
        """Interrupt the running passes, and wait for them to exit."""
        for process in self._running.values():
            process.send_signal(signal.SIGINT)
        for process in self._running.values():
            process.wait()


def _log_output(watch: str, output: IO[bytes]) -> None:
    with bound_contextvars(watch=watch), output:
        for line in output:
            log.info("%s", line.decode(errors="replace").rstrip())
