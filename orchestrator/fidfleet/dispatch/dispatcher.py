"""The loop that sends the tasks of every open job to workers.

Any number of dispatchers may run. They elect a leader through Redis, and only the leader sends.
"""

import logging
import math
import time
import uuid
from contextlib import suppress
from typing import NoReturn

from structlog.contextvars import bound_contextvars

from fidfleet.dispatch import policy
from fidfleet.dispatch.view import JobView, unreadable_job
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import FidfleetError, Missing, Unavailable, Unreadable, WorkerUnusable
from fidfleet_storage.records.job import Round
from fidfleet_workers.fleet.app import celery_app, send
from fidfleet_workers.fleet.state import Fleet

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
OUTAGE_PAUSE_SECONDS = 1.0
_LIST_SECONDS = 1.0  # between listings of the open jobs
_REREAD_SECONDS = 5.0  # between attempts to read an unreadable job
_RECHECK_SECONDS = 30.0  # between refreshes of a job that shows no activity


class Dispatcher:
    """Applies the scheduling policy to the open jobs, once for each call of `tick`."""

    def __init__(self, workspace: Workspace) -> None:
        self._log, self._broker = workspace.log, workspace.broker
        self._app = celery_app(self._broker.url)
        self._name = uuid.uuid4().hex
        self._views: dict[Round, JobView] = {}
        self._unreadable: dict[Round, float] = {}  # the time of the last attempt to read each
        self._listed_at = -_LIST_SECONDS

    def tick(self) -> Fleet:
        """Send the tasks that are due, if this is the leader, and return the fleet's state."""
        if not self._broker.elect_leader(self._name, self._broker.lease_seconds / 3):
            self._views.clear()
            return self._broker.fleet()
        try:
            self._list_jobs()
            fleet = self._broker.fleet()
            self._dispatch(fleet)
            self._broker.record_dispatch()
        except FidfleetError:
            self.resign()  # another dispatcher may be better connected
            raise
        return fleet

    def resign(self) -> None:
        """Give up the leadership, so that another dispatcher can take over at once."""
        with suppress(Unavailable):
            self._broker.elect_leader(self._name, 0)

    def close(self) -> None:
        """Resign, and close the connection to Celery."""
        self.resign()
        self._app.close()

    def run_forever(self) -> NoReturn:
        """Call `tick` until interrupted. An outage is logged once, and retried."""
        last_error = None
        while True:
            try:
                self.tick()
                last_error = None
            except (Unavailable, WorkerUnusable) as error:
                if str(error) != last_error:
                    log.warning("%s", error)
                last_error = str(error)
            time.sleep(OUTAGE_PAUSE_SECONDS if last_error else TICK_SECONDS)

    def _list_jobs(self) -> None:
        if time.monotonic() - self._listed_at < _LIST_SECONDS:
            return
        rounds = self._log.open_rounds()
        latest = {each.job: each for each in rounds}  # sorted, so the last round of a job wins
        self._views = {each: view for each, view in self._views.items() if each in rounds}
        for each in rounds:
            if each != latest[each.job]:
                self._close(each)
            elif each not in self._views and self._may_read(each):
                try:
                    self._views[each] = JobView(self._log, each)
                except Missing as error:
                    self._log.record(each, "failed", f"{error} Submit the job again.")
                except Unreadable as error:
                    self._skip_unreadable(each, error)
        self._unreadable = {each: at for each, at in self._unreadable.items() if each in rounds}
        self._listed_at = time.monotonic()

    def _may_read(self, round_: Round) -> bool:
        return time.monotonic() - self._unreadable.get(round_, -math.inf) > _REREAD_SECONDS

    def _skip_unreadable(self, round_: Round, error: Unreadable) -> None:
        """Skip a job but leave it open, for a newer dispatcher or until it is repaired."""
        if round_ not in self._unreadable:
            with bound_contextvars(job=round_.job):
                log.warning("%s", unreadable_job(round_.job, error))
        self._unreadable[round_] = time.monotonic()
        self._views.pop(round_, None)

    def _dispatch(self, fleet: Fleet) -> None:
        # Enough pending tasks of each job to skip the busy ones and still fill every queue.
        horizon = len(fleet.busy) + 2 * len(fleet.workers) + 1
        states = []
        for each, view in list(self._views.items()):
            try:
                if view.needs_refresh(fleet.busy, _RECHECK_SECONDS):
                    view.refresh(fleet.busy)
            except Unreadable as error:
                self._skip_unreadable(each, error)
                continue
            state = view.state(horizon)
            if view.finished or view.ending:
                self._close(each)
            elif failed := policy.failure(view.job, state.events):
                self._log.record(each, "failed", failed.message, failed.task)
                self._close(each)
                with bound_contextvars(job=each.job, shard=failed.task):
                    log.debug("%s", failed.message)
            else:
                states.append(state)
        for worker, task in policy.assign(states, fleet, time.time()):
            view = self._views[task.round]
            view.mark_sent(task.id)
            # If an idle worker is taking the task over, remove it from the queue where it waits.
            for other in fleet.workers if task.id in fleet.busy else ():
                if any(waiting.id == task.id for waiting in other.inbox):
                    self._broker.withdraw(other.name, task.id)
            send(self._app, self._broker, worker, task, view.submission.time_limit)
        for worker in fleet.abandoned_inboxes:
            self._broker.forget(worker)

    def _close(self, round_: Round) -> None:
        self._log.close(round_)
        self._views.pop(round_, None)
