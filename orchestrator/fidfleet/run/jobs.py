"""Runs a planned job: reuses what the store has, and passes the rest to an executor."""

from dataclasses import replace

from fidfleet.plan.stager import InputStager
from fidfleet.run.executor import Executor
from fidfleet.run.fleet_executor import FleetExecutor
from fidfleet.run.local_executor import LocalExecutor
from fidfleet.run.reuse import discard_samples, prepare_reuse
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result, SetSummary, ShardCounts
from fidfleet_storage.records.sets import ImageSet
from fidfleet_storage.repositories.joblog import JobLog


def run_job(
    job: Job, stager: InputStager, recompute: bool = False, executor: Executor | None = None
) -> Result:
    """Compute whatever the store lacks for a job, and return the job's result.

    `stager` holds the inputs that planning collected. With `recompute`, the stored outputs of the
    samples are deleted first. The default `executor` is the fleet if a broker is set, and otherwise
    this process.
    """
    result, pending = _work_left(job, stager, recompute)
    try:
        if pending or result is None:
            result = (executor or _executor(stager)).run(job, pending)
        else:
            result = replace(result, shards=ShardCounts(0, len(job.work())))
    except KeyboardInterrupt:
        stager.progress.note("Finished shards are kept, and the same command resumes.")
        raise
    samples = _relabel(result.samples, job.samples)
    reference = _relabel(result.reference, job.reference)
    return replace(result, samples=samples, reference=reference)


def start_job(job: Job, stager: InputStager, recompute: bool = False) -> None:
    """Like `run_job`, but return as soon as the job's input files are free to change."""
    result, pending = _work_left(job, stager, recompute)
    if pending or result is None:
        _executor(stager).start(job, pending)


def _executor(stager: InputStager) -> Executor:
    return FleetExecutor(stager) if stager.workspace.settings.broker else LocalExecutor(stager)


def _work_left(job: Job, stager: InputStager, recompute: bool) -> tuple[Result | None, list[str]]:
    """Return the reusable result, if there is one, and the ids of the shards to compute."""
    result, pending = prepare_reuse(job, stager)
    if recompute:
        _executor(stager).check(job)
        discard_samples(job.samples, stager.store)
        result, pending = prepare_reuse(job, stager)
    if result:
        JobLog(stager.store).record_job(job)  # restores the job's record if it is damaged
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
