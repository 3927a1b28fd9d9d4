"""A job, its submissions to a fleet, and what happened to them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fidfleet_storage.records.objects import Kept
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet, Output, Shard


@dataclass(frozen=True)
class ShardWork:
    """One shard, with the outputs that a job needs of it.

    Attributes:
        precision: The job's. With "auto", stored features may be exact or from TF32.
        whole: If `shard` is only a part of one of the set's shards, that shard.
    """

    images: ImageSet
    shard: Shard
    outputs: tuple[Output, ...]
    precision: str = "float32"
    whole: Shard | None = None


@dataclass(frozen=True)
class Job:
    """A planned comparison of two image sets.

    Attributes:
        id: A hash of everything that determines the result.
        protocols: The ways of extracting features. The first gives the main score.
        metrics: The names of the metrics to compute.
        samples: The set that is scored.
        reference: The set that it is compared with.
        sample_outputs: What each shard of the samples must produce.
        reference_outputs: What each shard of the reference must produce.
        exhibits: The stored name of `is_for_board`.
        revisions: By name, the revision of each metric that is past revision 1.
        forecast: The number of samples whose FID is predicted, if any.
    """

    id: str
    protocols: tuple[PinnedProtocol, ...]
    metrics: tuple[str, ...]
    samples: ImageSet
    reference: ImageSet
    sample_outputs: tuple[Output, ...]
    reference_outputs: tuple[Output, ...]
    exhibits: bool = False
    revisions: dict[str, int] | None = None
    forecast: int | None = None

    @property
    def is_for_board(self) -> bool:
        """Whether it scores a board's entry.

        If so, the reduce also stores the report's images. And the reference is not checked for
        faults, because an entry must not be refused for what the board chose.
        """
        return self.exhibits

    @property
    def precision(self) -> str:
        """The precision that was asked for, which all its protocols share."""
        return self.protocols[0].precision

    def work(self) -> dict[str, ShardWork]:
        """Return what must be computed, by shard id, in the order to do it.

        The reference comes first because other jobs wait for it too. An id that occurs twice
        is computed once, though the reducer counts it twice.
        """
        work: dict[str, ShardWork] = {}
        sides = (self.reference, self.reference_outputs), (self.samples, self.sample_outputs)
        for images, outputs in sides:
            for shard in images.shards if outputs else ():
                earlier = work[shard.id].outputs if shard.id in work else ()
                wanted = tuple(dict.fromkeys(earlier + outputs))
                work[shard.id] = ShardWork(images, shard, wanted, self.precision)
        return work

    def keeps(self) -> Iterator[Kept]:
        """List what gc must keep: both sets, and any uploaded network weights."""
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
    """Identifies one submission of a job. A retry is a new round, with an empty event log.

    Several rounds of a job may be open at once, and they share its shards.
    """

    job: str
    number: int


@dataclass(frozen=True)
class Submission:
    """How one round is to be run.

    Attributes:
        time: When it was submitted, in seconds since the epoch.
        queue: The queue whose workers may run it.
        priority: Jobs with a higher one go first.
        time_limit: The seconds after which a task is killed.
        batch_size: For the generator and the networks. None gives each its own default.
        reused: The number of shards that were known to be done already.
        owner: The name of the user who submitted it. None before release 0.5.0.
    """

    time: float
    queue: str
    priority: int
    time_limit: float
    batch_size: int | None
    reused: int
    owner: str | None = None

    def is_like(self, other: "Submission") -> bool:
        """Return whether the same user asked for the same queue and priority."""
        return (self.owner, self.queue, self.priority) == (other.owner, other.queue, other.priority)


State = Literal["running", "done", "superseded", "failed", "cancelled", "local"]
"""Where a job stands. "local" means that it was started without a fleet and has not finished, and
"superseded" that its result is known to be wrong.
"""

ListedState = Literal[State, "unreadable"]
"""In a list, a job whose records cannot be read has a state too."""

EventKind = Literal[
    "failed",  # ends the round
    "cancelled",  # ends the round
    "crashed",  # the task's process died or timed out; counts as one attempt
    "lost",  # the worker vanished during the task; has a far higher retry limit
    "refused",  # this worker cannot do the job; does not count as an attempt
    "damaged",  # the reducer found a shard's output bad or missing
]


@dataclass(frozen=True)
class Event:
    """A failure or a cancellation during a round.

    Attributes:
        task: A shard's id, or the job's own id for its reduce.
    """

    kind: EventKind
    time: float
    message: str
    task: str | None = None
    worker: str | None = None

    @property
    def ends_round(self) -> bool:
        """Whether no more work is done for the round after this."""
        return self.kind in ("failed", "cancelled")


@dataclass(frozen=True)
class Failure:
    """A copy of an event that is filed by day, so that operators can find the recent ones."""

    job: str
    event: Event


@dataclass(frozen=True)
class GcHold:
    """Keeps garbage collection from deleting what a running command needs.

    Attributes:
        job: The job to protect. None while its inputs are being uploaded.
    """

    job: Job | None
