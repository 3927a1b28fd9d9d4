"""Waits for one job on a fleet, and acts as a dispatcher meanwhile if there is no other."""

import time
from contextlib import closing

from fidfleet.dispatch import policy
from fidfleet.dispatch.dispatcher import OUTAGE_PAUSE_SECONDS, TICK_SECONDS, Dispatcher
from fidfleet.dispatch.view import JobView
from fidfleet.progress import Progress
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import JobFailed, NoUsableWorker, Unavailable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Event, Round
from fidfleet_storage.records.result import Result
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.fleet.state import Fleet

_REFRESH_SECONDS = 2.0


def follow(workspace: Workspace, round_: Round, progress: Progress) -> Result:
    """Wait for one round of a job, and return the result.

    An outage of the store or the broker is retried indefinitely. Raises `JobFailed` if the job ends
    without a result, or if every worker refuses it.
    """
    view = JobView(JobLog(workspace.retrying_store), round_)
    progress.note(f"Job {round_.job}")
    total, reused = view.total_images, view.images_done({})
    follower = _Follower(workspace, view, progress)
    with closing(Dispatcher(workspace)) as dispatcher, progress.stage("Scoring", total, reused):
        while True:
            try:
                if result := follower.poll(dispatcher.tick()):
                    return result
                time.sleep(TICK_SECONDS)
            except Unavailable as error:
                progress.note(f"Waiting: {error}")
                time.sleep(OUTAGE_PAUSE_SECONDS)


def _ending_message(job: str, ending: Event) -> str:
    if ending.kind == "cancelled":
        return f"Job {job} was cancelled. To go on with it: fidfleet retry {job}"
    return f"Job {job} failed{f' on {ending.worker}' if ending.worker else ''}. {ending.message}"


class _Follower:
    """Polls one job, and moves to its newer round if the job is submitted again."""

    def __init__(self, workspace: Workspace, view: JobView, progress: Progress) -> None:
        self._log, self._view, self._progress = workspace.log, view, progress
        self._grace_seconds = workspace.settings.lease_seconds
        self._progressed_at = time.monotonic()
        self._done = 0

    def poll(self, fleet: Fleet) -> Result | None:
        """Return the result if the job is done. Otherwise show its progress, and return None."""
        view, job = self._view, self._view.round.job
        if view.needs_refresh(fleet.busy, _REFRESH_SECONDS):
            was_open = self._log.is_open(view.round)
            view.refresh(fleet.busy)
            if not (was_open or view.finished or view.ending):
                self._switch_round()
        if view.finished:
            if result := documents.find(self._log.store, keys.result(job), Result):
                return result
            self._switch_round()
        if view.ending:
            raise JobFailed(_ending_message(job, view.ending))
        self._report_progress(fleet)
        return None

    def _switch_round(self) -> None:
        """Follow the round that replaced this one, or open one if the result has been lost."""
        job = self._view.round.job
        latest = self._log.latest_round(job)
        if latest is None or latest == self._view.round:
            latest = self._log.open(job, self._view.submission)
        self._view = JobView(self._log, latest)

    def _report_progress(self, fleet: Fleet) -> None:
        view, state = self._view, self._view.state(1)
        done = view.images_done(fleet.leases)
        if done != self._done or not policy.refusal_by_all(state, fleet, time.time()):
            self._done, self._progressed_at = done, time.monotonic()
        reason = policy.blocking_reason(state, fleet, time.time())
        # Every worker has refused the job. The grace period lets one that is starting appear.
        if time.monotonic() - self._progressed_at > self._grace_seconds:
            raise NoUsableWorker(view.round.job, str(reason))
        self._progress.advance_to(done)
        self._progress.note(reason)
