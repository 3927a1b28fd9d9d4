"""What a fleet is doing at one moment. It lives in Redis, and losing it loses nothing."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from fidfleet_storage.formats import keys
from fidfleet_storage.records.job import Event, Round

HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True)
class Task:
    """A shard to compute, a part of one, or the reduce of a job.

    Attributes:
        id: The shard's id, or the job's own id for the reduce.
        model: Identifies the generator that a shard's job loads, if it has one.
        part: The start and stop of the shard's rows to compute. None means all of them.
    """

    round: Round
    id: str
    model: str | None = field(default=None, compare=False)
    part: tuple[int, int] | None = None

    @property
    def is_reduce(self) -> bool:
        """Whether this is a job's reduce, and not a shard."""
        return self.id == self.round.job

    @property
    def name(self) -> str:
        """What events call it. A part has its own, so that its crash is no attempt at the shard."""
        return keys.part_id(self.id, range(*self.part)) if self.part else self.id


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's heartbeat, which says that it is alive.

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


TroubleKind = Literal[
    "device",  # its device cannot compute
    "store",  # the store refuses it, or does not answer
    "stalled",  # its task has stopped making progress
    "messages",  # it does not take the tasks that are sent to it
]


@dataclass(frozen=True)
class Trouble:
    """Why a worker is set aside. It is then sent nothing, and its tasks go to other workers too."""

    kind: TroubleKind
    message: str


@dataclass(frozen=True)
class Lease:
    """A worker's claim on a task, and its progress.

    Attributes:
        seconds: The time since the lease was taken.
        quiet_seconds: The time since the task last showed any progress.
        preparing: Whether the worker is loading networks or waiting for an earlier upload. A crash
            then is blamed on the machine, and costs the task no attempt.
        storing: Whether the shard is being uploaded, while its worker goes on to the next task.
        revoked: Whether the worker has been told that the task is no longer wanted from it.
        stalled: Whether the child is about to exit, because a revoked task will not stop.
        images: The number of images done so far.
        memory: The bytes in use on the device.
        waiting_reason: The outage that the task is waiting out.
        crash: The error that the child is about to exit with, for its parent to record.
    """

    task: Task
    worker: str
    seconds: float = 0
    quiet_seconds: float = 0
    preparing: bool = False
    storing: bool = False
    revoked: bool = False
    stalled: bool = False
    images: int = 0
    memory: int | None = None
    waiting_reason: str | None = None
    crash: str | None = None


@dataclass(frozen=True)
class Report:
    """Tells the dispatcher how a task ended, so that it need not ask the store.

    Attributes:
        lease: The final state of the task's lease.
        is_stored: Whether all that the task was to make is now in the store.
        events: What went wrong. The worker logs the same in the store, if it can.
        is_closed: Whether the worker found the task's round closed.
    """

    lease: Lease
    is_stored: bool = False
    events: tuple[Event, ...] = ()
    is_closed: bool = False


@dataclass(frozen=True)
class Worker:
    """A live worker and its tasks.

    Attributes:
        info: Its latest heartbeat.
        inbox: The tasks that are waiting in its queue.
        running: The lease of the task that it is computing.
        last: The final state of the last lease under which it computed images.
        trouble: Why it is set aside, if it is.
    """

    info: WorkerInfo
    inbox: tuple[Task, ...] = ()
    running: Lease | None = None
    last: Lease | None = None
    trouble: Trouble | None = None

    @property
    def name(self) -> str:
        """The worker's name."""
        return self.info.name

    @cached_property
    def tasks(self) -> tuple[Task, ...]:
        """Its running and waiting tasks, in the order that it will do them."""
        return (self.running.task, *self.inbox) if self.running else self.inbox

    @property
    def measured(self) -> Lease | None:
        """The lease of its running task once that has done some images, or else its last."""
        return self.running if self.running and self.running.images else self.last

    @property
    def images_per_second(self) -> float | None:
        """Its rate, by `measured`."""
        lease = self.measured
        return lease.images / lease.seconds if lease and lease.seconds else None

    @cached_property
    def model(self) -> str | None:
        """The `Task.model` that it will have loaded once its tasks are done."""
        tasks = (self.last.task, *self.tasks) if self.last else self.tasks
        return next((task.model for task in reversed(tasks) if task.model), None)


@dataclass(frozen=True)
class Fleet:
    """A snapshot of the live workers and their tasks.

    Attributes:
        leases: Those that have not expired. Several may be of one shard.
        lapsed: The leases that expired without being released.
        gone: The names of workers that have stopped their heartbeat and left something in Redis.
    """

    workers: tuple[Worker, ...] = ()
    leases: tuple[Lease, ...] = ()
    lapsed: tuple[Lease, ...] = ()
    gone: tuple[str, ...] = ()

    @cached_property
    def busy(self) -> frozenset[str]:
        """The ids of the tasks that are running, or waiting at a live worker."""
        waiting = (task.id for worker in self.workers for task in worker.inbox)
        return frozenset({*(lease.task.id for lease in self.leases), *waiting})


DURATION_BUCKETS = (1, 2, 5, 10, 30, 60, 120, 300, 900, 3600)  # seconds


@dataclass(frozen=True)
class Totals:
    """The fleet's counters, since Redis was last empty.

    Attributes:
        images: The number of images in finished shards.
        seconds: The total duration of those shards.
        shards: The number of shards in each of `DURATION_BUCKETS`, and then beyond the last.
        since_dispatch: The seconds since a dispatcher last published its summary.
        open_jobs: The number of open jobs in that summary.
    """

    images: int
    seconds: float
    shards: tuple[int, ...]
    since_dispatch: float | None
    open_jobs: int = 0
