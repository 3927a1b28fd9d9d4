"""Runs the tasks of a worker, and handles each kind of failure."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from structlog.contextvars import bound_contextvars

from fidfleet_storage.backends.retrying import RetryingStore, RetryPolicy
from fidfleet_storage.backends.store import Store, open_store
from fidfleet_storage.errors import BadInput, FidfleetError, Missing, Unavailable, describe, redact
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import EventKind, Job, Round, ShardWork, Submission
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.shard_lookup import missing_outputs
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.lease import Abandoned, HeldLease
from fidfleet_workers.fleet.outcomes import Outcome, Report
from fidfleet_workers.fleet.state import Lease, Task
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.shard.sample_output import SampleOutput
from fidfleet_workers.shard.writer import BackgroundWriter
from fidfleet_workers.sources.inputs import Inputs

if TYPE_CHECKING:
    from fidfleet_workers.shard.runner import ShardRunner

log = logging.getLogger(__name__)

_OUTAGE_SECONDS = 600
_CANCEL_CHECK_SECONDS = 10


@dataclass(frozen=True)
class MetricHooks:
    """The two things that a worker needs from the orchestrator, whose package has the metrics.

    Attributes:
        reduce: Stores a job's result, computing on the device that is named last. If shards
            turn out to be damaged, it logs that in the given round and returns False.
        sample_outputs: The definitions of the per-sample outputs that a job's metrics declare.
    """

    reduce: Callable[[Job, Round, Inputs, str], bool]
    sample_outputs: Callable[[Job], Sequence[SampleOutput]]


@dataclass(frozen=True)
class WorkerConfig:
    """The settings of one worker.

    Attributes:
        name: Identifies the worker within its fleet.
        inputs: Where it finds inputs and weights. After the fork, the store is opened again.
        device: The torch device to compute on.
        cuda_graphs: Whether to run the networks as CUDA graphs.
        queues: The queues whose jobs it accepts.
        policy: Which of the users' code it may run.
        heartbeat_file: A file to touch at each heartbeat, for liveness probes.
        idle_seconds: It exits once no job has been open for this long. None means never.
    """

    name: str
    inputs: Inputs
    device: str
    cuda_graphs: bool
    queues: tuple[str, ...]
    policy: CodePolicy
    heartbeat_file: Path | None
    idle_seconds: float | None


class TaskRunner:
    """Runs tasks in the worker's child process.

    It opens the store and loads models on first use, so that this happens after the fork.
    """

    def __init__(self, config: WorkerConfig, broker: Broker, hooks: MetricHooks) -> None:
        self._config, self._broker, self._hooks = config, broker, hooks
        self._held: HeldLease | None = None
        self._writer, self._last_written = BackgroundWriter(), ""
        self._read_job = lru_cache(8)(self._read_job_from_store)

    def run(self, task: Task, report: Report) -> None:
        """Claim a task and do it. `report` is called once, when its outcome is known.

        This returns as soon as a shard is computed. A thread then stores it, still under its lease.
        """
        if self._last_written == task.id:  # it was sent twice
            self._writer.wait()
        lease = Lease(task, self._config.name)
        with bound_contextvars(job=task.round.job, shard="reduce" if task.is_reduce else task.id):
            try:
                last_holder = self._broker.claim(lease)
            except Unavailable as error:
                log.warning("%s", error)  # the dispatcher will send it again
                report("revoked", str(error))
                return
            if last_holder is None:
                report("revoked", "another worker has it")
                return
            self._held = held = HeldLease(self._broker, lease)
            with self._handling_outcome(held, report, is_upload=False):
                self._attempt(task, held, last_holder, report)

    @contextmanager
    def _handling_outcome(self, held: HeldLease, report: Report, is_upload: bool) -> Iterator[None]:
        """Log any failure of the block in the store, release the lease, and report the outcome."""
        task = held.lease.task
        outcome: tuple[Outcome, str] = "succeeded", "stored"
        try:
            yield
            if held.lease.storing and not is_upload:
                return  # the upload's thread has the lease now
        except Abandoned as reason:
            log.info("Stopped, because %s", reason)
            outcome = "revoked", str(reason)
        except FidfleetError as error:
            # Anything but bad input may go better on another worker, or later.
            kind: EventKind = "failed" if isinstance(error, BadInput | Missing) else "refused"
            log.error("%s", error)
            self._record(task, kind, str(error))
            outcome = "failed", str(error)
        except Exception as error:
            log.exception("The task crashed")
            if not is_upload:  # ending the process during an upload would fail the next task too
                # After a CUDA error nothing in this process can be trusted. The parent counts
                # the attempt, reads the cause from the lease, and starts a new child.
                held.update(crash=redact(describe(error)))
                os._exit(1)
            self._record(task, "crashed", describe(error))
            outcome = "failed", describe(error)
        held.release()
        report(*outcome)

    def _record(self, task: Task, kind: EventKind, message: str) -> None:
        with suppress(FidfleetError):
            self._log.record(task.round, kind, message, task.id, self._config.name)

    def _attempt(self, task: Task, held: HeldLease, last_holder: str, report: Report) -> None:
        if not self._log.is_open(task.round):
            raise Abandoned("its job has ended, or has been submitted again")
        job, submission, work = self._read_job(task.round)
        outputs = () if task.is_reduce else missing_outputs(self._log.store, work[task.id])
        if not (task.is_reduce or outputs):
            return
        if last_holder:
            self._log.record(task.round, "lost", "Its worker vanished.", task.id, last_holder)
        log.info("Started")
        if task.is_reduce:
            if not self._hooks.reduce(job, task.round, self._inputs, self._config.device):
                raise Abandoned("some shards are damaged, and must be computed again first")
            log.info("Finished in %.2f s", held.lease.seconds)
            return
        objects = self._compute(replace(work[task.id], outputs=outputs), job, submission, held)
        if self._writer.busy:
            # Another shard's slow upload must not cost this one an attempt.
            held.update(preparing=True)
            self._writer.wait()
        held.set_storing(submission.time_limit)
        store = self._retrying_store(partial(_report_outage, held))
        self._writer.write(store, objects, self._uploading(held, report))
        self._last_written = task.id

    def _compute(
        self, work: ShardWork, job: Job, submission: Submission, held: HeldLease
    ) -> list[tuple[str, bytes]]:
        declared = self._hooks.sample_outputs(job) if any(o.declared for o in work.outputs) else ()
        held.update(preparing=True)
        self._shard_runner.prepare(job.protocols)
        held.update(preparing=False)
        next_check = time.monotonic() + _CANCEL_CHECK_SECONDS

        def on_progress(images: int) -> None:
            nonlocal next_check
            held.progress(images, self._shard_runner.memory())
            if time.monotonic() > next_check:
                with suppress(Unavailable):
                    if not JobLog(self._store).has_open_round(job.id):
                        raise Abandoned("its job has ended")
                next_check = time.monotonic() + _CANCEL_CHECK_SECONDS

        computed = self._shard_runner.compute(
            work, job.protocols, submission.batch_size, on_progress, declared
        )
        # Encode before the upload, so that running out of memory is charged to this shard.
        return list(computed.objects())

    @contextmanager
    def _uploading(self, held: HeldLease, report: Report) -> Iterator[None]:
        with self._handling_outcome(held, report, is_upload=True):
            yield
            with suppress(Unavailable):
                self._broker.count_finished(held.lease)
            log.info("Finished in %.2f s", held.lease.seconds)

    def _read_job_from_store(self, round_: Round) -> tuple[Job, Submission, dict[str, ShardWork]]:
        job = documents.read(self._log.store, keys.job(round_.job), Job)
        return job, self._log.submission(round_), job.work()

    def _retrying_store(self, on_outage: Callable[[str], None]) -> Store:
        return RetryingStore(self._store, RetryPolicy(_OUTAGE_SECONDS, on_outage))

    @cached_property
    def _store(self) -> Store:
        """The store without retries. `_log.store` has them."""
        return open_store(self._config.inputs.store.url)

    @cached_property
    def _log(self) -> JobLog:
        return JobLog(self._retrying_store(lambda cause: _report_outage(self._held, cause)))

    @cached_property
    def _inputs(self) -> Inputs:
        return replace(self._config.inputs, store=self._log.store)

    @cached_property
    def _shard_runner(self) -> "ShardRunner":
        # Celery gives a child only seconds to start, and CUDA does not survive a fork.
        from fidfleet_workers.shard.runner import ShardRunner

        config = self._config
        return ShardRunner(config.device, self._inputs, config.policy, config.cuda_graphs)


def _report_outage(held: HeldLease | None, cause: str) -> None:
    log.warning("Waiting: %s", cause)
    if held:
        held.update(waiting_reason=cause)
