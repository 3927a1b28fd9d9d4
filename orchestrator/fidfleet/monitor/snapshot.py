"""The whole fleet at one moment. Its cost depends on the open jobs, and not on finished ones."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from fidfleet.dispatch import policy
from fidfleet.dispatch.view import JobView, unreadable_job
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import FidfleetError, Missing, Unreadable
from fidfleet_storage.formats import documents
from fidfleet_storage.records.job import Failure, Round
from fidfleet_storage.records.nightly import Pass
from fidfleet_storage.repositories.passes import last_passes
from fidfleet_workers.fleet.state import Fleet, Totals, Worker

_FAILURES_SHOWN = 10
_DISPATCH_SILENCE_SECONDS = 15


@dataclass(frozen=True)
class QueueRow:
    """One queue's workers and backlog.

    Attributes:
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
    """

    name: str
    queues: tuple[str, ...]
    device: str
    version: str
    memory: int | None
    job: str | None
    shard: str | None
    images_per_second: float | None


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


class FleetObserver:
    """Takes snapshots, and caches what it has read between them."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._views: dict[Round, JobView] = {}
        self._failures: dict[str, Failure] = {}
        self._last_holders: dict[str, str] = {}
        self._counted: set[str] = set()
        self._counts: Counter[str] = Counter()

    def snapshot(self) -> Snapshot:
        """Read the fleet's state. An outage is listed in `problems`, and never raised."""
        now, fleet = Snapshot(time.time()), None
        try:
            with _reporting_unreadable(now):
                _ = self._workspace.store_id  # read first, because Redis keys are prefixed with it
            fleet = self._read_broker(now)
            self._read_store(now, fleet)
        except FidfleetError as error:
            now.store_up = False
            now.problems.append(str(error))
        now.problems = list(dict.fromkeys(now.problems))
        return now

    def _read_broker(self, now: Snapshot) -> Fleet | None:
        if not self._workspace.settings.broker:
            return None
        try:
            broker = self._workspace.broker
            holders, fleet, totals = broker.last_holders(), broker.fleet(), broker.totals()
        except FidfleetError as error:
            now.broker_up = False
            now.problems.append(str(error))
            return None
        self._last_holders, now.totals = holders, totals
        now.broker_up, now.workers = True, [_worker_row(worker) for worker in fleet.workers]
        return fleet

    def _read_store(self, now: Snapshot, fleet: Fleet | None) -> None:
        log, views = self._workspace.log, {}
        for each in log.open_rounds():
            try:
                view = self._views.get(each) or JobView(log, each)
                view.refresh(fleet.busy if fleet else frozenset())
                views[each] = view
            except Missing:
                continue  # a dispatcher will close a job whose record is gone
            except Unreadable as error:
                now.problems.append(unreadable_job(each.job, error))
        self._views = views
        active = [view for view in views.values() if not (view.finished or view.ending)]
        now.jobs = [_job_row(view, fleet, now.workers) for view in active]
        names = {v.submission.queue for v in active} | {q for w in now.workers for q in w.queues}
        now.queues = [_queue_row(name, active, now) for name in sorted(names)]
        now.problems += dict.fromkeys(row.hindrance for row in now.jobs if row.hindrance)
        if fleet:
            now.problems += _lost_workers(self._last_holders, fleet, active)
        silence = now.totals.since_dispatch if now.totals else 0
        if active and (silence is None or silence > _DISPATCH_SILENCE_SECONDS):
            now.problems.append("Nothing is dispatching. Start `fidfleet orchestrator`.")
        self._read_failures(now)
        for last, success in last_passes(log.store, now.problems.append).values():
            now.nightly.append(WatchRow(last, success.time if success else None))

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


def _lost_workers(holders: dict[str, str], fleet: Fleet, active: list[JobView]) -> list[str]:
    """Describe each worker that disappeared while it held a shard that is still pending.

    Once another worker has taken the shard, the loss is among the recent failures instead.
    """
    alive = {worker.name for worker in fleet.workers}
    return [
        f"The worker {name} vanished during a shard. The next free worker will do it again."
        for task, name in holders.items()
        if name not in alive and any(task in view.pending for view in active)
    ]


def _worker_row(worker: Worker) -> WorkerRow:
    running, info = worker.running, worker.info
    measured = running if running and running.images else worker.last
    return WorkerRow(
        name=worker.name,
        queues=info.queues,
        device=info.device,
        version=info.version,
        memory=measured.memory if measured else None,
        job=running.task.round.job if running else None,
        shard=("reduce" if running.task.is_reduce else running.task.id) if running else None,
        images_per_second=measured.images / measured.seconds if measured else None,
    )


def _job_row(view: JobView, fleet: Fleet | None, workers: list[WorkerRow]) -> JobRow:
    done = view.images_done(fleet.leases if fleet else {})
    rate = sum(worker.images_per_second or 0 for worker in workers if worker.job == view.job.id)
    return JobRow(
        job=view.job.id,
        label=view.job.samples.label,
        queue=view.submission.queue,
        priority=view.submission.priority,
        images_done=done,
        images_total=view.total_images,
        seconds_left=(view.total_images - done) / rate if rate else None,
        hindrance=policy.blocking_reason(view.state(1), fleet, time.time()) if fleet else None,
    )


def _queue_row(name: str, active: list[JobView], now: Snapshot) -> QueueRow:
    views = [view for view in active if view.submission.queue == name]
    return QueueRow(
        name=name,
        workers=sum(name in worker.queues for worker in now.workers),
        jobs=len(views),
        # A job with only its reduce left counts as one, so that an autoscaler keeps a worker.
        shards_pending=len({task for view in views for task in view.pending or [view.job.id]}),
        oldest_wait=max((now.time - view.submission.time for view in views), default=0),
    )
