"""What a fleet is doing at one moment. It lives in Redis, and losing it loses nothing."""

from dataclasses import dataclass, field
from functools import cached_property

from fidfleet_storage.records.job import Round


@dataclass(frozen=True)
class Task:
    """A shard to compute, or the reduce of a job.

    Attributes:
        id: The shard's id, or the job's own id for the reduce.
        model: Identifies the generator that a shard's job loads, if it has one.
    """

    round: Round
    id: str
    model: str | None = field(default=None, compare=False)

    @property
    def is_reduce(self) -> bool:
        """Whether this is a job's reduce, and not a shard."""
        return self.id == self.round.job


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's heartbeat, which says that it is taking tasks.

    Attributes:
        queues: The queues whose jobs it accepts.
        format: The version of stored objects and messages that it understands.
        version: Its release of fidfleet.
    """

    name: str
    queues: tuple[str, ...]
    device: str
    format: int
    version: str


@dataclass(frozen=True)
class Lease:
    """A worker's claim on a task, and its progress.

    Attributes:
        seconds: The time since the lease was taken.
        preparing: Whether the worker is loading networks or waiting for an earlier upload. A crash
            then is blamed on the machine, and costs the task no attempt.
        storing: Whether the shard is being uploaded, while its worker goes on to the next task.
        images: The number of images done so far.
        memory: The bytes in use on the device.
        waiting_reason: The outage that the task is waiting out.
        crash: The error that the child is about to exit with, for its parent to record.
    """

    task: Task
    worker: str
    seconds: float = 0
    preparing: bool = False
    storing: bool = False
    images: int = 0
    memory: int | None = None
    waiting_reason: str | None = None
    crash: str | None = None


@dataclass(frozen=True)
class Worker:
    """A live worker and its tasks.

    Attributes:
        info: Its latest heartbeat.
        inbox: The tasks that are waiting in its queue.
        running: The lease of the task that it is computing.
        last: The final state of the lease of the last shard that it finished.
    """

    info: WorkerInfo
    inbox: tuple[Task, ...] = ()
    running: Lease | None = None
    last: Lease | None = None

    @property
    def name(self) -> str:
        """The worker's name."""
        return self.info.name

    @property
    def tasks(self) -> tuple[Task, ...]:
        """Its running and waiting tasks, in the order that it will do them."""
        return (self.running.task, *self.inbox) if self.running else self.inbox

    @property
    def model(self) -> str | None:
        """The `Task.model` that it will have loaded once its tasks are done."""
        tasks = (self.last.task, *self.tasks) if self.last else self.tasks
        return next((task.model for task in reversed(tasks) if task.model), None)


@dataclass(frozen=True)
class Fleet:
    """A snapshot of the live workers and their tasks.

    Attributes:
        leases: By task id, the leases that have not expired.
        abandoned_inboxes: The names of workers that have gone and left a queue behind.
    """

    workers: tuple[Worker, ...] = ()
    leases: dict[str, Lease] = field(default_factory=dict)
    abandoned_inboxes: tuple[str, ...] = ()

    @cached_property
    def busy(self) -> frozenset[str]:
        """The ids of the tasks that are running, or waiting at a live worker."""
        return frozenset({*self.leases, *(t.id for worker in self.workers for t in worker.inbox)})


DURATION_BUCKETS = (1, 2, 5, 10, 30, 60, 120, 300, 900, 3600)  # seconds


@dataclass(frozen=True)
class Totals:
    """The fleet's counters, since Redis was last empty.

    Attributes:
        images: The number of images in finished shards.
        seconds: The total duration of those shards.
        shards: The number of shards in each of `DURATION_BUCKETS`, and then beyond the last.
        since_dispatch: The seconds since a dispatcher last finished a cycle.
    """

    images: int
    seconds: float
    shards: tuple[int, ...]
    since_dispatch: float | None
