"""Runs a Celery worker with one child process, which does the tasks.

The parent process sends the worker's heartbeat, and reports the child's death.
"""

import itertools
import logging
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from billiard import active_children
from billiard.exceptions import TimeLimitExceeded
from celery import bootsteps, signals
from celery.exceptions import Ignore
from celery.worker.consumer import Consumer
from structlog.contextvars import bound_contextvars

from fidfleet_storage import FORMAT, VERSION
from fidfleet_storage.errors import Unavailable
from fidfleet_storage.formats.documents import from_json
from fidfleet_workers.fleet.app import REDUCE_TASK, SHARD_TASK, celery_app, inbox_queue
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.outcomes import make_reporter
from fidfleet_workers.fleet.state import HEARTBEAT_SECONDS, Task
from fidfleet_workers.fleet.supervisor import Supervisor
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

    class WaitingConsumer(Consumer):  # type: ignore[misc]
        """Connects again only once Redis has room. Celery would try five times a second."""

        def on_close(self) -> None:
            super().on_close()
            _wait_for_room(broker)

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
            consumer_cls=WaitingConsumer,
            concurrency=1,
            without_gossip=True,
            without_mingle=True,
            redirect_stdouts=False,
            quiet=True,
        )
        worker.start()
    return int(worker.exitcode or 0)


def _wait_for_room(broker: Broker) -> None:
    for attempt in itertools.count():
        try:
            broker.check_room()
            return
        except Unavailable as error:
            if not attempt:
                log.warning("%s", error)
            time.sleep(HEARTBEAT_SECONDS)


def _allow_children(**_: Any) -> None:
    """Celery's child is a daemon, and Python lets no daemon start a DataLoader's workers."""
    multiprocessing.current_process().daemon = False


class _Parent:
    """Connects Celery's timer and signals to the `Supervisor`."""

    def __init__(self, config: WorkerConfig, broker: Broker) -> None:
        self._config, self._broker, self._supervisor = config, broker, Supervisor(config, broker)
        self._reported = ""

    def heartbeat(self) -> None:
        """Announce that the worker is alive, and stop it if it has been idle for too long."""
        self._supervisor.heartbeat()
        if (idle := self._config.idle_seconds) is not None and self._supervisor.is_idle_for(idle):
            signal.raise_signal(signal.SIGTERM)

    def report_death(self, task_id: str, kwargs: Any, exception: BaseException, **_: Any) -> None:
        """Handle Celery's `task_failure`, which gives the message's id and its arguments."""
        if task_id == self._reported:  # Celery signals a timeout, and then the death that follows
            return
        self._reported, timed_out = task_id, isinstance(exception, TimeLimitExceeded)
        cause = f"Its process died ({str(exception).rstrip('.')})"
        if timed_out:
            # Celery ends the child only after this, and it could renew the released lease first.
            for child in active_children():
                with suppress(OSError):
                    os.kill(child.pid, signal.SIGKILL)
            cause = f"It passed the time limit of {exception.args[0]:g} s, which --time-limit sets"
        cause = self._supervisor.report_death(from_json(Task, kwargs["task"]), cause, timed_out)
        with suppress(Unavailable):
            self._broker.record_failure(self._config.name, f"{task_id}: {cause}")

    def shut_down(self, pool: Any) -> NoReturn:
        """Kill the child and exit, freeing its task for another worker without using an attempt."""
        for child in pool.info.get("processes", ()) if pool else ():
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)  # so that it cannot renew the lease once more
        self._supervisor.hand_back()
        log.info("Stopped")
        os._exit(0)
