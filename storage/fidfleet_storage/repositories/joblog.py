"""The state of jobs on a fleet, kept as a log of write-once objects."""

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Damaged, Missing, Unreadable, redact
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.job import Event, EventKind, Failure, Job, Round, Submission

_ENDING = "ending.json"


def _day(moment: float) -> str:
    return time.strftime("%Y%m%d", time.gmtime(moment))


@dataclass(frozen=True)
class JobLog:
    """Opens and closes the rounds of jobs in a store, and logs their events.

    A round is one submission of a job. It is open for as long as workers should work on it.
    """

    store: Store

    def store_id(self) -> str:
        """Return the store's random id, by which its workers and dispatchers find each other."""
        while (found := documents.find(self.store, keys.STORE_ID, str)) is None:
            documents.write(self.store, keys.STORE_ID, uuid.uuid4().hex[:12])
        return found

    def record_job(self, job: Job) -> None:
        """Store a job's own record, replacing a damaged copy of it."""
        documents.write_or_restore(self.store, keys.job(job.id), job)

    def record_local_failure(self, job: str, message: str) -> None:
        """Store why a job failed in one process, in place of any earlier failure."""
        self.clear_local_failure(job)
        event = Event("failed", time.time(), redact(message))
        documents.write(self.store, keys.local_failure(job), event)

    def clear_local_failure(self, job: str) -> None:
        """Forget that a job failed in one process, because it is being run again."""
        self.store.delete(keys.local_failure(job))

    def local_failure(self, job: str) -> Event | None:
        """Return the failure of a job's last run, if that was in one process and failed."""
        return documents.find(self.store, keys.local_failure(job), Event)

    def open_rounds(self, job: str | None = None) -> list[Round]:
        """Return the open rounds of one job, or of all, in order."""
        markers = list_keys(self.store, f"{keys.OPEN}{job}." if job else keys.OPEN)
        names = (key.removeprefix(keys.OPEN).split(".") for key in markers)
        return [Round(job, int(number)) for job, number in names]

    def latest_round(self, job: str) -> Round | None:
        """Return a job's last open round, or else its last one. None if it was never submitted."""
        number = self._last_number(job)
        return (self.open_rounds(job) or [Round(job, number)])[-1] if number else None

    def own_round(self, job: str, user: str) -> Round | None:
        """Return a user's last open round of a job, or else their last one, if they have any."""
        numbers = range(self._last_number(job), 0, -1)
        rounds = *reversed(self.open_rounds(job)), *(Round(job, number) for number in numbers)
        return next((each for each in rounds if self.owner(each) in (None, user)), None)

    def owner(self, round_: Round) -> str | None:
        """Return who submitted a round, or None if that is not known, and so anyone may have."""
        with suppress(Missing, Unreadable):
            return self.submission(round_).owner
        return None

    def submission(self, round_: Round) -> Submission:
        """Return the settings that a round was submitted with."""
        return documents.read(self.store, keys.submission(round_), Submission)

    def open(self, job: str, submission: Submission) -> Round:
        """Open a round of a job. Those of other users, queues or priorities stay open.

        An open round of the same request is joined, or replaced if it has failures or differs.
        """
        for each in self.open_rounds(job):
            try:
                earlier = self.submission(each)
            except (Missing, Damaged):
                return self.reopen(each, submission)
            except Unreadable:
                continue
            if earlier.is_like(submission):
                is_same = (
                    replace(earlier, time=submission.time, reused=submission.reused) == submission
                )
                if is_same and not list_keys(self.store, keys.events(each)):
                    return each
                return self.reopen(each, submission)
        return self._start(job, submission)

    def reopen(self, earlier: Round, submission: Submission) -> Round:
        """Start a new round in place of an `earlier` one, which is closed."""
        following = self._start(earlier.job, submission)
        self.close(earlier)
        return following

    def is_open(self, round_: Round) -> bool:
        """Return whether a round is open."""
        return self.store.exists(keys.marker(round_))

    def has_open_round(self, job: str) -> bool:
        """Return whether any round of a job is open."""
        return bool(self.open_rounds(job))

    def close(self, round_: Round) -> None:
        """Close a round, if it is open."""
        self.store.delete(keys.marker(round_))

    def record(self, round_: Round, kind: EventKind, message: str) -> None:
        """Log an event of a whole round, at this machine's time."""
        self.append(round_, Event(kind, time.time(), redact(message)))

    def append(self, round_: Round, event: Event) -> None:
        """Log an event of a round.

        A "failed" or "cancelled" event closes the round, and only the first such is its `ending`.
        """
        name = _ENDING if event.ends_round else f"{uuid.uuid4().hex}.json"
        documents.write(self.store, keys.events(round_) + name, event)
        if event.kind != "cancelled":
            name = f"{_day(event.time)}/{event.time:.6f}-{uuid.uuid4().hex[:6]}.{event.kind}"
            documents.write(self.store, keys.FAILURES + name, Failure(round_.job, event))
        if event.ends_round:
            self.close(round_)

    def recent_failures(self, now: float) -> list[str]:
        """Return the keys of yesterday's and today's `Failure` records, oldest first.

        Each key ends in the event's kind.
        """
        days = _day(now - 86_400), _day(now)
        return [key for day in days for key in list_keys(self.store, f"{keys.FAILURES}{day}/")]

    def ending(self, round_: Round) -> Event | None:
        """Return the failure or cancellation that ended a round, if there was one."""
        return documents.find(self.store, keys.events(round_) + _ENDING, Event)

    def _last_number(self, job: str) -> int:
        names = list_keys(self.store, keys.submissions(job))
        return int(names[-1].rpartition("/")[2].partition(".")[0]) if names else 0

    def _start(self, job: str, submission: Submission) -> Round:
        """Open the next round. Callers that race share it only if they ask for the same."""
        round_ = Round(job, self._last_number(job) + 1)
        while not documents.write(self.store, keys.submission(round_), submission):
            if self.submission(round_).is_like(submission):
                break
            round_ = Round(job, round_.number + 1)
        documents.write(self.store, keys.marker(round_), round_)
        return round_
