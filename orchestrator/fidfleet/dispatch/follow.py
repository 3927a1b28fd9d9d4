"""Waits for one job on a fleet, dispatching meanwhile if no orchestrator does."""

import time
from contextlib import closing

from fidfleet.dispatch import policy
from fidfleet.dispatch.dispatcher import OUTAGE_PAUSE_SECONDS, TICK_SECONDS, Dispatcher
from fidfleet.dispatch.view import JobView
from fidfleet.progress import Progress
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import JobFailed, Missing, NoUsableWorker, Unavailable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Event, Round
from fidfleet_storage.records.result import Result
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.fleet.state import Fleet

_REFRESH_SECONDS = 2.0


def follow(workspace: Workspace, of: Round, progress: Progress) -> Result:
    """Outages are waited out. Raises `JobFailed` if the job ends without a result."""
    view = JobView(JobLog(workspace.retrying_store), of)
    progress.note(f"Job {of.job}")
    done = view.images_done({})
    follower = _Follower(workspace, view, progress)
    with (
        closing(Dispatcher(workspace)) as dispatcher,
        progress.stage("Scoring", view.total_images, done),
    ):
        while True:
            try:
                if result := follower.look(dispatcher.tick()):
                    return result
                time.sleep(TICK_SECONDS)
            except Unavailable as error:
                progress.note(f"Waiting: {error}")
                time.sleep(OUTAGE_PAUSE_SECONDS)


def ending_message(job: str, ending: Event) -> str:
    if ending.kind == "cancelled":
        return f"Job {job} was cancelled. To go on with it: fidfleet retry {job}"
    return f"Job {job} failed{f' on {ending.worker}' if ending.worker else ''}. {ending.message}"


class _Follower:
    def __init__(self, workspace: Workspace, view: JobView, progress: Progress) -> None:
        self._log, self._view, self._progress = workspace.log, view, progress
        self._grace = workspace.settings.lease_seconds
        self._refreshed = self._moved = time.monotonic()
        self._done = 0

    def look(self, fleet: Fleet) -> Result | None:
        view, job = self._view, self._view.round.job
        if view.has_news(fleet.busy) or time.monotonic() - self._refreshed > _REFRESH_SECONDS:
            was_open = self._log.is_open(view.round)
            view.refresh(fleet.busy)
            self._refreshed = time.monotonic()
            if not (was_open or view.finished or view.ending):
                self._move_on()
        if view.finished:
            try:
                return documents.read(self._log.store, keys.result(job), Result)
            except Missing:
                self._move_on()
        if view.ending:
            raise JobFailed(ending_message(job, view.ending))
        self._show(fleet)
        return None

    def _move_on(self) -> None:
        """Follow the round that replaced this one, or open one if the result has been lost."""
        job = self._view.round.job
        latest = self._log.latest_round(job)
        if latest is None or latest == self._view.round:
            latest = self._log.open(job, self._view.submission)
        self._view = JobView(self._log, latest)

    def _show(self, fleet: Fleet) -> None:
        view, state = self._view, self._view.state(1)
        done = view.images_done(fleet.leases)
        if done != self._done or not policy.refusal_by_all(state, fleet, time.time()):
            self._done, self._moved = done, time.monotonic()
        hindrance = policy.blocking_reason(state, fleet, time.time())
        if time.monotonic() - self._moved > self._grace:  # time for a starting worker to appear
            raise NoUsableWorker(view.round.job, str(hindrance))
        self._progress.advance_to(done)
        self._progress.note(hindrance)
