"""Runs a planned job: reuses what the store has, and passes the rest to an executor."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from fidfleet.plan.precision import check_recorded_precision
from fidfleet.plan.stager import InputStager
from fidfleet.results.labels import labelled
from fidfleet.run.executor import Executor
from fidfleet.run.fleet_executor import FleetExecutor
from fidfleet.run.labelling import record_label
from fidfleet.run.local_executor import LocalExecutor
from fidfleet.run.reuse import discard_samples, prepare_reuse
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import FidfleetError, Unavailable, describe
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.labels import JobLabel
from fidfleet_storage.records.result import Result, SetSummary, ShardCounts
from fidfleet_storage.records.sets import ImageSet
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.sources.names import printable

NO_LABEL = JobLabel()
RESUMES = "Finished shards are kept, and the same command resumes."


def run_job(
    job: Job,
    stager: InputStager,
    recompute: bool = False,
    executor: Executor | None = None,
    label: JobLabel = NO_LABEL,
) -> Result:
    """Compute whatever the store lacks for a job, and return the job's result.

    `stager` holds the inputs that planning collected. With `recompute`, the stored outputs of the
    samples are deleted first. The default `executor` is the fleet if a broker is set, and otherwise
    this process. `label` has the job's name and tags, which are stored with the time.
    """
    result, pending = work_left(job, stager, recompute)
    label = record_label(stager.store, job.id, label, is_done=result is not None)
    executor = executor or _executor(stager)
    try:
        if pending or result is None:
            with recording_failure(job, stager, executor):
                result = executor.run(job, pending)
        else:
            result = replace(result, shards=ShardCounts(0, len(job.work())))
    except KeyboardInterrupt:
        stager.progress.note(RESUMES)
        raise
    samples = _relabel(result.samples, job.samples)
    reference = _relabel(result.reference, job.reference)
    return labelled(replace(result, samples=samples, reference=reference), label)


def start_job(
    job: Job, stager: InputStager, recompute: bool = False, label: JobLabel = NO_LABEL
) -> None:
    """Like `run_job`, but return as soon as the job's input files are free to change."""
    result, pending = work_left(job, stager, recompute)
    record_label(stager.store, job.id, label, is_done=result is not None)
    if pending or result is None:
        with recording_failure(job, stager, executor := _executor(stager)):
            executor.start(job, pending)


@contextmanager
def recording_failure(job: Job, stager: InputStager, executor: Executor) -> Iterator[None]:
    """Forget the job's last failure in one process, and store any new one for `status` to show.

    Ctrl-C is not a failure, and a fleet keeps a log of its own.
    """
    JobLog(stager.store).clear_local_failure(job.id)
    try:
        yield
    except Exception as error:
        if not isinstance(executor, FleetExecutor):
            record_failure(stager.store, job, error)
        raise


def record_failure(store: Store, job: Job, error: Exception) -> None:
    """Store why a job failed outside a fleet, if the store allows. It never raises."""
    if not (isinstance(error, Unavailable) and store.url in str(error)):
        message = str(error) if isinstance(error, FidfleetError) else f"{describe(error)}."
        with suppress(Exception):
            JobLog(store).record_local_failure(job.id, printable(message))


def _executor(stager: InputStager) -> Executor:
    return FleetExecutor(stager) if stager.workspace.settings.broker else LocalExecutor(stager)


def work_left(job: Job, stager: InputStager, recompute: bool) -> tuple[Result | None, list[str]]:
    """Record the job, and return any reusable result and the ids of the shards to compute."""
    result, pending = prepare_reuse(job, stager)
    if recompute:
        _executor(stager).check(job)
        discard_samples(job.samples, stager.store)
        result, pending = prepare_reuse(job, stager)
    JobLog(stager.store).record_job(job)  # this also restores a damaged record
    check_recorded_precision(job, stager.store)
    return result, pending


def _relabel(summary: SetSummary, images: ImageSet) -> SetSummary:
    """Describe a set as this request gave it.

    Ids depend on content, so the stored result may come from the same images under another path.
    """
    return replace(
        summary,
        label=images.label,
        left_out=images.left_out,
        drawn_from=images.drawn_from,
        generator=images.generator,
    )
