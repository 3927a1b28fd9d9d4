"""Waits for jobs on a fleet, and acts as a dispatcher meanwhile if there is no other."""

import time
from collections.abc import Iterator, Mapping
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
    progress.note(f"Job {round_.job}")
    ((_, outcome),) = follow_all(workspace, {0: round_}, progress)
    if isinstance(outcome, JobFailed):
        raise outcome
    return outcome


def follow_all(
    workspace: Workspace, rounds: Mapping[int, Round], progress: Progress
) -> Iterator[tuple[int, Result | JobFailed]]:
    """Like `follow`, for several `rounds`. Yield the key of each with its outcome, as it ends."""
    log = JobLog(workspace.retrying_store)
    followers = {key: _Follower(workspace, JobView(log, each)) for key, each in rounds.items()}
    views = [each.view for each in followers.values()]
    total, reused = sum(v.total_images for v in views), sum(v.images_done({}) for v in views)
    # A shard that several jobs wait for, as of their reference, is computed once.
    repeated = total - reused - sum({s: n for v in views for s, n in v.pending.items()}.values())
    with (
        closing(Dispatcher(workspace)) as dispatcher,
        progress.stage("Scoring", total - repeated, reused),
    ):
        while followers:
            try:
                fleet = dispatcher.tick()
                # With more jobs each is looked up less often, which bounds the load on the store.
                max_age = _REFRESH_SECONDS * max(1, len(followers) / 10)
                for key, follower in list(followers.items()):
                    if outcome := follower.poll(fleet, max_age):
                        del followers[key]
                        yield key, outcome
                left = {s: n for each in followers.values() for s, n in each.view.pending.items()}
                running = sum(lease.images for task, lease in fleet.leases.items() if task in left)
                progress.advance_to(total - repeated - sum(left.values()) + running)
                progress.note(
                    next(filter(None, (each.reason for each in followers.values())), None)
                )
                time.sleep(TICK_SECONDS if followers else 0)
            except Unavailable as error:
                progress.note(f"Waiting: {error}")
                time.sleep(OUTAGE_PAUSE_SECONDS)


def _ending_message(job: str, ending: Event) -> str:
    if ending.kind == "cancelled":
        return f"Job {job} was cancelled. To go on with it: fidfleet retry {job}"
    return f"Job {job} failed{f' on {ending.worker}' if ending.worker else ''}. {ending.message}"


class _Follower:
    """Polls one job, and moves to its newer round if the job is submitted again.

    Attributes:
        view: That of the round that it follows.
        reason: Why the job cannot make progress, if that is so.
    """

    def __init__(self, workspace: Workspace, view: JobView) -> None:
        self._log, self.view = workspace.log, view
        self.reason: str | None = None
        self._grace_seconds = workspace.settings.lease_seconds
        self._progressed_at = time.monotonic()
        self._done = 0

    def poll(self, fleet: Fleet, max_age: float) -> Result | JobFailed | None:
        """Return the job's outcome, if it has one. `max_age` is as in `JobView.needs_refresh`."""
        view, job = self.view, self.view.round.job
        if view.needs_refresh(fleet.busy, max_age):
            was_open = self._log.is_open(view.round)
            view.refresh(fleet.busy)
            if not (was_open or view.finished or view.ending):
                self._switch_round()
        if view.finished:
            if result := documents.find(self._log.store, keys.result(job), Result):
                return result
            self._switch_round()
        if view.ending:
            return JobFailed(_ending_message(job, view.ending))
        return self._check_refusals(fleet)

    def _switch_round(self) -> None:
        """Follow the round that replaced this one, or open one if the result has been lost."""
        job = self.view.round.job
        latest = self._log.latest_round(job)
        if latest is None or latest == self.view.round:
            latest = self._log.open(job, self.view.submission)
        self.view = JobView(self._log, latest)

    def _check_refusals(self, fleet: Fleet) -> NoUsableWorker | None:
        view, state = self.view, self.view.state(1)
        done = view.images_done(fleet.leases)
        if done != self._done or not policy.refusal_by_all(state, fleet, time.time()):
            self._done, self._progressed_at = done, time.monotonic()
        self.reason = policy.blocking_reason(state, fleet, time.time())
        # Every worker has refused the job. The grace period lets one that is starting appear.
        if time.monotonic() - self._progressed_at > self._grace_seconds:
            return NoUsableWorker(view.round.job, str(self.reason))
        return None
