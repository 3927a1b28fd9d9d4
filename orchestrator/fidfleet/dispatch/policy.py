"""The dispatcher's decisions, as pure functions of the jobs, the fleet and the time.

Each worker has a queue of its own, holding at most one task beyond the one that it is running.
The backlog stays in the store. That is what lets a new job go next, a worker stay with the
model that it has loaded, and a task avoid a worker that cannot do it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Literal

from fidfleet_storage import FORMAT
from fidfleet_storage.records.job import Event, Job, Round, Submission
from fidfleet_workers.fleet.state import Fleet, Task, Worker

MAX_CRASHES = 4
MAX_LOSSES = 100
MAX_REPAIRS = 5

_DEPTH = 2  # tasks per worker: one running and one prefetched, so that it never waits
_FIRST_BACKOFF, _MAX_BACKOFF = 30, 3600  # seconds of backoff after a worker refuses a job
_AGEING_SECONDS = 3600  # after waiting this long, a job counts as half its size
_LOADING_FACTOR = 4  # a job counts as so much larger for a worker that holds another model
_MOST_STALLED = 3  # a shard that has stalled so many workers at once is given to no more

Pace = Literal["slow", "ending"]
"""A task is far slower than its like, or is about to finish."""

Paces = Mapping[str, Pace]
"""By worker, the pace of its running task, if that is either."""


@dataclass(frozen=True, eq=False)
class JobState:
    """What the policy needs to know about one open job.

    Attributes:
        round: Which submission of the job this is.
        submission: Its queue, priority and time of submission.
        pending: The ids of its unfinished tasks, in order.
        remaining_images: The number of images in all its unfinished shards.
        events: The round's events, oldest first.
        model: Identifies the generator's weights, which jobs may share. None for files.
        cut: Gives the rows of up to so many parts of a shard, or nothing to keep it whole.
    """

    round: Round
    submission: Submission
    pending: Collection[str]
    remaining_images: int
    events: tuple[Event, ...] = ()
    model: str | None = None
    cut: Callable[[str, int], Sequence[tuple[int, int]]] = lambda shard, most: ()

    @cached_property
    def crashes(self) -> dict[str | None, Counter[str | None]]:
        """For each task that has crashed, how often it did on each worker."""
        crashes: dict[str | None, Counter[str | None]] = {}
        for event in self.events:
            if event.kind == "crashed":
                crashes.setdefault(event.task, Counter())[event.worker] += 1
        return crashes

    @cached_property
    def refusals(self) -> dict[str | None, list[Event]]:
        """Each worker's refusals of this job, oldest first."""
        refusals: dict[str | None, list[Event]] = {}
        for event in self.events:
            if event.kind == "refused":
                refusals.setdefault(event.worker, []).append(event)
        return refusals

    def task(self, task_id: str) -> Task:
        """Return the task for a whole shard, or for the reduce."""
        return Task(self.round, task_id, None if task_id == self.round.job else self.model)

    def is_refused_by(self, worker: str, now: float) -> bool:
        """Return whether a worker has refused this job, and is not yet to be asked again."""
        if not (refusals := self.refusals.get(worker)):
            return False
        # A worker refuses its running task and its queued one together, which counts as once.
        doublings = min(len(refusals) // _DEPTH, 20)
        return now < refusals[-1].time + min(_FIRST_BACKOFF << doublings, _MAX_BACKOFF)


def subscribes(worker: Worker, queue: str) -> bool:
    """Return whether a worker is on a queue, and can read this release's tasks and data."""
    return worker.info.format == FORMAT and queue in worker.info.queues


def assign(
    jobs: Sequence[JobState], fleet: Fleet, now: float, paces: Paces
) -> list[tuple[str, Task]]:
    """Choose the tasks to send now, and return them as pairs of a worker's name and a task.

    Workers that would otherwise stay idle get a second copy of the slow tasks, or a part of a
    shard that another idle worker is starting.
    """
    usable = [worker for worker in fleet.workers if not worker.trouble]
    if not (room := sum(max(0, _DEPTH - len(worker.tasks)) for worker in usable)):
        return []
    plan = _Plan(jobs, fleet, usable, now, paces, room)
    wanted = {job.model for job in jobs}
    idle = [worker for worker in usable if not worker.tasks]
    # If there is not enough for all, leave out those that were just outrun, or lack the model.
    idle.sort(key=lambda w: (bool(w.last and w.last.revoked), not (w.model and w.model in wanted)))
    idle = [worker for worker in idle if not plan.give(worker, plan.waiting_or_free)]
    idle = [worker for worker in idle if not plan.give(worker, plan.lagging)]
    plan.share_out(idle)
    for worker in usable:
        if len(plan.queues[worker.name]) == _DEPTH - 1:
            plan.give(worker, plan.free)
    return [(worker, task) for worker, task, _ in plan.sends]


_Offers = dict[str, dict[JobState, list[str]]]
"""By queue, the jobs that have tasks to give out, each with the ids of the first few."""


class _Plan:
    """The tasks that one call of `assign` has chosen so far, and those that are still on offer.

    Attributes:
        free: Tasks that no worker has, or only workers that are set aside.
        waiting_or_free: Also those that are queued behind a worker's running task.
        lagging: Tasks that only one worker has, and is slow with.
    """

    def __init__(
        self,
        jobs: Sequence[JobState],
        fleet: Fleet,
        usable: Sequence[Worker],
        now: float,
        paces: Paces,
        room: int,
    ) -> None:
        self._jobs, self._usable, self._now, self._room = jobs, usable, now, room
        self.queues = {worker.name: list(worker.tasks) for worker in usable}
        self.sends: list[tuple[str, Task, JobState]] = []
        self._models = {worker.name: worker.model for worker in usable if worker.model}
        self._holders = Counter(self._models.values())
        # A worker counts toward the job of the last task in its queue.
        self._shares = Counter(tasks[-1].round.job for tasks in self.queues.values() if tasks)
        self._given: set[str] = set()
        self._has = {(lease.worker, lease.task.id) for lease in fleet.leases}
        self._taken, self._waiting, self._slow = _who_has_what(fleet, paces)
        ending = (w for w in usable if paces.get(w.name) == "ending" and len(w.tasks) == 1)
        self._ending = Counter(worker.tasks[0].round for worker in ending)
        self._idle = sum(not worker.tasks for worker in usable)

    @cached_property
    def free(self) -> _Offers:
        """See the class."""
        busy = self._taken | self._waiting | self._slow
        return self._offers(lambda job: (task for task in job.pending if task not in busy))

    @cached_property
    def waiting_or_free(self) -> _Offers:
        """See the class."""
        busy = self._taken | self._slow
        return self._offers(lambda job: (task for task in job.pending if task not in busy))

    @cached_property
    def lagging(self) -> _Offers:
        """See the class."""
        slow = sorted(self._slow - self._taken - self._waiting)
        return self._offers(lambda job: (task for task in slow if task in job.pending))

    def give(self, worker: Worker, offers: _Offers) -> bool:
        """Give a worker the best of the `offers` that it can take. Say whether there was one."""
        name, queue = worker.name, self.queues[worker.name]
        serving, held = queue[-1].round.job if queue else None, self._models.get(name)

        def order(job: JobState) -> tuple[int, int, float]:
            # After priority, prefer the job with the fewest other workers. Then prefer the one with
            # the least left to do, which keeps a worker on one model and lets small jobs go first.
            # A job counts as smaller the longer it has waited, so that none starves.
            others = self._shares.get(job.round.job, 0) - (job.round.job == serving)
            age = max(0.0, self._now - job.submission.time) / _AGEING_SECONDS
            size = job.remaining_images / (1 + age)
            if job.model and held != job.model:
                # Best stay with the loaded model, and next best load one that no other worker has.
                size *= (_LOADING_FACTOR if held else 1) * (1 + self._holders.get(job.model, 0))
            return -job.submission.priority, others, size

        queues = (each for each in worker.info.queues if subscribes(worker, each))
        jobs = [job for each in queues for job in offers[each] if self._can_serve(worker, job)]
        for job in sorted(jobs, key=order):
            tasks = offers[job.submission.queue][job]
            tasks[:] = (task for task in tasks if task not in self._given)
            if not tasks:
                del offers[job.submission.queue][job]
            elif task := next((task for task in tasks if self._may_run(name, task, job)), None):
                self._send(name, job.task(task), job)
                return True
        return False

    def share_out(self, idle: list[Worker]) -> None:
        """Cut the shards that have just been given out into parts, for the workers still `idle`."""
        by_queue = defaultdict[str, list[int]](list)
        for place, (_, task, job) in enumerate(self.sends):
            if not task.is_reduce:
                by_queue[job.submission.queue].append(place)
        for queue, places in by_queue.items():
            spare = [w for w in idle if subscribes(w, queue) and not self.queues[w.name]]
            # Every shard gets as many helpers, since the job ends only with the last of them.
            each = len(spare) // len(places)
            for place in places if each else ():
                name, task, job = self.sends[place]
                able = (w for w in spare if self._can_serve(w, job))
                helpers = list(
                    islice((w for w in able if self._may_run(w.name, task.id, job)), each)
                )
                if parts := job.cut(task.id, 1 + len(helpers)):
                    self.sends[place] = name, replace(task, part=parts[0]), job
                    for helper, part in zip(helpers, parts[1:], strict=False):
                        self._send(helper.name, replace(task, part=part), job)
                        spare.remove(helper)

    def _offers(self, tasks_of: Callable[[JobState], Iterable[str]]) -> _Offers:
        offers: _Offers = defaultdict(dict)
        for job in self._jobs:
            tasks = list(islice(tasks_of(job), self._room + len(job.crashes)))
            if tasks and not self._is_worth_waiting(job, tasks):
                offers[job.submission.queue][job] = tasks
        return offers

    def _is_worth_waiting(self, job: JobState, tasks: Sequence[str]) -> bool:
        """Whether a job's last tasks will end sooner if cut up for workers that are nearly free."""
        ending = self._ending[job.round]
        is_enough = ending > self._idle and ending + self._idle >= 2 * len(tasks)
        return is_enough and len(tasks) < self._room and bool(job.cut(tasks[0], 2))

    def _send(self, worker: str, task: Task, job: JobState) -> None:
        self._shares.subtract(earlier.round.job for earlier in self.queues[worker][-1:])
        self._shares[task.round.job] += 1
        self.queues[worker].append(task)
        if task.model:
            self._holders.subtract([self._models[worker]] if worker in self._models else [])
            self._models[worker] = task.model
            self._holders[task.model] += 1
        self._given.add(task.id)
        self.sends.append((worker, task, job))

    def _can_serve(self, worker: Worker, job: JobState) -> bool:
        return not (job.refusals and job.is_refused_by(worker.name, self._now))

    def _may_run(self, worker: str, task: str, job: JobState) -> bool:
        """Whether a worker lacks a task, which has crashed on it no more often than on any other.

        This rotates a task's retries among the workers, so one bad machine cannot use them all.
        """
        if (worker, task) in self._has:
            return False
        if not ((crashes := job.crashes.get(task)) and crashes[worker]):
            return True
        others = (w for w in self._usable if subscribes(w, job.submission.queue))
        return all(crashes[worker] <= crashes[w.name] for w in others if self._can_serve(w, job))


def _who_has_what(fleet: Fleet, paces: Paces) -> tuple[set[str], set[str], set[str]]:
    """Return the ids of the tasks that are well in hand, queued behind another, and running slowly.

    A task that only a worker with trouble has is in none of the three.
    """
    troubles = {worker.name: worker.trouble.kind for worker in fleet.workers if worker.trouble}
    taken, waiting, lagging, stalled = set[str](), set[str](), Counter[str](), Counter[str]()
    for lease in fleet.leases:
        if lease.worker in troubles:
            stalled[lease.task.id] += troubles[lease.worker] == "stalled"
        elif paces.get(lease.worker) == "slow" and not lease.storing:
            lagging[lease.task.id] += 1
        elif not lease.revoked:
            taken.add(lease.task.id)
    for worker in fleet.workers:
        if not worker.trouble:
            (waiting if worker.running else taken).update(task.id for task in worker.inbox)
    taken.update(task for task, copies in lagging.items() if copies > 1)
    taken.update(task for task, copies in stalled.items() if copies >= _MOST_STALLED)
    return taken, waiting, set(lagging)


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
