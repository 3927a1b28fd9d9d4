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
_DEPTH = 2  # tasks at one worker: the next is at hand the moment the running one ends
_FIRST_PAUSE, _LONGEST_PAUSE = 30, 3600  # seconds before a worker that refused is asked again
_AGEING_SECONDS = 3600


@dataclass(frozen=True)
class JobState:
    round: Round
    submission: Submission
    pending: tuple[str, ...]  # the first unfinished tasks, in order
    remaining_images: int
    events: tuple[Event, ...] = ()  # oldest first

    @cached_property
    def crashes(self) -> Counter[tuple[str | None, str | None]]:
        """By task and worker."""
        return Counter((e.task, e.worker) for e in self.events if e.kind == "crashed")

    @cached_property
    def refusals(self) -> dict[str | None, list[Event]]:
        """By worker."""
        refusals: dict[str | None, list[Event]] = {}
        for event in self.events:
            if event.kind == "refused":
                refusals.setdefault(event.worker, []).append(event)
        return refusals


def assign(jobs: Sequence[JobState], fleet: Fleet, now: float) -> list[tuple[str, Task]]:
    """The tasks to send now, each with its worker's name."""
    line = {worker.name: list(worker.tasks) for worker in fleet.workers}
    shares = Counter(tasks[-1].round.job for tasks in line.values() if tasks)
    able = {job.round: {w.name for w in fleet.workers if _can_serve(w, job, now)} for job in jobs}
    # An idle worker may take over what is waiting behind another's running task.
    stuck = {task.id for worker in fleet.workers if worker.running for task in worker.inbox}
    stuck -= {task.id for worker in fleet.workers if not worker.running for task in worker.inbox}
    stuck -= fleet.leases.keys()
    taken, sends = set(fleet.busy), []

    def choose(worker: str, allowed: set[str]) -> Task | None:
        serving = line[worker][-1].round.job if line[worker] else None

        def order(job: JobState) -> tuple[int, int, float]:
            # Equal shares of the workers; then the job nearest its end, which keeps a worker
            # on one model and lets a small job pass. Age shrinks a job, so that none starves.
            others = shares[job.round.job] - (job.round.job == serving)
            age = max(0.0, now - job.submission.time) / _AGEING_SECONDS
            return -job.submission.priority, others, job.remaining_images / (1 + age)

        for job in sorted((job for job in jobs if worker in able[job.round]), key=order):
            for task in job.pending:
                free = task not in taken or task in allowed
                if free and _is_best_placed(worker, task, job, able[job.round]):
                    return Task(job.round, task)
        return None

    for depth in range(_DEPTH):
        for worker in (name for name, tasks in line.items() if len(tasks) == depth):
            if task := choose(worker, set() if depth else stuck):
                shares.subtract(earlier.round.job for earlier in line[worker][-1:])
                shares[task.round.job] += 1
                line[worker].append(task)
                taken.add(task.id)
                stuck.discard(task.id)
                sends.append((worker, task))
    return sends


def failure(job: Job, events: Sequence[Event]) -> Event | None:
    """The event that ends a job, if one of its tasks has used up its retries. Else None.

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
    """The latest refusal, if every worker on the job's queue is pausing after one."""
    workers = [worker for worker in fleet.workers if _listens(worker, job)]
    if not workers or any(_can_serve(worker, job, now) for worker in workers):
        return None
    return max((job.refusals[worker.name][-1] for worker in workers), key=lambda e: e.time)


def blocking_reason(job: JobState, fleet: Fleet, now: float) -> str | None:
    """Why a job is not moving, when it is for more than having to wait its turn."""
    if refusal := refusal_by_all(job, fleet, now):
        return f"Every worker has refused this job. {refusal.worker}: {refusal.message}"
    for lease in fleet.leases.values():
        if lease.task.round == job.round and lease.trouble:
            return f"{lease.worker} is waiting: {lease.trouble}"
    if any(_listens(worker, job) for worker in fleet.workers):
        return None
    queue = job.submission.queue
    if any(queue in worker.presence.queues for worker in fleet.workers):
        return (
            f"The workers on queue {queue!r} use another storage format than {FORMAT}, "
            f"or release {' or '.join(_OLD_RELEASES)}. Update them."
        )
    option = "" if queue == "default" else f" --queue {queue}"
    return (
        f"No worker is on queue {queue!r}, so the job is waiting. "
        f"Start one with the same store and broker: fidfleet worker{option}"
    )


def _listens(worker: Worker, job: JobState) -> bool:
    presence = worker.presence
    understands = presence.format == FORMAT and presence.version not in _OLD_RELEASES
    return understands and job.submission.queue in presence.queues


def _can_serve(worker: Worker, job: JobState, now: float) -> bool:
    if refusals := job.refusals.get(worker.name):
        pause = min(_FIRST_PAUSE * 2 ** (len(refusals) // _DEPTH), _LONGEST_PAUSE)
        if now < refusals[-1].time + pause:
            return False
    return _listens(worker, job)


def _is_best_placed(worker: str, task: str, job: JobState, able: set[str]) -> bool:
    """A task's attempts go round the workers, so that one bad machine cannot use them all."""
    crashes = job.crashes[task, worker]
    return not crashes or all(crashes <= job.crashes[task, other] for other in able)
