"""Runs a Celery worker with one child process, which does the tasks.

The parent process sends the worker's heartbeat, and reports the child's death.
"""

import logging
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NoReturn

from billiard.exceptions import TimeLimitExceeded
from celery import bootsteps, signals
from celery.exceptions import Ignore
from structlog.contextvars import bound_contextvars

from fidfleet_storage import FORMAT, VERSION
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.errors import FidfleetError
from fidfleet_storage.formats.documents import from_json
from fidfleet_storage.records.job import EventKind
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.fleet.app import REDUCE_TASK, SHARD_TASK, celery_app, inbox_queue
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.lease import HEARTBEAT_SECONDS
from fidfleet_workers.fleet.outcomes import make_reporter
from fidfleet_workers.fleet.state import Lease, Task, WorkerInfo
from fidfleet_workers.fleet.tasks import MetricHooks, TaskRunner, WorkerConfig

log = logging.getLogger(__name__)


def run_worker(config: WorkerConfig, broker: Broker, hooks: MetricHooks) -> int:
    """Take tasks until told to stop, and return the exit status."""
    app = celery_app(broker.url)
    app.conf.task_queues = [inbox_queue(broker, config.name)]
    app.conf.task_default_queue = broker.inbox(config.name)
    runner, parent = TaskRunner(config, broker, hooks), _Parent(config, broker)

    app.recent_failures = partial(broker.recent_failures, config.name)

    def run_task(message: Any, format_version: int, task: object = None) -> NoReturn:
        report = make_reporter(app, broker, config.name, message.request.id)
        if format_version == FORMAT and task:
            runner.run(from_json(Task, task), report)
        else:
            cause = f"A task of format {format_version} is from another release than {VERSION}"
            log.error("%s", cause)
            report("failed", cause)
        raise Ignore  # `report` gives the outcome, which may not be known yet

    for name in (SHARD_TASK, REDUCE_TASK):
        app.task(name=name, bind=True)(run_task)

    class Heartbeat(bootsteps.StartStopStep):  # type: ignore[misc]
        """Sends heartbeats while the worker is consuming. Celery restarts it on reconnecting."""

        requires = ("celery.worker.consumer.tasks:Tasks",)
        timer: Any = None

        def start(self, consumer: Any) -> None:
            parent.heartbeat()
            self.timer = consumer.timer.call_repeatedly(HEARTBEAT_SECONDS, parent.heartbeat)

        def stop(self, consumer: Any) -> None:
            if self.timer:
                self.timer.cancel()

        shutdown = stop

    app.steps["consumer"].add(Heartbeat)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # keeps our own logging
    signals.worker_process_init.connect(_allow_children, weak=False)
    logging.getLogger("multiprocessing").handlers = logging.root.handlers  # it does not propagate
    signals.task_failure.connect(parent.report_death, weak=False)
    # Celery sends this from its signal handler, and would then wait for the task to finish.
    signals.worker_shutting_down.connect(lambda **_: parent.shut_down(worker.pool), weak=False)
    with bound_contextvars(worker=config.name):
        log.info("Taking tasks from %s on %s", ", ".join(config.queues), config.device)
        worker: Any = app.Worker(
            hostname=f"fidfleet@{config.name}",
            pool_cls="prefork",
            concurrency=1,
            without_gossip=True,
            without_mingle=True,
            redirect_stdouts=False,
            quiet=True,
        )
        worker.start()
    return int(worker.exitcode or 0)


def _allow_children(**_: Any) -> None:
    """Celery's child is a daemon, and Python lets no daemon start a DataLoader's workers."""
    multiprocessing.current_process().daemon = False


class _Parent:
    """The duties of the worker's parent process, which outlives a crash of the child."""

    def __init__(self, config: WorkerConfig, broker: Broker) -> None:
        self._config, self._broker, self._last_work = config, broker, time.monotonic()
        self._reported = ""

    @cached_property
    def _log(self) -> JobLog:
        return JobLog(open_store(self._config.inputs.store.url))

    def heartbeat(self) -> None:
        """Announce that the worker is alive, and stop it if it has been idle for too long."""
        config = self._config
        with suppress(FidfleetError):
            info = WorkerInfo(config.name, config.queues, config.device, FORMAT, VERSION)
            self._broker.announce(info)
            if config.heartbeat_file:
                config.heartbeat_file.touch()
            if config.idle_seconds is not None and self._idle_for(config.idle_seconds):
                signal.raise_signal(signal.SIGTERM)

    def _idle_for(self, seconds: float) -> bool:
        """Whether no job has been open for `seconds`. An empty queue alone does not show that."""
        if self._log.open_rounds():
            self._last_work = time.monotonic()
        return time.monotonic() - self._last_work >= seconds

    def report_death(self, task_id: str, kwargs: Any, exception: BaseException, **_: Any) -> None:
        """Count an attempt at the task whose child died, and free that task for another worker.

        This handles Celery's `task_failure` signal, which gives the id of the message as `task_id`
        and its arguments as `kwargs`.
        """
        if task_id == self._reported:  # Celery signals a timeout, and then the death that follows
            return
        task, name, self._reported = from_json(Task, kwargs["task"]), self._config.name, task_id
        lease = None
        with suppress(FidfleetError):
            lease = next((each for each in self._own_leases() if each.task.id == task.id), None)
        cause = (lease and lease.crash) or f"Its process died ({str(exception).rstrip('.')})"
        if isinstance(exception, TimeLimitExceeded):
            cause = f"It passed the time limit of {exception.args[0]:g} s, which --time-limit sets"
        kind: EventKind = "refused" if lease and lease.preparing else "crashed"
        with bound_contextvars(job=task.round.job, shard=task.id):
            log.error("%s", cause)
            try:
                self._log.record(task.round, kind, cause, task.id, name)
            except FidfleetError as failure:
                log.warning("That could not be recorded: %s", failure)
        with suppress(FidfleetError):
            for each in self._own_leases():
                if each.storing:  # an earlier shard's upload died too, which costs it no attempt
                    self._broker.release(each.task, name)
            self._broker.release(task, name)
            self._broker.record_failure(name, f"{task_id}: {cause}")

    def shut_down(self, pool: Any) -> NoReturn:
        """Kill the child and exit, freeing its task for another worker without using an attempt."""
        for child in pool.info.get("processes", ()) if pool else ():
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)  # so that it cannot renew the lease once more
        with suppress(FidfleetError):
            self._broker.forget(self._config.name)
            for lease in self._own_leases():
                self._broker.release(lease.task, lease.worker)
        log.info("Stopped")
        os._exit(0)

    def _own_leases(self) -> list[Lease]:
        return [lease for lease in self._broker.leases() if lease.worker == self._config.name]
