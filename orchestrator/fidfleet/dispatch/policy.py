"""The dispatcher's decisions, as pure functions of the jobs, the fleet and the time.

Each worker has a queue of its own, holding at most one task beyond the one that it is running.
The backlog stays in the store. That is what lets a new job go next, a worker stay with the
model that it has loaded, and a task avoid a worker that cannot do it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fidfleet_storage import FIRST_RELEASE, FORMAT
from fidfleet_storage.records.job import Event, Job, Round, Submission
from fidfleet_workers.fleet.state import Fleet, Task, Worker

MAX_CRASHES = 4
MAX_LOSSES = 100
MAX_REPAIRS = 5

_OLD_RELEASES = (FIRST_RELEASE, "0.2.0")  # their workers cannot read our task messages
_DEPTH = 2  # tasks per worker: one running and one prefetched, so that it never waits
_FIRST_BACKOFF, _MAX_BACKOFF = 30, 3600  # seconds of backoff after a worker refuses a job
_AGEING_SECONDS = 3600  # after waiting this long, a job counts as half its size
_LOADING_FACTOR = 4  # a job counts as so much larger for a worker that holds another model


@dataclass(frozen=True)
class JobState:
    """What the policy needs to know about one open job.

    Attributes:
        round: Which submission of the job this is.
        submission: Its queue, priority and time of submission.
        pending: The ids of its first few unfinished tasks, in order.
        remaining_images: The number of images in all its unfinished shards.
        events: The round's events, oldest first.
        model: Identifies the generator's weights, which jobs may share. None for files.
    """

    round: Round
    submission: Submission
    pending: tuple[str, ...]
    remaining_images: int
    events: tuple[Event, ...] = ()
    model: str | None = None

    @cached_property
    def crashes(self) -> Counter[tuple[str | None, str | None]]:
        """The number of crashes for each pair of task and worker."""
        return Counter((e.task, e.worker) for e in self.events if e.kind == "crashed")

    @cached_property
    def refusals(self) -> dict[str | None, list[Event]]:
        """Each worker's refusals of this job, oldest first."""
        refusals: dict[str | None, list[Event]] = {}
        for event in self.events:
            if event.kind == "refused":
                refusals.setdefault(event.worker, []).append(event)
        return refusals


def assign(jobs: Sequence[JobState], fleet: Fleet, now: float) -> list[tuple[str, Task]]:
    """Choose the tasks to send now, and return them as pairs of a worker's name and a task."""
    held = {worker.name: worker.model for worker in fleet.workers if worker.model}
    holders = Counter(held.values())
    queues = {worker.name: list(worker.tasks) for worker in fleet.workers}
    # The number of workers on each job, going by the last task in each queue.
    shares = Counter(tasks[-1].round.job for tasks in queues.values() if tasks)
    capable = {j.round: {w.name for w in fleet.workers if _can_serve(w, j, now)} for j in jobs}
    # An idle worker may take over what is waiting behind another's running task, unless
    # an idle worker already has it.
    stealable = {task.id for w in fleet.workers if w.running for task in w.inbox}
    stealable -= {task.id for w in fleet.workers if not w.running for task in w.inbox}
    stealable -= fleet.leases.keys()
    taken, sends = set(fleet.busy), []

    def choose(worker: str, allowed: set[str]) -> Task | None:
        serving = queues[worker][-1].round.job if queues[worker] else None

        def order(job: JobState) -> tuple[int, int, float]:
            # After priority, prefer the job with the fewest other workers. Then prefer the one with
            # the least left to do, which keeps a worker on one model and lets small jobs go first.
            # A job counts as smaller the longer it has waited, so that none starves.
            others = shares[job.round.job] - (job.round.job == serving)
            age = max(0.0, now - job.submission.time) / _AGEING_SECONDS
            size = job.remaining_images / (1 + age)
            if job.model and held.get(worker) != job.model:
                # Best stay with the loaded model, and next best load one that no other worker has.
                size *= (_LOADING_FACTOR if worker in held else 1) * (1 + holders[job.model])
            return -job.submission.priority, others, size

        for job in sorted((job for job in jobs if worker in capable[job.round]), key=order):
            for task in job.pending:
                free = task not in taken or task in allowed
                if free and _has_fewest_crashes(worker, task, job, capable[job.round]):
                    return Task(job.round, task, None if task == job.round.job else job.model)
        return None

    for depth in range(_DEPTH):
        for worker in (name for name, tasks in queues.items() if len(tasks) == depth):
            if task := choose(worker, set() if depth else stealable):
                shares.subtract(earlier.round.job for earlier in queues[worker][-1:])
                shares[task.round.job] += 1
                queues[worker].append(task)
                if task.model:
                    holders.subtract([held[worker]] if worker in held else [])
                    held[worker] = task.model
                    holders[task.model] += 1
                taken.add(task.id)
                stealable.discard(task.id)
                sends.append((worker, task))
    return sends


def failure(job: Job, events: Sequence[Event]) -> Event | None:
    """Return the event that fails a job if one of its tasks has used up its retries, or None.

    `events` are those of one round, oldest first. Every executor gives up by this rule.
    """
    limits = {"crashed": MAX_CRASHES, "lost": MAX_LOSSES, "damaged": MAX_REPAIRS}
    counts: Counter[tuple[str, str | None]] = Counter()
    for event in events:
        counts[event.kind, event.task] += 1
        if event.task and (count := counts[event.kind, event.task]) == limits.get(event.kind):
            task, cause = job.describe_task(event.task), event.message.rstrip(".")
            return replace(event, kind="failed", message=f"{task} failed {count} times. {cause}.")
    return None


def refusal_by_all(job: JobState, fleet: Fleet, now: float) -> Event | None:
    """Return the latest refusal if every worker on the job's queue is backing off, or None."""
    workers = [worker for worker in fleet.workers if _subscribes(worker, job)]
    if not workers or any(_can_serve(worker, job, now) for worker in workers):
        return None
    return max((job.refusals[worker.name][-1] for worker in workers), key=lambda e: e.time)


def blocking_reason(job: JobState, fleet: Fleet, now: float) -> str | None:
    """Explain why a job cannot make progress. None if it is running or merely queued."""
    if refusal := refusal_by_all(job, fleet, now):
        return f"Every worker has refused this job. {refusal.worker}: {refusal.message}"
    for lease in fleet.leases.values():
        if lease.task.round == job.round and lease.waiting_reason:
            return f"{lease.worker} is waiting: {lease.waiting_reason}"
    if any(_subscribes(worker, job) for worker in fleet.workers):
        return None
    queue = job.submission.queue
    if versions := {worker.info.version for worker in fleet.workers if queue in worker.info.queues}:
        return (
            f"The workers on queue {queue!r} use another message or storage format. "
            f"They have release {' or '.join(sorted(versions))}. Update them."
        )
    option = "" if queue == "default" else f" --queue {queue}"
    return (
        f"No worker is on queue {queue!r}, so the job is waiting. "
        f"Start one with the same store and broker: fidfleet worker{option}"
    )


def _subscribes(worker: Worker, job: JobState) -> bool:
    """Whether a worker is on the job's queue, and can read this release's tasks and data."""
    info = worker.info
    understands = info.format == FORMAT and info.version not in _OLD_RELEASES
    return understands and job.submission.queue in info.queues


def _can_serve(worker: Worker, job: JobState, now: float) -> bool:
    if refusals := job.refusals.get(worker.name):
        # A worker refuses its running task and its queued one together, which counts as once.
        backoff = min(_FIRST_BACKOFF * 2 ** (len(refusals) // _DEPTH), _MAX_BACKOFF)
        if now < refusals[-1].time + backoff:
            return False
    return _subscribes(worker, job)


def _has_fewest_crashes(worker: str, task: str, job: JobState, capable: set[str]) -> bool:
    """Whether a task has crashed on `worker` no more often than on any other `capable` worker.

    This rotates a task's retries among the workers, so that one bad machine cannot use them all.
    """
    crashes = job.crashes[task, worker]
    return not crashes or all(crashes <= job.crashes[task, other] for other in capable)
