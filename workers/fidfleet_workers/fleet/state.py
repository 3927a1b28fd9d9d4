"""What a fleet is doing at one moment. It lives in Redis, and losing it loses nothing."""

from dataclasses import dataclass, field
from functools import cached_property

from fidfleet_storage.records.job import Round


@dataclass(frozen=True)
class Task:
    """A shard to compute, or with the job's own id, its reduce."""

    round: Round
    id: str

    @property
    def is_reduce(self) -> bool:
        return self.id == self.round.job


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's statement that it is taking tasks."""

    name: str
    queues: tuple[str, ...]
    device: str
    format: int
    version: str


@dataclass(frozen=True)
class Lease:
    """A worker's claim on a task, and how far it has come."""

    task: Task
    worker: str
    seconds: float = 0  # since it was taken
    preparing: bool = False  # a death now is the machine's fault, and not the task's
    storing: bool = False  # it is computed, and its worker has gone on to the next
    images: int = 0
    memory: int | None = None  # bytes in use on the device
    trouble: str | None = None


@dataclass(frozen=True)
class Worker:
    presence: WorkerInfo
    inbox: tuple[Task, ...] = ()
    running: Lease | None = None
    last: Lease | None = None  # as its latest shard ended

    @property
    def name(self) -> str:
        return self.presence.name

    @property
    def tasks(self) -> tuple[Task, ...]:
        """In the order that it will do them."""
        return (self.running.task, *self.inbox) if self.running else self.inbox


@dataclass(frozen=True)
class Fleet:
    workers: tuple[Worker, ...] = ()
    leases: dict[str, Lease] = field(default_factory=dict)  # by task id
    abandoned_inboxes: tuple[str, ...] = ()  # of workers that have gone

    @cached_property
    def busy(self) -> frozenset[str]:
        """The ids of the tasks that are running, or waiting at a live worker."""
        return frozenset({*self.leases, *(t.id for worker in self.workers for t in worker.inbox)})


DURATION_BUCKETS = (1, 2, 5, 10, 30, 60, 120, 300, 900, 3600)  # seconds


@dataclass(frozen=True)
class Totals:
    """Counted since Redis was last empty."""

    images: int
    seconds: float
    shards: tuple[int, ...]  # in each duration bucket, and then beyond the last
    since_dispatch: float | None  # seconds since a dispatcher last finished a round
