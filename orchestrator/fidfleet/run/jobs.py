"""Runs a planned job, here or on a fleet."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

from fidfleet.plan.stager import InputStager
from fidfleet.results.features import StoredSet
from fidfleet.run.reduce import ShardsLost, check_stored, reduce_job
from fidfleet.run.reuse import check_store
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import JobFailed, Missing
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Job, Round, ShardWork, Submission
from fidfleet_storage.records.result import Result, SetSummary, ShardCounts
from fidfleet_storage.records.sets import ImageSet
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.outputs import missing_outputs

_REPAIRS = 3


def run_job(job: Job, stager: InputStager) -> Result:
    """Compute whatever the store lacks, and return the result as this call saw it."""
    result, pending = check_store(job, stager)
    if result:
        record_job(stager.workspace.retrying_store, job)  # in case it has been damaged
    computed, on_fleet = len(pending), bool(stager.workspace.settings.broker)
    try:
        if (pending or result is None) and on_fleet:
            from fidfleet.dispatch.follow import follow  # Celery is slow to import

            result = follow(stager.workspace, _submit(job, pending, stager), stager.progress)
        elif pending or result is None:
            result, computed = _run_here(job, pending, stager)
    except KeyboardInterrupt:
        still_open = f" The job stays open until: fidfleet cancel {job.id}" * on_fleet
        stager.progress.note(f"Finished shards are kept, and the same command resumes.{still_open}")
        raise
    return replace(
        result,
        shards=ShardCounts(computed, len(job.work()) - computed),
        samples=_as_named_now(result.samples, job.samples),
        reference=_as_named_now(result.reference, job.reference),
    )


def start_job(job: Job, stager: InputStager) -> None:
    """Hand a job to the fleet, or with none run it here. Its inputs are then free to change."""
    if not stager.workspace.settings.broker:
        run_job(job, stager)
        return
    result, pending = check_store(job, stager)
    if pending or result is None:
        _submit(job, pending, stager)


def _submit(job: Job, pending: list[str], stager: InputStager) -> Round:
    store, settings = stager.workspace.retrying_store, stager.workspace.settings
    stager.stage()
    record_job(store, job)
    submission = Submission(
        time=time.time(),
        queue=settings.queue,
        priority=settings.priority,
        time_limit=settings.time_limit,
        batch_size=settings.batch_size,
        reused=len(job.work()) - len(pending),
    )
    return JobLog(store).open(job.id, submission)


def record_job(store: Store, job: Job) -> None:
    documents.write_or_restore(store, keys.job(job.id), job)


def _run_here(job: Job, pending: list[str], stager: InputStager) -> tuple[Result, int]:
    store, settings = stager.workspace.retrying_store, stager.workspace.settings
    record_job(store, job)
    work, computed = job.work(), set[str]()
    for _ in range(_REPAIRS):
        if pending:
            _compute_here(job, [work[shard] for shard in pending], stager)
            computed.update(pending)
        try:
            counts = ShardCounts(len(computed), len(work) - len(computed))
            return reduce_job(job, counts, stager.weights, settings.device), len(computed)
        except ShardsLost as lost:
            stager.progress.note(str(lost))
            pending = lost.shards
    raise JobFailed(
        f"Objects in {store.url} are damaged as fast as they are written. Check its disk."
    )


def _compute_here(job: Job, pending: list[ShardWork], stager: InputStager) -> None:
    from fidfleet_workers.generators.user_code import CodePolicy
    from fidfleet_workers.shard.runner import ShardRunner  # torch is slow to import

    store, settings = stager.workspace.retrying_store, stager.workspace.settings
    total = sum(each.shard.count for each in job.work().values())
    done = total - sum(each.shard.count for each in pending)
    samples = [each for each in pending if each.images is job.samples]
    reference = [each for each in pending if each.images is not job.samples]
    runner = ShardRunner(settings.device, stager.weights, CodePolicy(), settings.cuda_graphs)

    def compute(part: list[ShardWork]) -> None:
        nonlocal done
        storing: Future[None] | None = None
        # The writer is waited for on leaving, so Ctrl-C keeps a finished shard.
        with ThreadPoolExecutor(1) as writer:
            for each in part:
                computed = runner.compute(
                    replace(each, outputs=missing_outputs(store, each) or each.outputs),
                    job.protocols,
                    settings.batch_size,
                    lambda images: stager.progress.advance_to(done + images),  # noqa: B023
                )
                done += each.shard.count
                if storing:
                    storing.result()
                storing = writer.submit(computed.store_in, store)
        if storing:
            storing.result()

    with closing(runner), stager.progress.stage("Scoring", total, done):
        if not (samples and job.samples.generator):
            compute(samples + reference)
            return
        # Sampling costs the most, so whatever else can fail does so first, the quickest first.
        runner.prepare(job.protocols)
        runner.try_generator(job.samples.generator, 0, None)
        compute(reference)
        if not job.exhibits:
            with suppress(Missing):  # the reduce will have it computed again
                stored = StoredSet(store, job.reference, job.protocols[0], keeps_factor=True)
                check_stored(stored, stager.weights)
        compute(samples)


def _as_named_now(summary: SetSummary, images: ImageSet) -> SetSummary:
    """The same images may have been scored before, from another place."""
    return replace(
        summary,
        label=images.label,
        left_out=images.left_out,
        drawn_from=images.drawn_from,
        generator=images.generator,
    )
