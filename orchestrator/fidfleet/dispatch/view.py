"""What a dispatcher knows of one round of a job. It can be rebuilt from the store at any time."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import pairwise

from fidfleet.dispatch import policy
from fidfleet.dispatch.store_check import Findings, StoreCheck
from fidfleet_storage.errors import FidfleetError
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Event, Job, Round, ShardWork
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.shard_parts import gaps, without_overlaps
from fidfleet_workers.fleet.state import Lease, Task
from fidfleet_workers.generators.registry import kind_of, model_id

_TIMINGS_KEPT = 15
_FEWEST_IN_A_PART = 50  # images
_SHORTEST_PART_SECONDS = 0.5  # any shorter, and joining the parts costs more than they save


class JobView:
    """Tracks which shards of a round (one submission of a job) are done, and the round's events.

    Workers' reports keep it up to date. Only the constructor and `check` use the store.

    Attributes:
        unfinished: The number of images in each shard that is not known to be done, by id.
        images_left: Their sum for each of the job's sets, by the set's id.
        finished: Whether every shard and the result are stored.
        check: The current pass over the store. Give what its steps find to `learn`.
        ending: The event that ends the round, if one does. It may not be stored yet.
        model: As in `JobState`.
    """

    def __init__(self, log: JobLog, round_: Round) -> None:
        self._log, self.round = log, round_
        self.job = documents.read(log.store, keys.job(round_.job), Job)
        self.submission = log.submission(round_)
        self.work, generator = self.job.work(), self.job.samples.generator
        self.model = model_id(generator) if generator else None
        self.unfinished, self.images_left = dict[str, int](), Counter[str]()
        for shard in self.work:
            self._add_unfinished(shard)
        self.total_images = self.images_left.total()
        self.finished = False
        self.ending: Event | None = None
        self._missing: dict[str, None] = {}  # those of `unfinished` that have been looked up
        self._events: dict[Event, None] = {}
        self._event_keys: frozenset[str] = frozenset()
        self._timings = defaultdict[str, deque[float]](lambda: deque(maxlen=_TIMINGS_KEPT))
        self._parts: dict[str, set[tuple[int, int]]] = {}  # the stored ones of each shard
        self._state: policy.JobState | None = None
        self._crashed: set[str] = set()  # shards, whether whole or in a part
        self.check_again()

    @property
    def is_looked_up(self) -> bool:
        """Whether each shard has been looked up at least once."""
        return len(self._missing) == len(self.unfinished)

    @property
    def is_over(self) -> bool:
        """Whether the round needs no more work, because it has finished or ended."""
        return self.finished or self.ending is not None

    def check_again(self) -> None:
        """Start a new `check`, of the new events and the unfinished shards."""
        work = {shard: self.work[shard] for shard in self.unfinished}
        self.check = StoreCheck(self._log, self.round, self._event_keys, work)

    def learn(self, findings: Findings) -> None:
        """Take in what a step of `check` has found."""
        was_looked_up = self.is_looked_up
        self._event_keys |= findings.events.keys()
        self.add_events(findings.events.values())
        for shard, stored_at in findings.shards.items():
            if stored_at is not None:
                self.mark_stored(shard)
            elif shard in self.unfinished:
                self._missing[shard] = None
        if self.is_looked_up and not was_looked_up:  # they were looked up in the order of their ids
            self._missing, self._state = dict.fromkeys(self.unfinished), None
        self.finished |= findings.has_result and not self.unfinished

    def add_events(self, events: Iterable[Event]) -> None:
        """Take in events, from a report or the store. Those that are known change nothing."""
        if not (new := [event for event in events if event not in self._events]):
            return
        self._events, self._state = self._events | dict.fromkeys(new), None
        for event in new:
            if event.kind == "damaged" and event.task in self.work:
                self._add_unfinished(event.task)
                self._missing[event.task] = None
            elif event.kind == "crashed":
                self._crashed.add(str(event.task).partition("/")[0])
        stored = next((event for event in new if event.ends_round), None)
        self.ending = self.ending or stored or policy.failure(self.job, self.state.events)

    def mark_stored(self, shard: str) -> None:
        """Record that all the outputs that this job needs of a shard are stored."""
        if shard in self.unfinished:
            self.images_left[self.work[shard].images.id] -= self.unfinished.pop(shard)
            self._missing.pop(shard, None)
            self._parts.pop(shard, None)
            self._state = None

    def note_part(self, shard: str, part: tuple[int, int]) -> None:
        """Record that some rows of a shard are stored."""
        if shard in self.unfinished:
            self._parts.setdefault(shard, set()).add(part)

    def note_finished(self, lease: Lease) -> None:
        """Learn from one of this round's tasks how long the others should take."""
        task = lease.task
        if lease.images == self.images_in(task):  # and not a join of parts, or a shard found done
            self._timings[self.work[task.id].images.id].append(lease.seconds / lease.images)

    def images_in(self, task: Task) -> int:
        """Return the number of images in one of this round's shards or parts."""
        return len(range(*task.part)) if task.part else self.work[task.id].shard.count

    def usual_seconds(self, task: Task) -> float | None:
        """Return how long a task's like have taken, if any has finished. None for the reduce."""
        timings = None if task.is_reduce else self._timings[self.work[task.id].images.id]
        return statistics.median(timings) * self.images_in(task) if timings else None

    def cut(self, shard: str, most: int) -> list[tuple[int, int]]:
        """Cut the longest missing run of a shard's rows into up to `most` parts, and return them.

        Returns nothing if one worker had better do all that is left, and join the parts.
        """
        if shard not in self.work or shard in self._crashed or not self.is_looked_up:
            return []
        rows = max(self._gaps(shard), key=len, default=range(0))
        starts = rows[:: self._batch_size(self.work[shard])]
        most = min(most, len(starts), len(rows) // _FEWEST_IN_A_PART)
        if usual := self.usual_seconds(Task(self.round, shard, part=(rows.start, rows.stop))):
            most = min(most, int(usual / _SHORTEST_PART_SECONDS))
        if most < 2:
            return []
        return list(pairwise([*(starts[len(starts) * i // most] for i in range(most)), rows.stop]))

    def wants(self, task: str) -> bool:
        """Return whether this round still needs a shard or the reduce, by its id."""
        return not self.is_over and (task in self.unfinished or task == self.round.job)

    @property
    def remaining(self) -> int:
        """The number of images in the unfinished shards."""
        return self.images_left.total()

    @property
    def state(self) -> policy.JobState:
        """The job's state for the scheduling policy.

        Once no shard is unfinished, the only task is the reduce, which has the job's id.
        """
        if self._state is None:
            tasks = self._missing.keys() if self.unfinished else (self.round.job,)
            events = tuple(sorted(self._events, key=lambda event: event.time))
            self._state = policy.JobState(
                self.round, self.submission, tasks, self.remaining, events, self.model, self.cut
            )
        return self._state

    def images_to_do(self, running: Mapping[str, int]) -> dict[str, int]:
        """Return `images_left`, less what has been done of the shards that are `running`."""
        left, (few, many) = Counter(self.images_left), sorted([running, self.unfinished], key=len)
        for shard in {*(shard for shard in few if shard in many), *self._parts}:
            done = running.get(shard, 0) + self.unfinished[shard] - sum(map(len, self._gaps(shard)))
            left[self.work[shard].images.id] -= min(done, self.unfinished[shard])
        return dict(left)

    def _gaps(self, shard: str) -> list[range]:
        """The runs of a shard's rows that no stored part is known to hold."""
        return gaps(without_overlaps(self._parts.get(shard, ())), self.work[shard].shard.count)

    def _add_unfinished(self, shard: str) -> None:
        if shard not in self.unfinished:
            self.unfinished[shard] = self.work[shard].shard.count
            self.images_left[self.work[shard].images.id] += self.unfinished[shard]

    def _batch_size(self, work: ShardWork) -> int:
        """Parts start where the whole shard's batches would, so that they give the same samples."""
        generator = work.images.generator
        return self.submission.batch_size or (
            kind_of(generator.name).batch_size if generator else 1
        )


def unreadable_job(job: str, error: FidfleetError) -> str:
    """Return the message for an open job whose record cannot be read."""
    return f"Job {job} is waiting, and other jobs go on. {error}"
