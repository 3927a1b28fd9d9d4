"""A job, its submissions to a fleet, and what happened to them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fidfleet_storage.records.objects import Kept
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet, Output, Shard


@dataclass(frozen=True)
class ShardWork:
    """One shard, with the outputs that a job needs of it."""

    images: ImageSet
    shard: Shard
    outputs: tuple[Output, ...]


@dataclass(frozen=True)
class Job:
    id: str
    protocols: tuple[PinnedProtocol, ...]
    metrics: tuple[str, ...]
    samples: ImageSet
    reference: ImageSet
    sample_outputs: tuple[Output, ...]
    reference_outputs: tuple[Output, ...]
    exhibits: bool = False  # whether the reduce also draws and stores the report's pictures
    revisions: dict[str, int] | None = None  # by name, of the metrics that are past revision 1

    def work(self) -> dict[str, ShardWork]:
        """What must be computed, by shard id, in the order to do it.

        The reference comes first because other jobs wait for it too. An id that occurs twice
        is computed once, though the reducer counts it twice.
        """
        work: dict[str, ShardWork] = {}
        sides = (self.reference, self.reference_outputs), (self.samples, self.sample_outputs)
        for images, outputs in sides:
            for shard in images.shards if outputs else ():
                earlier = work[shard.id].outputs if shard.id in work else ()
                work[shard.id] = ShardWork(images, shard, tuple(dict.fromkeys(earlier + outputs)))
        return work

    def keeps(self) -> Iterator[Kept]:
        """Both sets, and the network weights that were uploaded for it."""
        yield from [*self.samples.keeps(), *self.reference.keeps()]
        yield from (("upload", protocol.weights_sha256) for protocol in self.protocols)

    def describe_task(self, task: str) -> str:
        """Name a task in a message. `task` is a shard's id, or the job's own for the reduce."""
        if (work := self.work().get(task)) is None:
            return "The reduce"
        first, last = work.shard.start, work.shard.start + work.shard.count - 1
        return f"The shard with images {first} to {last} of {work.images.label}"


@dataclass(frozen=True)
class Round:
    """Names one submission of a job. A retry is a new round, with a clean log."""

    job: str
    number: int


@dataclass(frozen=True)
class Submission:
    """How one round is to be run."""

    time: float
    queue: str
    priority: int
    time_limit: float
    batch_size: int | None
    reused: int  # shards that were already done


EventKind = Literal[
    "failed",  # ends the round
    "cancelled",  # ends the round
    "crashed",  # the task's process died or ran out of time: one attempt
    "lost",  # a whole worker vanished under the task: counts toward a far higher cap
    "refused",  # this worker cannot do the job: no attempt
    "damaged",  # the reducer found a shard's output bad or missing
]


@dataclass(frozen=True)
class Event:
    kind: EventKind
    time: float
    message: str
    task: str | None = None  # a shard's id, or the id of the job for its reduce
    worker: str | None = None


@dataclass(frozen=True)
class Failure:
    """An event, listed by its day as well, so that operators can find the recent ones."""

    job: str
    event: Event


@dataclass(frozen=True)
class GcHold:
    """Keeps gc away from what a running command needs."""

    job: Job | None  # None while inputs are being uploaded
