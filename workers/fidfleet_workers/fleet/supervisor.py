"""The duties of a worker's parent process, which outlives a crash of the child."""

import logging
import time
from contextlib import suppress
from functools import cached_property

from structlog.contextvars import bound_contextvars

from fidfleet_storage import FORMAT, VERSION
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.errors import FidfleetError, Unavailable, redact
from fidfleet_storage.records.job import Event, EventKind
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.device_check import DeviceCheck
from fidfleet_workers.fleet.state import Lease, Report, Task, Trouble, WorkerInfo
from fidfleet_workers.fleet.tasks import WorkerConfig

log = logging.getLogger(__name__)

_MAX_PAUSE_SECONDS = 3600


class Supervisor:
    """Sends the worker's heartbeat, checks its device, and reports the death of its child."""

    def __init__(self, config: WorkerConfig, broker: Broker) -> None:
        self._config, self._broker, self._last_work = config, broker, time.monotonic()
        self._stalls, self._stalled_at = 0, 0.0
        self._device = DeviceCheck(config.device)

    def heartbeat(self) -> None:
        """Announce that the worker is alive. Its heartbeat file is touched only if it is well."""
        config, broker, device = self._config, self._broker, self._device
        device.poll()
        if not device.has_verdict:
            return
        with suppress(Unavailable):
            if device.fault:
                broker.set_aside(config.name, Trouble("device", device.fault), broker.lease_seconds)
            broker.announce(WorkerInfo(config.name, config.queues, config.device, FORMAT, VERSION))
            troubles = broker.troubles_of(config.name)
            if "device" in troubles:  # the child may have found that out
                device.repeat()
            if config.heartbeat_file and not troubles & {"device", "store"}:
                config.heartbeat_file.touch()

    def is_idle_for(self, seconds: float) -> bool:
        """Whether no job has been open for `seconds`. An empty queue alone does not show that."""
        with suppress(FidfleetError):
            totals, now = self._broker.totals(), time.monotonic()
            if totals.open_jobs and (totals.since_dispatch or 0) < self._broker.lease_seconds:
                self._last_work = now
            elif now - self._last_work >= seconds:
                self._last_work = now  # so that the store is not asked again for a while
                return not self._log.open_rounds()
        return False

    def report_death(self, task: Task, cause: str, timed_out: bool = False) -> str:
        """Count an attempt at the task whose child died, and free it. Return the full cause."""
        name, leases = self._config.name, self._leases()
        lease = next((each for each in leases if each.task == task), Lease(task, name))
        cause = cause if timed_out else lease.crash or cause
        kind: EventKind = "refused" if lease.preparing or lease.stalled else "crashed"
        event = Event(kind, self._broker.now(), redact(cause), task.name, name)
        with bound_contextvars(job=task.round.job, shard=task.id):
            log.error("%s", cause)
        can_use_store = True
        with suppress(Unavailable):
            if lease.stalled:
                is_recent = time.monotonic() - self._stalled_at < 2 * _MAX_PAUSE_SECONDS
                self._stalls = min(self._stalls + 1, 20) if is_recent else 1
                self._stalled_at = time.monotonic()
                pause = min(2 * self._broker.lease_seconds * 2**self._stalls, _MAX_PAUSE_SECONDS)
                self._broker.set_aside(name, Trouble("stalled", f"{cause}."), pause)
            for each in leases:
                if each is not lease:  # an earlier shard's upload died too, at no cost to it
                    self._broker.report(Report(each))
            self._broker.report(Report(lease, events=(event,)))
            can_use_store = "store" not in self._broker.troubles_of(name)
        try:
            if can_use_store:  # waiting for it would stop the heartbeat
                self._log.append(task.round, event)
        except FidfleetError as failure:
            log.warning("That could not be recorded: %s", failure)
        return cause

    def hand_back(self) -> None:
        """Leave the fleet once the child is dead, freeing its tasks without using an attempt."""
        with suppress(Unavailable):
            self._broker.forget([self._config.name])
            for lease in self._leases():
                self._broker.report(Report(lease))

    @cached_property
    def _log(self) -> JobLog:
        return JobLog(open_store(self._config.inputs.store.url))

    def _leases(self) -> list[Lease]:
        with suppress(Unavailable):
            return self._broker.leases_of(self._config.name)
        return []
