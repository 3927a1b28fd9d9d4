"""Sums up the open jobs straight from the store, for when no dispatcher is doing so."""

from dataclasses import replace

from fidfleet.dispatch.summary import JobSummary, Overview, summarise
from fidfleet.dispatch.view import JobView, unreadable_job
from fidfleet_storage.errors import Missing, Unreadable
from fidfleet_storage.records.job import Round
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.fleet.state import Fleet

_REQUESTS = 24  # no further look starts once a reading has made this many
_REQUESTS_TO_LOAD = 2


class DirectReader:
    """Reads a few jobs at each call, and remembers them, so that a monitor comes to know all."""

    def __init__(self, log: JobLog) -> None:
        self._log = log
        self._views: dict[Round, JobView] = {}
        self._unreadable: dict[Round, str] = {}
        self._read_at: dict[Round, float] = {}

    def read(self, fleet: Fleet | None, now: float) -> tuple[Overview, dict[Round, JobSummary]]:
        """Return what `read_summary` would. Its time is that of the job read longest ago."""
        rounds, spent = self._log.open_rounds(), 0
        self._read_at = {each: self._read_at[each] for each in rounds if each in self._read_at}
        self._views = {each: self._views[each] for each in rounds if each in self._views}
        for each in sorted(rounds, key=lambda each: self._read_at.get(each, 0)):
            if spent >= _REQUESTS:
                break
            spent += self._read_one(each, _REQUESTS - spent)
            self._read_at[each] = now
        active = [view for view in self._views.values() if not view.is_over]
        overview, jobs = summarise(active, fleet, now)
        unread = (each for each in rounds if each not in self._views)
        jobs += (JobSummary(each, hindrance=self._unreadable.get(each)) for each in unread)
        oldest = min(self._read_at.values(), default=now)
        return replace(overview, time=oldest), {job.round: job for job in jobs}

    def _read_one(self, round_: Round, budget: int) -> int:
        """Learn more about one round, and return about how many requests that took."""
        view, spent = self._views.pop(round_, None), _REQUESTS_TO_LOAD
        self._unreadable.pop(round_, None)
        try:
            view = view or JobView(self._log, round_)
            if view.check.is_done:
                view.check_again()
            spent -= view.check.requests
            view.learn(view.check.step(threads=8))
            while not view.check.is_done and spent + view.check.requests < budget:
                view.learn(view.check.step(threads=8))
        except Missing:
            return _REQUESTS_TO_LOAD  # a dispatcher will close a job whose record is gone
        except Unreadable as error:
            self._unreadable[round_] = unreadable_job(round_.job, error)
            return _REQUESTS_TO_LOAD
        self._views[round_] = view
        return spent + view.check.requests
