"""Runs the tasks of a worker, and handles each kind of failure."""

import logging
import os
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from structlog.contextvars import bound_contextvars

from fidfleet_storage.backends.store import open_store
from fidfleet_storage.errors import (
    BadInput,
    FidfleetError,
    Missing,
    Unavailable,
    WorkerUnusable,
    describe,
    redact,
)
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import Event, EventKind, Job, Round, ShardWork, Submission
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.shard_lookup import missing_among
from fidfleet_storage.repositories.shard_parts import part_of
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.lease import Abandoned, HeldLease
from fidfleet_workers.fleet.outcomes import Outcome, Reporter
from fidfleet_workers.fleet.state import Lease, Task, Trouble
from fidfleet_workers.fleet.store_watch import StoreWatch
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.shard.earlier_samples import find_earlier
from fidfleet_workers.shard.sample_output import SampleOutput
from fidfleet_workers.shard.writer import BackgroundWriter
from fidfleet_workers.sources.inputs import Inputs

if TYPE_CHECKING:
    from fidfleet_workers.shard.extraction import ShardResult
    from fidfleet_workers.shard.runner import ShardRunner

log = logging.getLogger(__name__)

_CANCEL_CHECK_SECONDS = 10


@dataclass(frozen=True)
class MetricHooks:
    """The two things that a worker needs from the orchestrator, whose package has the metrics.

    Attributes:
        reduce: Stores a job's result, computing on the device that is named last. If shards
            turn out to be damaged, it instead returns an event for each.
        sample_outputs: The definitions of the per-sample outputs that a job's metrics declare.
    """

    reduce: Callable[[Job, Round, Inputs, str], Sequence[Event]]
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


class _Closed(Abandoned):
    """The task's round is no longer open."""


class _Damaged(Abandoned):
    """A reduce has found shards that must be computed again first. It has an event for each."""

    def __init__(self, events: Sequence[Event]) -> None:
        super().__init__("some shards are damaged, and must be computed again first")
        self.events = events


class TaskRunner:
    """Runs tasks in the worker's child process.

    It opens the store and loads models on first use, so that this happens after the fork.
    """

    def __init__(self, config: WorkerConfig, broker: Broker, hooks: MetricHooks) -> None:
        self._config, self._broker, self._hooks = config, broker, hooks
        self._held: HeldLease | None = None
        self._writer, self._last_written = BackgroundWriter(), ""
        self._read_job = lru_cache(8)(self._read_job_from_store)

    def run(self, task: Task, report: Reporter) -> None:
        """Claim a task and do it. `report` is called once, when its outcome is known.

        This returns as soon as a shard is computed. A thread then stores it, still under its lease.
        """
        if self._last_written == task.id:  # one worker holds only one lease of a shard
            self._writer.wait()
        lease = Lease(task, self._config.name)
        with bound_contextvars(job=task.round.job, shard="reduce" if task.is_reduce else task.id):
            try:
                watch = self._watch
                if not self._broker.claim(lease):
                    report("revoked", "it was withdrawn, or sent twice")
                    return
            except FidfleetError as error:
                log.warning("%s", error)  # the dispatcher will send it again
                report("revoked", str(error))
                return
            self._held = held = HeldLease(self._broker, lease, lambda: watch.answered)
            with self._handling_outcome(held, report, is_upload=False):
                self._attempt(task, held, report)

    @contextmanager
    def _handling_outcome(
        self, held: HeldLease, report: Reporter, is_upload: bool
    ) -> Iterator[None]:
        """Log any failure of the block in the store, release the lease, and report the outcome."""
        task, events, is_closed = held.lease.task, list[Event](), False
        outcome: tuple[Outcome, str] = "succeeded", "stored"
        try:
            yield
            if held.lease.storing and not is_upload:
                return  # the upload's thread has the lease now
        except Abandoned as reason:
            log.info("Stopped, because %s", reason)
            outcome, is_closed = ("revoked", str(reason)), isinstance(reason, _Closed)
            events += reason.events if isinstance(reason, _Damaged) else ()
        except FidfleetError as error:
            log.error("%s", error)
            outcome = "failed", str(error)
            # If the store fails this worker whatever it asks, that says nothing about the job.
            if not self._watch.is_suspect or self._watch.probe():
                # Anything but bad input may go better on another worker, or later.
                kind: EventKind = "failed" if isinstance(error, BadInput | Missing) else "refused"
                events.append(self._event(task, kind, str(error)))
        except Exception as error:
            log.exception("The task crashed")
            if not is_upload:  # ending the process during an upload would fail the next task too
                # After a CUDA error nothing in this process can be trusted. The parent counts
                # the attempt, reads the cause from the lease, and starts a new child.
                held.update(crash=redact(describe(error)))
                os._exit(1)
            events.append(self._event(task, "crashed", describe(error)))
            outcome = "failed", describe(error)
        with suppress(FidfleetError):
            for event in events:
                self._log.append(task.round, event)
        held.release(outcome[0] == "succeeded", events, is_closed)
        report(*outcome)

    def _event(self, task: Task, kind: EventKind, message: str) -> Event:
        return Event(kind, self._broker.now(), redact(message), task.name, self._config.name)

    def _attempt(self, task: Task, held: HeldLease, report: Reporter) -> None:
        if not self._log.is_open(task.round):
            raise _Closed("its job has ended, or has been submitted again")
        job, submission, shards = self._read_job(task.round)
        if task.is_reduce:
            log.info("Started")
            if damage := self._hooks.reduce(job, task.round, self._inputs, self._config.device):
                raise _Damaged([replace(event, time=self._broker.now()) for event in damage])
            log.info("Finished in %.2f s", held.lease.seconds)
            return
        present = self._log.store.keys(keys.shard(task.id))
        work = replace(shards[task.id], outputs=missing_among(present, shards[task.id]))
        if task.part:
            work = part_of(work, range(*task.part))
            work = replace(work, outputs=missing_among(present, work))
        if not work.outputs:
            return
        log.info("Started")
        parts = [] if task.part else list(filter(keys.is_part, present))
        compute = partial(self._compute, job, submission, held)
        if parts and not find_earlier(self._log.store, work, job.protocols):
            from fidfleet_workers.shard.parts import join_parts  # torch is slow to import

            computed = join_parts(self._log.store, work, present, compute)
        else:
            computed = compute(work)
        self._upload(computed, present, parts, held, report)

    def _compute(
        self, job: Job, submission: Submission, held: HeldLease, work: ShardWork
    ) -> "ShardResult":
        declared = self._hooks.sample_outputs(job) if any(o.declared for o in work.outputs) else ()
        held.update(preparing=True)
        self._shard_runner.prepare(job.protocols)
        held.update(preparing=False)
        next_check = time.monotonic() + _CANCEL_CHECK_SECONDS

        def on_progress(images: int) -> None:
            nonlocal next_check
            held.progress(images, self._shard_runner.memory())
            if time.monotonic() > next_check:
                if self._has_ended(job):
                    raise Abandoned("its job has ended")
                next_check = time.monotonic() + _CANCEL_CHECK_SECONDS

        return self._shard_runner.compute(
            work, job.protocols, submission.batch_size, on_progress, declared
        )

    def _has_ended(self, job: Job) -> bool:
        """Ask the store whether a job was cancelled, unless a dispatcher is there to say so."""
        with suppress(Unavailable):
            if not self._broker.has_dispatcher():
                return not JobLog(self._watch.store(log.debug, seconds=0)).has_open_round(job.id)
        return False

    def _upload(
        self,
        computed: "ShardResult",
        present: Container[str],
        parts: Sequence[str],
        held: HeldLease,
        report: Reporter,
    ) -> None:
        """Start to store the outputs that are not `present`, and then to delete the `parts`."""
        # Encode before the upload, so that running out of memory is charged to this shard.
        objects = [(key, data) for key, data in computed.objects() if key not in present]
        if self._writer.busy:
            # Another shard's slow upload must not cost this one an attempt.
            held.update(preparing=True)
            self._writer.wait()
        held.update(storing=True, preparing=False)
        largest = max(len(data) for _, data in objects)
        store = self._watch.store(partial(_report_outage, held), upload=largest)

        def on_taken() -> None:
            if computed.provenance.noise_batch_size:  # the other worker's samples may differ
                raise Abandoned("another worker is storing it")

        @contextmanager
        def uploading() -> Iterator[None]:
            with self._handling_outcome(held, report, is_upload=True):
                yield
                log.info("Finished in %.2f s", held.lease.seconds)
                with suppress(FidfleetError):  # gc deletes any that are left
                    list(prefetch_map(store.delete, parts, 8))

        self._writer.write(store, objects, uploading(), on_taken)
        self._last_written = held.lease.task.id

    def _read_job_from_store(self, round_: Round) -> tuple[Job, Submission, dict[str, ShardWork]]:
        job = documents.read(self._log.store, keys.job(round_.job), Job)
        return job, self._log.submission(round_), job.work()

    @cached_property
    def _watch(self) -> StoreWatch:
        config, broker = self._config, self._broker
        try:
            return StoreWatch(open_store(config.inputs.store.url), broker, config.name)
        except FidfleetError as error:  # as when its credentials cannot be fetched
            broker.set_aside(config.name, Trouble("store", str(error)), broker.lease_seconds)
            raise

    @cached_property
    def _log(self) -> JobLog:
        return JobLog(self._watch.store(lambda cause: _report_outage(self._held, cause)))

    @cached_property
    def _inputs(self) -> Inputs:
        return replace(self._config.inputs, store=self._log.store)

    @cached_property
    def _shard_runner(self) -> "ShardRunner":
        # Celery gives a child only seconds to start, and CUDA does not survive a fork.
        from fidfleet_workers.shard.runner import ShardRunner

        config = self._config
        try:
            return ShardRunner(config.device, self._inputs, config.policy, config.cuda_graphs)
        except WorkerUnusable as error:  # the parent then checks the device until it works
            trouble = Trouble("device", str(error))
            self._broker.set_aside(config.name, trouble, 4 * self._broker.lease_seconds)
            raise


def _report_outage(held: HeldLease | None, cause: str) -> None:
    log.warning("Waiting: %s", cause)
    if held:
        held.wait(cause)
