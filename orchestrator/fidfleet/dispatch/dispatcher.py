"""The loop that drives every open job. Any number may run; they take turns through Redis."""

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
_REREAD_SECONDS = 5.0  # between tries at a job that cannot be read
_RECHECK_SECONDS = 30.0  # between looks at a job to which nothing seems to be happening


class Dispatcher:
    def __init__(self, workspace: Workspace) -> None:
        self._log, self._broker = workspace.log, workspace.broker
        self._app = celery_app(self._broker.url)
        self._name = uuid.uuid4().hex
        self._views: dict[Round, JobView] = {}
        self._checked: dict[Round, float] = {}
        self._unreadable: dict[Round, float] = {}  # each with the time of the last try
        self._listed = -_LIST_SECONDS

    def tick(self) -> Fleet:
        """Send what should be sent, if it is this dispatcher's turn. Returns the fleet it saw."""
        if not self._broker.elect_leader(self._name, self._broker.lease_seconds / 3):
            self._views.clear()
            return self._broker.fleet()
        try:
            self._list_jobs()
            fleet = self._broker.fleet()
            self._dispatch(fleet)
            self._broker.note_dispatch()
        except FidfleetError:
            self.resign()  # another dispatcher may be better connected
            raise
        return fleet

    def resign(self) -> None:
        with suppress(Unavailable):
            self._broker.elect_leader(self._name, 0)

    def close(self) -> None:
        self.resign()
        self._app.close()

    def run_for_ever(self) -> NoReturn:
        trouble = None
        while True:
            try:
                self.tick()
                trouble = None
            except (Unavailable, WorkerUnusable) as error:
                if str(error) != trouble:
                    log.warning("%s", trouble := str(error))
            time.sleep(OUTAGE_PAUSE_SECONDS if trouble else TICK_SECONDS)

    def _list_jobs(self) -> None:
        if time.monotonic() - self._listed < _LIST_SECONDS:
            return
        rounds = self._log.open_rounds()
        latest = {each.job: each for each in rounds}  # they come sorted
        self._views = {each: view for each, view in self._views.items() if each in rounds}
        self._checked = {each: self._checked.get(each, time.monotonic()) for each in rounds}
        for each in rounds:
            if each != latest[each.job]:
                self._close(each)
            elif each not in self._views and self._is_due(each):
                try:
                    self._views[each] = JobView(self._log, each)
                except Missing as error:
                    self._log.record(each, "failed", f"{error} Submit the job again.")
                except Unreadable as error:
                    self._leave_waiting(each, error)
        self._unreadable = {each: at for each, at in self._unreadable.items() if each in rounds}
        self._listed = time.monotonic()

    def _is_due(self, of: Round) -> bool:
        return time.monotonic() - self._unreadable.get(of, -math.inf) > _REREAD_SECONDS

    def _leave_waiting(self, of: Round, error: Unreadable) -> None:
        """It stays open, for a newer dispatcher or until its record is repaired."""
        if of not in self._unreadable:
            with bound_contextvars(job=of.job):
                log.warning("%s", unreadable_job(of.job, error))
        self._unreadable[of] = time.monotonic()
        self._views.pop(of, None)

    def _dispatch(self, fleet: Fleet) -> None:
        horizon = len(fleet.busy) + 2 * len(fleet.workers) + 1
        states = []
        for each, view in list(self._views.items()):
            if (
                view.has_news(fleet.busy)
                or time.monotonic() - self._checked[each] > _RECHECK_SECONDS
            ):
                try:
                    view.refresh(fleet.busy)
                except Unreadable as error:
                    self._leave_waiting(each, error)
                    continue
                self._checked[each] = time.monotonic()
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
            view.sent(task.id)
            for other in fleet.workers if task.id in fleet.busy else ():
                if any(waiting.id == task.id for waiting in other.inbox):
                    self._broker.withdraw(other.name, task.id)
            send(self._app, self._broker, worker, task, view.submission.time_limit)
        for worker in fleet.abandoned_inboxes:
            self._broker.forget(worker)

    def _close(self, of: Round) -> None:
        self._log.close(of)
        self._views.pop(of, None)
