"""A cache of the store's state for one round of a job. It can be rebuilt at any time."""

import time
from collections.abc import Mapping, Set
from itertools import islice

from fidfleet.dispatch.policy import JobState
from fidfleet_storage.errors import Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Event, Job, Round
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.shard_lookup import unfinished
from fidfleet_workers.fleet.state import Lease
from fidfleet_workers.generators.registry import model_id


class JobView:
    """Tracks which shards of a round (one submission of a job) are done, and the round's events.

    The constructor checks every shard. After that, a refresh costs a few requests to the store
    however large the job is. In the methods, `busy` holds the ids of the tasks that are running or
    queued at a worker.

    Attributes:
        pending: The number of images in each unfinished shard, by id.
        finished: Whether every shard and the result are stored.
        model: As in `JobState`.
    """

    def __init__(self, log: JobLog, round_: Round) -> None:
        self._log, self.round = log, round_
        self.job = documents.read(log.store, keys.job(round_.job), Job)
        self.submission = log.submission(round_)
        self.work, generator = self.job.work(), self.job.samples.generator
        self.model = model_id(generator) if generator else None
        self.total_images = sum(each.shard.count for each in self.work.values())
        self._tasks = frozenset({*self.work, round_.job})
        self._events = log.new_events(round_, {})  # read before the shards, to miss no damage
        self.pending = {s: self.work[s].shard.count for s in unfinished(log.store, self.work)}
        self.remaining_images = sum(self.pending.values())
        self._in_flight, self._refreshed_at = set[str](), time.monotonic()
        self.finished = self._is_finished()

    @property
    def ending(self) -> Event | None:
        """The event that failed or cancelled the round, if there is one."""
        return next((e for e in self._events.values() if e.kind in ("failed", "cancelled")), None)

    def mark_sent(self, task: str) -> None:
        """Record that a task was sent to a worker, so that a later refresh checks on it."""
        self._in_flight.add(task)

    def needs_refresh(self, busy: Set[str], max_age: float) -> bool:
        """Whether a task has left the fleet, finished or not, or `max_age` seconds have passed."""
        self._in_flight |= self._tasks & busy
        return not self._in_flight <= busy or time.monotonic() - self._refreshed_at > max_age

    def refresh(self, busy: Set[str]) -> None:
        """Update the view from the store.

        `busy` must have been read before this call, or a finished shard could be sent again.
        """
        events = self._log.new_events(self.round, self._events)
        damaged = {str(e.task) for e in events.values() if e.kind == "damaged"} & self.work.keys()
        self._check_shards(((self._in_flight - busy) & self.pending.keys()) | damaged)
        # Another dispatcher or job may have finished shards that this view never saw running, so
        # check from the front until one is really unfinished.
        while first := next((shard for shard in self.pending if shard not in busy), None):
            self._check_shards({first})
            if first in self.pending:
                break
        self.finished = self._is_finished()
        self._events |= events
        self._in_flight, self._refreshed_at = set(self._tasks & busy), time.monotonic()

    def state(self, horizon: int) -> JobState:
        """Return the job's state for the scheduling policy, with at most `horizon` tasks.

        Once no shard is pending, the only task is the reduce, which has the job's id.
        """
        tasks = tuple(islice(self.pending, horizon)) or (self.round.job,)
        events = tuple(sorted(self._events.values(), key=lambda event: event.time))
        left = self.remaining_images
        return JobState(self.round, self.submission, tasks, left, events, self.model)

    def images_done(self, leases: Mapping[str, Lease]) -> int:
        """Count the finished images, including those of running shards, which `leases` report."""
        running = sum(lease.images for task, lease in leases.items() if task in self.pending)
        return self.total_images - self.remaining_images + running

    def _is_finished(self) -> bool:
        return not self.pending and self._log.store.exists(keys.result(self.round.job))

    def _check_shards(self, shards: Set[str]) -> None:
        left = set(unfinished(self._log.store, {shard: self.work[shard] for shard in shards}))
        for shard in shards - left:
            self.remaining_images -= self.pending.pop(shard, 0)
        for shard in left - self.pending.keys():
            self.pending[shard] = self.work[shard].shard.count
            self.remaining_images += self.pending[shard]


def unreadable_job(job: str, error: Unreadable) -> str:
    """Return the message for an open job whose record cannot be read."""
    return f"Job {job} is waiting, and other jobs go on. {error}"
