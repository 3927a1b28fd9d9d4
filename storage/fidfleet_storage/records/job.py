"""A job, its submissions to a fleet, and what happened to them."""

from dataclasses import dataclass
from typing import Literal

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
