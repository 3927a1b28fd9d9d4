"""The leader's account of the open jobs, in Redis, so that nobody else need ask the store."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from fidfleet.dispatch import policy
from fidfleet.dispatch.view import JobView
from fidfleet_storage.formats.documents import parse
from fidfleet_storage.records.job import Round
from fidfleet_workers.fleet.state import Fleet, Lease, Worker

if TYPE_CHECKING:
    from fidfleet_workers.fleet.broker import Broker

NOT_DISPATCHING = "Nothing is dispatching. Start `fidfleet orchestrator`."

_OVERVIEW = "overview"


@dataclass(frozen=True)
class JobSummary:
    """The progress of one open round.

    Attributes:
        queue: None while its records have not been read. Only `hindrance` may be known then.
        label: Describes its samples.
        submitted: When, by the fleet's clock.
        images_left: By the id of each of its sets, since jobs may share one.
        seconds_left: An estimate from the current rate of its workers, if it has any.
        hindrance: Why it is blocked, unless it is only waiting behind other jobs.
        is_refused: Whether every worker on its queue has refused it, or has a broken device.
    """

    round: Round
    queue: str | None = None
    label: str = ""
    priority: int = 0
    submitted: float = 0
    shards_left: int = 0
    shards_total: int = 0
    images_left: dict[str, int] = field(default_factory=dict)
    images_total: int = 0
    seconds_left: float | None = None
    hindrance: str | None = None
    is_refused: bool = False

    @property
    def images_done(self) -> int:
        """The number of finished images, with those of running shards."""
        return self.images_total - sum(self.images_left.values())


@dataclass(frozen=True)
class Overview:
    """What a summary says about all the jobs together.

    Attributes:
        time: When it was made, by the fleet's clock.
        shards_pending: By queue. A shard that several jobs wait for counts once, and a job with
            only its reduce left counts as one, so that an autoscaler keeps a worker.
        outage: Why the leader cannot use the store, if it cannot.
    """

    time: float
    shards_pending: dict[str, int]
    outage: str | None = None


def summarise(
    views: Sequence[JobView], fleet: Fleet | None, now: float, outage: str | None = None
) -> tuple[Overview, list[JobSummary]]:
    """Sum up the rounds that still need work. `fleet` is None if the broker cannot be read."""
    pending = defaultdict[str, set[str]](set)
    for view in views:
        pending[view.submission.queue].update(view.unfinished or [view.round.job])
    activity = _Activity(fleet, now)
    counts = {queue: len(tasks) for queue, tasks in pending.items()}
    return Overview(now, counts, outage), [activity.summary_of(view) for view in views]


def publish(broker: "Broker", overview: Overview, jobs: Sequence[JobSummary]) -> None:
    """Replace the summary in Redis."""
    named = {_OVERVIEW: overview} | {_name(job.round): job for job in jobs}
    texts = {name: json.dumps(each, default=vars).encode() for name, each in named.items()}
    broker.publish(texts, len(jobs))


def read_summary(
    broker: "Broker", rounds: Iterable[Round] | None = None
) -> tuple[Overview, dict[Round, JobSummary]] | None:
    """Return the summary of some `rounds`, or of all. None if it is out of date."""
    texts = broker.summary(None if rounds is None else [_OVERVIEW, *map(_name, rounds)])
    if _OVERVIEW not in texts:
        return None
    overview = parse(Overview, texts.pop(_OVERVIEW))
    if broker.now() - overview.time > broker.lease_seconds:
        return None
    jobs = (parse(JobSummary, text) for _, text in sorted(texts.items()))
    return overview, {job.round: job for job in jobs}


def _name(round_: Round) -> str:
    return f"{round_.job}.{round_.number}"


class _Activity:
    """What the workers are doing, arranged so that describing a job does not cost all of them."""

    def __init__(self, fleet: Fleet | None, now: float) -> None:
        self._fleet, self._now = fleet, now
        self._leases = defaultdict[Round, list[Lease]](list)
        self._running = Counter[str]()
        self._by_queue: dict[str, tuple[list[Worker], list[Worker]]] = {}
        for lease in fleet.leases if fleet else ():
            self._leases[lease.task.round].append(lease)
            so_far = self._running[lease.task.id]
            done = so_far + lease.images if lease.task.part else max(so_far, lease.images)
            self._running[lease.task.id] = done

    def summary_of(self, view: JobView) -> JobSummary:
        """Describe one round."""
        left, leases = view.images_to_do(self._running), self._leases[view.round]
        workers = (self._workers.get(lease.worker) for lease in leases if not lease.storing)
        rate = sum(worker.images_per_second or 0 for worker in workers if worker)
        hindrance, is_refused = self._hindrance(view) if self._fleet else (None, False)
        return JobSummary(
            round=view.round,
            queue=view.submission.queue,
            label=view.job.samples.label,
            priority=view.submission.priority,
            submitted=view.submission.time,
            shards_left=len(view.unfinished),
            shards_total=len(view.work),
            images_left=left,
            images_total=view.total_images,
            seconds_left=sum(left.values()) / rate if rate else None,
            hindrance=hindrance,
            is_refused=is_refused,
        )

    @cached_property
    def _workers(self) -> Mapping[str, Worker]:
        return {worker.name: worker for worker in self._fleet.workers} if self._fleet else {}

    def _hindrance(self, view: JobView) -> tuple[str | None, bool]:
        """Why a job cannot make progress, if that is so, and whether every worker refuses it."""
        job, queue = view.state, view.submission.queue
        if queue not in self._by_queue:
            on_queue = [each for each in self._workers.values() if policy.subscribes(each, queue)]
            self._by_queue[queue] = on_queue, [each for each in on_queue if not each.trouble]
        on_queue, usable = self._by_queue[queue]
        if not on_queue:
            return self._no_workers(queue), False
        if all(job.is_refused_by(worker.name, self._now) for worker in usable):
            is_final = all(not w.trouble or w.trouble.kind == "device" for w in on_queue)
            if usable:
                last = max((job.refusals[each.name][-1] for each in usable), key=lambda e: e.time)
                return f"Every worker has refused this job. {last.worker}: {last.message}", is_final
            cause = on_queue[0].trouble and on_queue[0].trouble.message
            return f"Every worker is set aside. {on_queue[0].name}: {cause}", is_final
        for lease in self._leases[view.round]:
            if lease.waiting_reason:
                return f"{lease.worker} is waiting: {lease.waiting_reason}", False
        return None, False

    def _no_workers(self, queue: str) -> str:
        versions = {w.info.version for w in self._workers.values() if queue in w.info.queues}
        if versions:
            return (
                f"The workers on queue {queue!r} use another storage format. "
                f"They have release {' or '.join(sorted(versions))}. Update them."
            )
        option = "" if queue == "default" else f" --queue {queue}"
        return (
            f"No worker is on queue {queue!r}, so the job is waiting. "
            f"Start one with the same release, store and broker: fidfleet worker{option}"
        )
