"""A cache of what the store says about one round of a job. It can always be built again."""

from collections.abc import Mapping, Set
from itertools import islice

from fidfleet.dispatch.policy import JobState
from fidfleet_storage.errors import Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Event, Job, Round
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.outputs import unfinished
from fidfleet_workers.fleet.state import Lease


class JobView:
    """After the first look at every shard, each costs a few requests however large the job is."""

    def __init__(self, log: JobLog, of: Round) -> None:
        self._log, self.round = log, of
        self.job = documents.read(log.store, keys.job(of.job), Job)
        self.submission = log.submission(of)
        self.work = self.job.work()
        self.total_images = sum(each.shard.count for each in self.work.values())
        self._tasks = frozenset({*self.work, of.job})
        self._events = log.new_events(of, {})  # before the shards, so that no damage is missed
        self.pending = {s: self.work[s].shard.count for s in unfinished(log.store, self.work)}
        self.remaining_images = sum(self.pending.values())
        self._in_flight = set[str]()
        self.finished = self._is_finished()

    @property
    def ending(self) -> Event | None:
        return next((e for e in self._events.values() if e.kind in ("failed", "cancelled")), None)

    def sent(self, task: str) -> None:
        self._in_flight.add(task)

    def has_news(self, busy: Set[str]) -> bool:
        """Whether a task has left the fleet, finished or not, since the last refresh."""
        self._in_flight |= self._tasks & busy
        return not self._in_flight <= busy

    def refresh(self, busy: Set[str]) -> None:
        """`busy` must have been read before this call, or a finished shard could be sent again."""
        events = self._log.new_events(self.round, self._events)
        damaged = {str(e.task) for e in events.values() if e.kind == "damaged"} & self.work.keys()
        self._probe(((self._in_flight - busy) & self.pending.keys()) | damaged)
        # Shards may also have come and gone unseen, under another dispatcher or another job.
        while first := next((shard for shard in self.pending if shard not in busy), None):
            self._probe({first})
            if first in self.pending:
                break
        self.finished = self._is_finished()
        self._events |= events
        self._in_flight = set(self._tasks & busy)

    def state(self, horizon: int) -> JobState:
        """With no more than `horizon` of the pending tasks."""
        tasks = tuple(islice(self.pending, horizon)) or (self.round.job,)
        events = tuple(sorted(self._events.values(), key=lambda event: event.time))
        return JobState(self.round, self.submission, tasks, self.remaining_images, events)

    def images_done(self, leases: Mapping[str, Lease]) -> int:
        running = sum(lease.images for task, lease in leases.items() if task in self.pending)
        return self.total_images - self.remaining_images + running

    def _is_finished(self) -> bool:
        return not self.pending and self._log.store.exists(keys.result(self.round.job))

    def _probe(self, shards: Set[str]) -> None:
        left = set(unfinished(self._log.store, {shard: self.work[shard] for shard in shards}))
        for shard in shards - left:
            self.remaining_images -= self.pending.pop(shard, 0)
        for shard in left - self.pending.keys():
            self.pending[shard] = self.work[shard].shard.count
            self.remaining_images += self.pending[shard]


def unreadable_job(job: str, error: Unreadable) -> str:
    return f"Job {job} is waiting, and other jobs go on. {error}"
