"""What the elected dispatcher does on each tick. It uses Redis, and never waits for the store."""

import math
import time
from collections import Counter
from collections.abc import Sequence

from fidfleet.dispatch import policy
from fidfleet.dispatch.backlog import Backlog
from fidfleet.dispatch.stragglers import is_stalled, pace_of
from fidfleet.dispatch.summary import JobSummary, publish, summarise
from fidfleet.workspace import Workspace
from fidfleet_storage.records.job import Event
from fidfleet_workers.fleet.app import celery_app, send
from fidfleet_workers.fleet.state import Fleet, Task, Trouble

_PUBLISH_SECONDS = 0.5
_SENDS_AT_ONCE = 100  # the term is extended for each such batch
_DEAF = Trouble("messages", "It does not take the tasks that are sent to it. See its log.")


class Leader:
    """Takes workers' reports, frees the tasks of those that fail, and fills the free places."""

    def __init__(self, workspace: Workspace, name: str, term: float) -> None:
        """`name` is the dispatcher's in elections, and `term` their length in seconds."""
        self._broker, self._name, self._term = workspace.broker, name, term
        self._app = celery_app(self._broker.url)
        self.backlog = Backlog(workspace.log, patience=2 * self._broker.lease_seconds)
        self._published_at = -math.inf
        self._untaken: dict[tuple[str, Task], float] = {}  # since when, at an idle worker
        self._misses = Counter[str]()

    def tick(self, may_send: bool) -> None:
        """Do one cycle. Unless it `may_send`, the workers' state is read and not acted on."""
        backlog = self.backlog
        backlog.update()
        is_due = backlog.has_changed or time.monotonic() - self._published_at > _PUBLISH_SECONDS
        if not (is_due or self._broker.has_reports()):
            return
        fleet, reports, have_jobs_changed = self._broker.take_reports()
        if have_jobs_changed:
            backlog.list_soon()
        backlog.add_reports(reports)
        for report in reports:
            self._misses.pop(report.lease.worker, None)
        if may_send and not backlog.is_starting:
            self._free_lost(fleet)
            self._free_untaken(fleet)
            paces, jobs = self._check_leases(fleet), [view.state for view in backlog.active()]
            self._send(policy.assign(jobs, fleet, self._broker.now(), paces), fleet)
        if is_due:
            self._publish(fleet)

    def close(self) -> None:
        """Stop using the store, and close the connection to Celery."""
        self.backlog.close()
        self._app.close()

    def _free_lost(self, fleet: Fleet) -> None:
        """Log and delete the leases that have lapsed, and forget the workers that have gone."""
        for lease in fleet.lapsed:
            task, view = lease.task, self.backlog.views.get(lease.task.round)
            if view or self.backlog.is_complete:
                self._broker.drop(lease)
            if view and view.wants(task.id):
                lost = Event(
                    "lost", self._broker.now(), "Its worker vanished.", task.id, lease.worker
                )
                self.backlog.log_event(task.round, lost)
        if fleet.gone:
            self._broker.forget(fleet.gone)

    def _free_untaken(self, fleet: Fleet) -> None:
        """Withdraw the tasks that wait at a worker with trouble, or whose message was lost."""
        now, patience = time.monotonic(), self._broker.lease_seconds
        waiting = ((w.name, w.inbox[0]) for w in fleet.workers if w.inbox and not w.running)
        self._untaken = {each: self._untaken.get(each, now) for each in waiting}
        late = {worker for (worker, _), since in self._untaken.items() if now - since > patience}
        unwell = (w for w in fleet.workers if w.trouble or w.name in late)
        self._broker.withdraw((worker.name, task) for worker in unwell for task in worker.inbox)
        for worker in sorted(late):
            self._misses[worker] += 1
            if self._misses[worker] > 1:
                self._broker.set_aside(worker, _DEAF, 4 * patience)
        self._untaken = {each: at for each, at in self._untaken.items() if each[0] not in late}

    def _check_leases(self, fleet: Fleet) -> policy.Paces:
        """Revoke what is no longer wanted, set stalled workers aside, and judge the others."""
        views, seconds, paces = self.backlog.views, self._broker.lease_seconds, {}
        cut_off = {w.name for w in fleet.workers if w.trouble and w.trouble.kind == "store"}
        for lease in fleet.leases:
            view = views.get(lease.task.round)
            if not (lease.revoked or self._is_wanted(lease.task)):
                self._broker.revoke(lease)
            if lease.worker not in cut_off and is_stalled(lease, view, seconds):
                cause = f"It has made no progress on job {lease.task.round.job}."
                self._broker.set_aside(lease.worker, Trouble("stalled", cause), self._term)
            elif view and (pace := pace_of(lease, view)):
                paces[lease.worker] = pace
        return paces

    def _is_wanted(self, task: Task) -> bool:
        views = self.backlog.views
        if task.round in views and views[task.round].wants(task.id):
            return True
        is_known = self.backlog.is_complete and task.round not in self.backlog.unreadable
        return not is_known or any(view.wants(task.id) for view in views.values())

    def _send(self, sends: Sequence[tuple[str, Task]], fleet: Fleet) -> None:
        # An idle worker may be taking over a task that waits at another.
        moved = {task.id for _, task in sends}
        waiting = ((w.name, task) for w in fleet.workers if sends for task in w.inbox)
        self._broker.withdraw(each for each in waiting if each[1].id in moved)
        for start in range(0, len(sends), _SENDS_AT_ONCE):
            batch = sends[start : start + _SENDS_AT_ONCE]
            if not self._broker.record_sent(self._name, self._term, batch):
                return
            for worker, task in batch:
                time_limit = self.backlog.views[task.round].submission.time_limit
                send(self._app, self._broker, worker, task, time_limit)

    def _publish(self, fleet: Fleet) -> None:
        backlog = self.backlog
        overview, jobs = summarise(backlog.active(), fleet, self._broker.now(), backlog.outage)
        described = {job.round for job in jobs}
        others = (each for each in backlog.rounds or () if each not in described)
        jobs += (JobSummary(each, hindrance=backlog.unreadable.get(each)) for each in others)
        if backlog.rounds is not None or backlog.outage:
            publish(self._broker, overview, jobs)
        self._published_at, backlog.has_changed = time.monotonic(), False
