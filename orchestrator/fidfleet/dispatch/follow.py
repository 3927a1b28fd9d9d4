"""Waits for jobs on a fleet, and acts as a dispatcher meanwhile if there is no other.

It reads the leader's summary, and goes to the store only for a job that is not in it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from fidfleet.dispatch.dispatcher import Dispatcher
from fidfleet.dispatch.summary import JobSummary, read_summary
from fidfleet.dispatch.view import JobView
from fidfleet.progress import Progress
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import JobFailed, NoUsableWorker, Unavailable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Event, Round
from fidfleet_storage.records.result import Result

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1, 1.0  # the pause grows from the one to the other as the wait goes on
_LOOK_SECONDS = 0.25, 5.0  # likewise, between looks in the store at a job that has no summary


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
    followers = {key: _Follower(workspace, each, len(rounds)) for key, each in rounds.items()}
    began = time.monotonic()
    with _dispatching(workspace) as dispatcher_outage, ExitStack() as stack:
        bar = _Bar(progress, stack)
        while followers:
            jobs, outage = _summaries(workspace, [each.round for each in followers.values()])
            for key, follower in list(followers.items()):
                if outcome := follower.poll(jobs.get(follower.round)):
                    del followers[key]
                    yield key, outcome
            known = [jobs[each.round] for each in followers.values() if each.round in jobs]
            if len(known) == len(followers) and all(job.queue for job in known):
                bar.show(known)
            outages = outage, dispatcher_outage(), *(each.outage for each in followers.values())
            reasons = (
                *(f"Waiting: {each}" for each in outages if each),
                *(j.hindrance for j in known),
            )
            progress.note(next(filter(None, reasons), None))
            pause = min(max(_POLL_SECONDS[0], (time.monotonic() - began) / 50), _POLL_SECONDS[1])
            time.sleep(pause if followers else 0)


@contextmanager
def _dispatching(workspace: Workspace) -> Iterator[Callable[[], str | None]]:
    """Run a dispatcher in a thread. Yield a function that gives its outage, or raises its error."""
    dispatcher, stop = Dispatcher(workspace, log.debug), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(dispatcher.run, stop)
        try:
            yield lambda: running.result() if running.done() else dispatcher.outage
        finally:
            stop.set()


def _summaries(
    workspace: Workspace, rounds: Sequence[Round]
) -> tuple[dict[Round, JobSummary], str | None]:
    """Return the summaries of those `rounds` that have one, and the cause of any outage."""
    try:
        found = read_summary(workspace.broker, rounds)
    except Unavailable as error:
        return {}, str(error)
    return (found[1], found[0].outage) if found else ({}, None)


class _Bar:
    """Shows the progress of several jobs. A set that they share, as a reference, counts once."""

    def __init__(self, progress: Progress, lifetime: ExitStack) -> None:
        self._progress, self._lifetime = progress, lifetime
        self._total: int | None = None

    def show(self, jobs: Sequence[JobSummary]) -> None:
        """Advance the bar, given the jobs that have not ended. The first call sets its length."""
        left = sum({name: n for job in jobs for name, n in job.images_left.items()}.values())
        if self._total is None:
            reused = sum(job.images_done for job in jobs)
            self._total = left + reused
            self._lifetime.enter_context(self._progress.stage("Scoring", self._total, reused))
        self._progress.advance_to(self._total - left)


def _ending_message(job: str, ending: Event) -> str:
    if ending.kind == "cancelled":
        return f"Job {job} was cancelled. To go on with it: fidfleet retry {job}"
    return f"Job {job} failed{f' on {ending.worker}' if ending.worker else ''}. {ending.message}"


class _Follower:
    """Watches one round, and moves to the round that replaces it, if any does.

    Attributes:
        round: The one that it follows.
        outage: Why the store could not be asked about it, if that is so.
    """

    def __init__(self, workspace: Workspace, round_: Round, followers: int) -> None:
        self._log, self.round = workspace.log, round_
        self.outage: str | None = None
        self._grace_seconds = workspace.settings.lease_seconds
        self._crowding = max(1, followers / 10)  # bounds their load on the store
        self._progressed_at, self._done = time.monotonic(), 0
        self._pause = _LOOK_SECONDS[0]
        self._next_look = time.monotonic() + self._pause * self._crowding

    def poll(self, summary: JobSummary | None) -> Result | JobFailed | None:
        """Return the job's outcome if it has one, given the leader's `summary` of its round."""
        now = time.monotonic()
        try:
            if summary:
                self._pause, self._next_look, self.outage = _LOOK_SECONDS[0], now, None
                return self._check_hindrance(summary)
            if now >= self._next_look:
                self._next_look, self.outage = now + self._pause * self._crowding, None
                self._pause = min(2 * self._pause, _LOOK_SECONDS[1])
                return self._look_in_store()
        except Unavailable as error:
            self.outage = str(error)
        return None

    def _look_in_store(self) -> Result | JobFailed | None:
        job = self.round.job
        if self._log.is_open(self.round):
            return None
        if ending := self._log.ending(self.round):
            return JobFailed(_ending_message(job, ending))
        if result := documents.find(self._log.store, keys.result(job), Result):
            return result
        # The request has been made again, or else the result has been lost since.
        own, latest = self._log.submission(self.round), self._log.latest_round(job) or self.round
        is_successor = latest.number > self.round.number and own.is_like(
            self._log.submission(latest)
        )
        self.round = latest if is_successor else self._log.open(job, own)
        return None

    def _check_hindrance(self, summary: JobSummary) -> NoUsableWorker | None:
        if summary.images_done != self._done or not (summary.is_refused or _is_unreadable(summary)):
            self._done, self._progressed_at = summary.images_done, time.monotonic()
        if _is_unreadable(summary) and time.monotonic() - self._progressed_at > 1:
            self._progressed_at = time.monotonic() + self._grace_seconds
            JobView(self._log, self.round)  # raises, unless only the leader cannot read it
        # Every worker has refused the job. The grace period lets one that is starting appear.
        if summary.is_refused and time.monotonic() - self._progressed_at > self._grace_seconds:
            return NoUsableWorker(self.round.job, str(summary.hindrance))
        return None


def _is_unreadable(summary: JobSummary) -> bool:
    return summary.queue is None and summary.hindrance is not None
