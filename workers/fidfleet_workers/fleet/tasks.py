"""What a worker does with a task, and what it makes of each kind of failure."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING

from fidfleet_storage.backends.retrying import RetryingStore, RetryPolicy
from fidfleet_storage.backends.store import Store, open_store
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.errors import BadInput, FidfleetError, Missing, Unavailable, describe, redact
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import EventKind, Job, Round, ShardWork, Submission
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.outputs import missing_outputs
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.lease import Abandoned, HeldLease
from fidfleet_workers.fleet.state import Lease, Task
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.networks.weights import WeightsFinder
from fidfleet_workers.runtime.logs import log_context
from fidfleet_workers.sources.inputs import Inputs

if TYPE_CHECKING:
    from fidfleet_workers.shard.runner import ShardRunner

log = logging.getLogger(__name__)

_OUTAGE_SECONDS = 600
_CANCEL_CHECK_SECONDS = 10

Reduce = Callable[[Job, Round, WeightsFinder, str], None]
"""The orchestrator's part: given the device last, it stores the result or logs what is damaged."""


@dataclass(frozen=True)
class WorkerConfig:
    name: str
    store: str
    cache: Cache
    device: str
    cuda_graphs: bool
    queues: tuple[str, ...]
    policy: CodePolicy
    weights: tuple[Path, ...]
    weights_mirror: str | None
    heartbeat_file: Path | None
    idle_seconds: float | None  # after which it ends, if no job is open


class TaskRunner:
    """Lives in the pool's child. It connects and loads on first use, which is after the fork."""

    def __init__(self, config: WorkerConfig, broker: Broker, reduce: Reduce) -> None:
        self._config, self._broker, self._reduce = config, broker, reduce
        self._held: HeldLease | None = None
        self._upload: Thread | None = None
        self._read_job = lru_cache(8)(self._read_job_from_store)

    def run(self, task: Task) -> None:
        """Returns once a shard is computed. It is stored, under its lease, beside the next."""
        if self._upload and self._upload.name == task.id:  # it was sent twice
            self._upload.join()
        lease = Lease(task, self._config.name)
        with log_context({"job": task.round.job, "shard": "reduce" if task.is_reduce else task.id}):
            try:
                predecessor = self._broker.claim(lease)
            except Unavailable as error:
                log.warning("%s", error)  # the dispatcher will send it again
                return
            if predecessor is None:
                return
            self._held = held = HeldLease(self._broker, lease)
            with self._reporting(held):
                self._attempt(task, held, predecessor)
            if not held.lease.storing:
                held.release()

    @contextmanager
    def _reporting(self, held: HeldLease) -> Iterator[None]:
        task = held.lease.task
        try:
            yield
        except Abandoned as reason:
            log.info("Stopped, because %s", reason)
        except FidfleetError as error:
            # Anything but bad input may go better on another worker, or later.
            kind: EventKind = "failed" if isinstance(error, BadInput | Missing) else "refused"
            log.error("%s", error)
            self._record(task, kind, str(error))
        except Exception as error:
            log.exception("The task crashed")
            if held.lease.storing:  # ending the process would put the blame on the next task
                self._record(task, "crashed", describe(error))
                return
            # After a CUDA error nothing in this process can be trusted. The parent counts
            # the attempt, reads the cause from the lease, and starts a new child.
            held.set_trouble(redact(describe(error)))
            os._exit(1)

    def _record(self, task: Task, kind: EventKind, message: str) -> None:
        with suppress(FidfleetError):
            self._log.record(task.round, kind, message, task.id, self._config.name)

    def _attempt(self, task: Task, held: HeldLease, predecessor: str) -> None:
        if not self._log.is_open(task.round):
            return
        job, submission, work = self._read_job(task.round)
        outputs = () if task.is_reduce else missing_outputs(self._log.store, work[task.id])
        if not (task.is_reduce or outputs):
            return
        if predecessor:
            self._log.record(task.round, "lost", "Its worker vanished.", task.id, predecessor)
        log.info("Started")
        if task.is_reduce:
            self._reduce(job, task.round, self._weights, self._config.device)
            log.info("Finished in %.2f s", held.lease.seconds)
            return
        objects = self._compute(replace(work[task.id], outputs=outputs), job, submission, held)
        if self._upload and self._upload.is_alive():
            # Another shard's slow upload must not cost this one an attempt.
            held.set_preparing(True)
            self._upload.join()
        held.set_storing(submission.time_limit)
        storing = partial(copy_context().run, self._store, objects, held)
        self._upload = Thread(target=storing, name=task.id, daemon=True)
        self._upload.start()

    def _compute(
        self, work: ShardWork, job: Job, submission: Submission, held: HeldLease
    ) -> dict[str, bytes]:
        held.set_preparing(True)
        self._shards.prepare(job.protocols)
        held.set_preparing(False)
        next_check = time.monotonic() + _CANCEL_CHECK_SECONDS

        def on_progress(images: int) -> None:
            nonlocal next_check
            held.progress(images, self._shards.memory())
            if time.monotonic() > next_check:
                with suppress(Unavailable):
                    if not self._impatient_log.is_wanted(job.id):
                        raise Abandoned("its job has ended")
                next_check = time.monotonic() + _CANCEL_CHECK_SECONDS

        computed = self._shards.compute(work, job.protocols, submission.batch_size, on_progress)
        # Encoded here: if that takes more memory than there is, this shard should get the blame.
        return dict(computed.objects())

    def _store(self, objects: dict[str, bytes], held: HeldLease) -> None:
        store = self._retrying_store(partial(_report_outage, held))
        with self._reporting(held):
            for key, data in objects.items():
                store.create(key, data)
            with suppress(Unavailable):
                self._broker.count_finished(held.lease)
            log.info("Finished in %.2f s", held.lease.seconds)
        held.release()

    def _read_job_from_store(self, of: Round) -> tuple[Job, Submission, dict[str, ShardWork]]:
        job = documents.read(self._log.store, keys.job(of.job), Job)
        return job, self._log.submission(of), job.work()

    def _retrying_store(self, on_outage: Callable[[str], None]) -> Store:
        return RetryingStore(self._impatient_log.store, RetryPolicy(_OUTAGE_SECONDS, on_outage))

    @cached_property
    def _impatient_log(self) -> JobLog:
        return JobLog(open_store(self._config.store))

    @cached_property
    def _log(self) -> JobLog:
        return JobLog(self._retrying_store(lambda cause: _report_outage(self._held, cause)))

    @cached_property
    def _weights(self) -> WeightsFinder:
        inputs = Inputs(self._log.store, self._config.cache)
        return WeightsFinder(inputs, self._config.weights, self._config.weights_mirror)

    @cached_property
    def _shards(self) -> "ShardRunner":
        # Celery gives a child only seconds to start, and CUDA does not survive a fork.
        from fidfleet_workers.shard.runner import ShardRunner

        config = self._config
        return ShardRunner(config.device, self._weights, config.policy, config.cuda_graphs)


def _report_outage(held: HeldLease | None, cause: str) -> None:
    log.warning("Waiting: %s", cause)
    if held:
        held.set_trouble(cause)
