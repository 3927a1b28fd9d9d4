"""The open jobs as a leader knows them: from workers' reports, checked against the store."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import TypeVar

from structlog.contextvars import bound_contextvars

from fidfleet.dispatch.background import THREADS, Background
from fidfleet.dispatch.store_check import Findings
from fidfleet.dispatch.view import JobView, unreadable_job
from fidfleet_storage.errors import FidfleetError, Missing, Unavailable, Unreadable
from fidfleet_storage.records.job import Event, Round
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.fleet.state import Report, Task

T = TypeVar("T")

log = logging.getLogger(__name__)

_LOOKS_AT_ONCE = THREADS - 8  # the other threads are for listing and writing
_LIST_SECONDS = 1.0  # between listings of the open jobs, for each `_JOBS_IN_A_SECOND` of them
_JOBS_IN_A_SECOND = 200
_RETRY_SECONDS = 1.0  # after the store has failed
_REREAD_SECONDS = 5.0  # between attempts to read an unreadable job
_RECHECK_SECONDS = 30.0  # the least time between two checks of one job
_RECHECK_REQUESTS = 20  # a second, for all jobs together
_LOAD_SECONDS = 1.0  # for looking up a new job's shards, before the first of them are sent
_START_SECONDS = 3.0  # for a new leader to read the jobs, so that it starts with the most urgent


class Backlog:
    """A view of each open round. No method waits for the store, which is read in the background.

    Attributes:
        rounds: The open rounds, or None until the store has been listed.
        views: Those of them that have been read.
        unreadable: For those that cannot be, a message that says why.
        outage: The store's last error, unless it has answered since.
        answered_at: The monotonic time at which the open rounds were last listed.
        has_changed: Set when a round comes or goes, for the caller to clear.
    """

    def __init__(self, job_log: JobLog, patience: float) -> None:
        """`patience` is the number of seconds after which a call to the store is made again."""
        self._log, self._patience, self._background = job_log, patience, Background()
        self.rounds: dict[Round, None] | None = None
        self.views: dict[Round, JobView] = {}
        self.unreadable: dict[Round, str] = {}
        self.outage: str | None = None
        self.answered_at = self._started_at = time.monotonic()
        self.has_changed = False
        self._calls: dict[Round, float] = {}  # when each round's unanswered call began
        self._next_look: dict[Round, float] = {}
        self._listing_since: float | None = None
        self._next_listing = self._next_recheck = self._retry_at = -math.inf

    @property
    def is_complete(self) -> bool:
        """Whether every open round has been read, or found to be unreadable."""
        known = len(self.views) + len(self.unreadable)
        return self.rounds is not None and known == len(self.rounds)

    @property
    def is_starting(self) -> bool:
        """Whether it is worth waiting for more of the jobs before any task is sent."""
        return not self.is_complete and time.monotonic() - self._started_at < _START_SECONDS

    def active(self) -> list[JobView]:
        """Return the views of the rounds that still need work."""
        return [view for view in self.views.values() if not view.is_over]

    def list_soon(self) -> None:
        """List the open rounds at the next `update`, because they have changed."""
        self._next_listing = -math.inf

    def add_reports(self, reports: Iterable[Report]) -> None:
        """Take in what workers have reported."""
        for report in reports:
            task = report.lease.task
            if (view := self.views.get(task.round)) is None:
                continue  # it is over, or will be read from the store
            view.add_events(report.events)
            if report.is_closed:  # the next listing confirms that, or else it is read again
                del self.views[task.round]
                self._next_look[task.round] = time.monotonic() + _RETRY_SECONDS
                self._calls.pop(task.round, None)
                self.list_soon()
            if report.is_stored and task.is_reduce:
                for each in self.views.values():
                    each.finished |= each.job.id == task.id and not each.unfinished
            elif report.is_stored:
                view.note_finished(report.lease)
                self._mark_stored(view, task)

    def log_event(self, round_: Round, event: Event) -> None:
        """Add an event that the dispatcher itself has seen to a round's view, and to the store."""
        self.views[round_].add_events([event])
        self._background.run(partial(self._log.append, round_, event), _ignore, self._note_outage)

    def update(self) -> None:
        """Take in the store's answers, and start the calls that are due."""
        self._background.deliver()
        now = time.monotonic()
        if not self.outage and now - self.answered_at > self._patience / 2:
            self.outage = f"{self._log.store.url} does not answer."
        if now < self._retry_at:
            return
        if now > (
            self._listing_since + self._patience if self._listing_since else self._next_listing
        ):
            self._listing_since, self._next_listing = now, math.inf
            self._background.run(
                self._log.open_rounds, partial(self._listed, now), self._not_listed
            )
        for each in [each for each, at in self._calls.items() if now - at > self._patience]:
            del self._calls[each]
            self._failed(each, Unavailable(f"{self._log.store.url} does not answer."))
        free = [each for each in self.rounds or () if each not in self._calls]
        for view in (self.views[each] for each in free if each in self.views):
            if view.is_over:
                self._call(
                    view.round, partial(self._close, view), partial(self._closed, view.round)
                )
        self._start_looks([each for each in free if each not in self._calls], now)

    def close(self) -> None:
        """Stop using the store."""
        self._background.close()

    def _mark_stored(self, source: JobView, task: Task) -> None:
        """Tell every job that waits for a shard, unless it needs further or more exact outputs."""
        shard, stored = task.id, set(source.work[task.id].outputs)
        may_be_tf32 = source.job.precision == "auto"
        for view in self.views.values():
            if may_be_tf32 and view.job.precision != "auto":
                continue
            if shard in view.unfinished and stored.issuperset(view.work[shard].outputs):
                if task.part:
                    view.note_part(shard, task.part)
                else:
                    view.mark_stored(shard)

    def _start_looks(self, free: list[Round], now: float) -> None:
        """Read new rounds first, then shards not yet looked up, and then check one job again."""
        due = [each for each in free if now >= self._next_look.get(each, 0)]
        due.sort(key=lambda each: self._next_look.get(each, 0))
        views = [self.views[each] for each in due if each in self.views]
        urgent = [each for each in due if each not in self.views]
        urgent += (view.round for view in views if not view.is_looked_up)
        threads = min(8, max(1, _LOOKS_AT_ONCE // max(1, len(urgent) + len(self._calls))))
        for each in islice(urgent, max(0, _LOOKS_AT_ONCE - len(self._calls))):
            if view := self.views.get(each):
                self._look(view, threads)
            else:
                self._call(each, partial(self._load, each, threads), self._loaded)
        if views and not urgent and now > self._next_recheck:
            view = next((each for each in views if not each.check.is_done), views[0])
            self._next_recheck = now + self._patience  # until its cost is known
            self._look(view, 1)

    def _look(self, view: JobView, threads: int) -> None:
        if view.check.is_done:
            view.check_again()
        before = view.check.requests

        def learn(findings: Findings) -> None:
            view.learn(findings)
            self._schedule(view)
            requests = view.check.requests - before
            self._next_recheck = time.monotonic() + requests / _RECHECK_REQUESTS

        self._call(view.round, partial(view.check.step, threads), learn)

    def _load(self, round_: Round, threads: int) -> JobView:
        view = JobView(self._log, round_)
        view.learn(view.check.step(threads, _LOAD_SECONDS))
        return view

    def _loaded(self, view: JobView) -> None:
        self.views[view.round], self.has_changed = view, True
        self.unreadable.pop(view.round, None)
        self._schedule(view)

    def _schedule(self, view: JobView) -> None:
        self._next_look[view.round] = time.monotonic() + (
            _RECHECK_SECONDS if view.check.is_done else 0
        )

    def _close(self, view: JobView) -> None:
        if view.ending and not self._log.ending(view.round):
            self._log.append(view.round, view.ending)
            with bound_contextvars(job=view.round.job, shard=view.ending.task):
                log.debug("%s", view.ending.message)
        self._log.close(view.round)

    def _closed(self, round_: Round, _: None) -> None:
        self._keep_only(each for each in self.rounds or () if each != round_)

    def _listed(self, asked_at: float, rounds: list[Round]) -> None:
        if asked_at != self._listing_since:
            return  # it took so long that it has been asked again
        self.answered_at, self._listing_since, self.outage = time.monotonic(), None, None
        pause = min(_LIST_SECONDS * max(1, len(rounds) / _JOBS_IN_A_SECOND), self._patience / 6)
        self._next_listing = min(self._next_listing, self.answered_at + pause)
        self._keep_only(rounds)

    def _not_listed(self, error: FidfleetError) -> None:
        self._listing_since, self._next_listing = None, -math.inf
        self._note_outage(error)

    def _keep_only(self, rounds: Iterable[Round]) -> None:
        kept = dict.fromkeys(rounds)
        self.has_changed |= kept != self.rounds
        for gone in (self.rounds or {}).keys() - kept.keys():
            for table in (self.views, self.unreadable, self._next_look, self._calls):
                table.pop(gone, None)
        self.rounds = kept

    def _call(self, round_: Round, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """Run `work` for a round, which has one call at a time. A late outcome is dropped."""
        began = self._calls[round_] = time.monotonic()

        def is_awaited() -> bool:
            return self._calls.get(round_) == began and bool(self._calls.pop(round_))

        self._background.run(
            work,
            lambda result: then(result) if is_awaited() else None,
            lambda error: self._failed(round_, error) if is_awaited() else None,
        )

    def _failed(self, round_: Round, error: FidfleetError) -> None:
        if isinstance(error, Missing | Unreadable):
            self.views.pop(round_, None)
        if isinstance(error, Missing):
            fail = partial(self._log.record, round_, "failed", f"{error} Submit the job again.")
            self._call(round_, fail, partial(self._closed, round_))
            return
        pause = _REREAD_SECONDS
        if isinstance(error, Unavailable) or round_ in self.views:
            pause = _RETRY_SECONDS
            self._note_outage(error)
        if view := self.views.get(round_):
            view.check_again()  # the step that failed has used up shards without any findings
        else:  # it stays open, for a newer dispatcher, a repair or the end of an outage
            if round_ not in self.unreadable and not isinstance(error, Unavailable):
                with bound_contextvars(job=round_.job):
                    log.warning("%s", unreadable_job(round_.job, error))
            self.unreadable[round_], self.has_changed = unreadable_job(round_.job, error), True
        self._next_look[round_] = time.monotonic() + pause

    def _note_outage(self, error: FidfleetError) -> None:
        self.outage, self._retry_at = str(error), time.monotonic() + _RETRY_SECONDS


def _ignore(result: object) -> None:
    """Stands for a step after a call that needs none."""
