"""The whole fleet at one moment. It costs the store little, however many jobs are open."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from fidfleet.dispatch.summary import NOT_DISPATCHING, JobSummary, Overview, read_summary
from fidfleet.monitor.direct import DirectReader
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import FidfleetError, Missing, Unreadable
from fidfleet_storage.formats import documents
from fidfleet_storage.records.job import Failure
from fidfleet_storage.records.nightly import Pass
from fidfleet_storage.repositories.passes import last_passes
from fidfleet_workers.fleet.state import Fleet, Totals, Trouble, Worker

_FAILURES_SHOWN = 10
_WORKERS_NAMED = 10


@dataclass(frozen=True)
class QueueRow:
    """One queue's workers and backlog.

    Attributes:
        workers: Those that are alive, and not set aside.
        shards_pending: Unfinished shards according to the store, running ones included. It is not
            the length of a Redis list.
        oldest_wait: Seconds since its oldest open job was submitted.
    """

    name: str
    workers: int
    jobs: int
    shards_pending: int
    oldest_wait: float


@dataclass(frozen=True)
class WorkerRow:
    """One live worker, and what it is running.

    Attributes:
        memory: Bytes in use on its device, on its running shard, or else on its last.
        shard: The id of its running shard, "reduce", or None when it is idle.
        images_per_second: On its running shard, or else on its last.
        set_aside: Why it is sent no tasks, if that is so.
    """

    name: str
    queues: tuple[str, ...]
    device: str
    version: str
    memory: int | None
    job: str | None
    shard: str | None
    images_per_second: float | None
    set_aside: Trouble | None = None


@dataclass(frozen=True)
class JobRow:
    """One open job's progress.

    Attributes:
        label: Describes its samples.
        seconds_left: An estimate from the current rate of its workers, if it has any.
        hindrance: Why it is blocked, unless it is only waiting behind other jobs.
    """

    job: str
    label: str
    queue: str
    priority: int
    images_done: int
    images_total: int
    seconds_left: float | None
    hindrance: str | None


@dataclass(frozen=True)
class WatchRow:
    """A nightly watch's latest pass, and the Unix time of its latest successful one."""

    last: Pass
    last_success: float | None


@dataclass
class Snapshot:
    """The fleet's state at one moment.

    Attributes:
        broker_up: None when no broker is configured, or a store outage prevented the check.
        problems: Sentences about what needs attention. Empty when the fleet is healthy.
        failures: The most recent ones, newest first.
        failure_counts: By kind, since the day before the observer started.
        totals: The fleet's counters in Redis.
        summary_age: The seconds since the figures of the jobs and queues were worked out.
        jobs_unread: The number of open jobs that those figures leave out, as they are not read yet.
    """

    time: float
    store_up: bool = True
    broker_up: bool | None = None
    problems: list[str] = field(default_factory=list)
    queues: list[QueueRow] = field(default_factory=list)
    workers: list[WorkerRow] = field(default_factory=list)
    jobs: list[JobRow] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    failure_counts: dict[str, int] = field(default_factory=dict)
    nightly: list[WatchRow] = field(default_factory=list)
    totals: Totals | None = None
    summary_age: float = 0
    jobs_unread: int = 0


class FleetObserver:
    """Takes snapshots, and caches what it has read between them."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._direct = DirectReader(workspace.log)
        self._failures: dict[str, Failure] = {}
        self._counted: set[str] = set()
        self._counts: Counter[str] = Counter()

    def snapshot(self) -> Snapshot:
        """Read the fleet's state. An outage is listed in `problems`, and never raised."""
        now = Snapshot(time.time())
        try:
            with _reporting_unreadable(now):
                _ = self._workspace.store_id  # read first, because Redis keys are prefixed with it
            self._read_jobs(now)
            self._read_failures(now)
            for last, success in last_passes(self._workspace.store, now.problems.append).values():
                now.nightly.append(WatchRow(last, success.time if success else None))
        except FidfleetError as error:
            now.store_up = False
            now.problems.append(str(error))
        now.problems = list(dict.fromkeys(now.problems))
        return now

    def _read_jobs(self, now: Snapshot) -> None:
        """Describe the workers and the jobs, from the leader's summary if there is one."""
        fleet, summary, clock = None, None, now.time
        try:
            if self._workspace.settings.broker:
                broker = self._workspace.broker
                fleet, summary, now.totals = broker.fleet(), read_summary(broker), broker.totals()
                now.broker_up, now.workers = True, [_worker_row(each) for each in fleet.workers]
                now.problems += _worker_problems(fleet)
                clock = broker.now()
                broker.check_room()
        except FidfleetError as error:
            now.broker_up = False
            now.problems.append(str(error))
        overview, jobs = summary or self._direct.read(fleet, clock)
        read = [job for job in jobs.values() if job.queue]
        now.summary_age = max(0, clock - overview.time)
        now.jobs, now.jobs_unread = [_job_row(job) for job in read], len(jobs) - len(read)
        names = {*overview.shards_pending, *(q for w in now.workers for q in w.queues)}
        now.queues = [_queue_row(name, read, overview, now) for name in sorted(names)]
        now.problems += filter(None, (job.hindrance for job in jobs.values()))
        if overview.outage:
            now.problems.append(f"The dispatcher cannot see new jobs. {overview.outage}")
        if jobs and now.broker_up and not summary:
            now.problems.append(NOT_DISPATCHING)
        if jobs and now.broker_up is None:
            now.problems.append("Jobs are open. To see whether they are moving, give --broker.")

    def _read_failures(self, now: Snapshot) -> None:
        store, names = self._workspace.store, self._workspace.log.recent_failures(now.time)
        self._counts.update(key.rpartition(".")[2] for key in names if key not in self._counted)
        self._counted, now.failure_counts = set(names), dict(self._counts)
        known, self._failures = self._failures, {}
        for key in names[: -_FAILURES_SHOWN - 1 : -1]:
            with suppress(Missing), _reporting_unreadable(now):
                self._failures[key] = known.get(key) or documents.read(store, key, Failure)
        now.failures = list(self._failures.values())


@contextmanager
def _reporting_unreadable(now: Snapshot) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        now.problems.append(str(error))


def _worker_problems(fleet: Fleet) -> list[str]:
    """Name the workers that are set aside, and those whose loss is not yet logged in the store."""
    problems = [f"{w.name} is set aside. {w.trouble.message}" for w in fleet.workers if w.trouble]
    problems += (f"The worker {lease.worker} vanished during a task." for lease in fleet.lapsed)
    more = len(problems) - _WORKERS_NAMED
    return problems[:_WORKERS_NAMED] + [f"And {more:,} more like these."] * (more > 0)


def _worker_row(worker: Worker) -> WorkerRow:
    running, info, measured = worker.running, worker.info, worker.measured
    return WorkerRow(
        name=worker.name,
        queues=info.queues,
        device=info.device,
        version=info.version,
        memory=measured.memory if measured else None,
        job=running.task.round.job if running else None,
        shard=("reduce" if running.task.is_reduce else running.task.id) if running else None,
        images_per_second=worker.images_per_second,
        set_aside=worker.trouble,
    )


def _job_row(job: JobSummary) -> JobRow:
    return JobRow(
        job=job.round.job,
        label=job.label,
        queue=str(job.queue),
        priority=job.priority,
        images_done=job.images_done,
        images_total=job.images_total,
        seconds_left=job.seconds_left,
        hindrance=job.hindrance,
    )


def _queue_row(name: str, jobs: list[JobSummary], overview: Overview, now: Snapshot) -> QueueRow:
    waits = [overview.time - job.submitted for job in jobs if job.queue == name]
    return QueueRow(
        name=name,
        workers=sum(name in worker.queues and not worker.set_aside for worker in now.workers),
        jobs=len(waits),
        shards_pending=overview.shards_pending.get(name, 0),
        oldest_wait=max(waits, default=0),
    )
