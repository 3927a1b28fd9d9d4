"""Runs a planned job, here or on a fleet."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

from fidfleet.plan.desk import Desk
from fidfleet.reduce import ShardsLost, reduce_job
from fidfleet_storage import documents, keys
from fidfleet_storage.errors import JobFailed, Missing
from fidfleet_storage.joblog import JobLog
from fidfleet_storage.outputs import missing_outputs, unfinished
from fidfleet_storage.records.job import Job, Round, Submission, Work
from fidfleet_storage.records.result import Result, SetSummary, ShardCounts
from fidfleet_storage.records.sets import ImageSet
from fidfleet_storage.store import Store

_REPAIRS = 3


def run_job(job: Job, desk: Desk) -> Result:
    """Compute whatever the store lacks, and return the result as this call saw it."""
    result, pending = _take_stock(job, desk)
    computed, on_fleet = len(pending), bool(desk.workspace.settings.broker)
    try:
        if (pending or result is None) and on_fleet:
            from fidfleet.dispatch.follow import follow  # Celery is slow to import

            result = follow(desk.workspace, _submit(job, pending, desk), desk.progress)
        elif pending or result is None:
            result, computed = _run_here(job, pending, desk)
    except KeyboardInterrupt:
        still_open = f" The job stays open until: fidfleet cancel {job.id}" * on_fleet
        desk.progress.note(f"Finished shards are kept, and the same command resumes.{still_open}")
        raise
    return replace(
        result,
        shards=ShardCounts(computed, len(job.work()) - computed),
        samples=_as_named_now(result.samples, job.samples),
        reference=_as_named_now(result.reference, job.reference),
    )


def start_job(job: Job, desk: Desk) -> None:
    """Hand a job to the fleet, or with none run it here. Its inputs are then free to change."""
    if not desk.workspace.settings.broker:
        run_job(job, desk)
        return
    result, pending = _take_stock(job, desk)
    if pending or result is None:
        _submit(job, pending, desk)


def _take_stock(job: Job, desk: Desk) -> tuple[Result | None, list[str]]:
    """A job with a result may still lack shards, after gc or damage. Asking again mends it."""
    desk.pin(job)
    store = desk.workspace.patient_store
    return stored_result(store, job.id), list(unfinished(store, job.work()))


def _submit(job: Job, pending: list[str], desk: Desk) -> Round:
    store, settings = desk.workspace.patient_store, desk.workspace.settings
    desk.stage()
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


def stored_result(store: Store, job_id: str) -> Result | None:
    try:
        return documents.read(store, keys.result(job_id), Result)
    except Missing:
        return None


def record_job(store: Store, job: Job) -> None:
    with suppress(Missing):
        documents.read(store, keys.job(job.id), Job)
        return
    documents.write(store, keys.job(job.id), job)


def _run_here(job: Job, pending: list[str], desk: Desk) -> tuple[Result, int]:
    store, settings = desk.workspace.patient_store, desk.workspace.settings
    record_job(store, job)
    work, computed = job.work(), set[str]()
    for _ in range(_REPAIRS):
        if pending:
            _compute_here(job, [work[shard] for shard in pending], desk)
            computed.update(pending)
        try:
            counts = ShardCounts(len(computed), len(work) - len(computed))
            return reduce_job(job, counts, desk.weights, settings.device), len(computed)
        except ShardsLost as lost:
            desk.progress.note(str(lost))
            pending = lost.shards
    raise JobFailed(
        f"Objects in {store.url} are damaged as fast as they are written. Check its disk."
    )


def _compute_here(job: Job, pending: list[Work], desk: Desk) -> None:
    from fidfleet_workers.generators.user_code import CodePolicy
    from fidfleet_workers.shard import ShardRunner  # torch is slow to import

    store, settings = desk.workspace.patient_store, desk.workspace.settings
    total = sum(each.shard.count for each in job.work().values())
    done = total - sum(each.shard.count for each in pending)
    storing: Future[None] | None = None
    with (
        closing(
            ShardRunner(settings.device, desk.weights, CodePolicy(), settings.cuda_graphs)
        ) as runner,
        ThreadPoolExecutor(1) as writer,  # waits on leaving, so Ctrl-C keeps a finished shard
        desk.progress.stage("Scoring", total, done),
    ):
        # Samples go first: a bad checkpoint shows at once, and is read before it can change.
        for each in sorted(pending, key=lambda each: each.images is job.reference):
            computed = runner.compute(
                replace(each, outputs=missing_outputs(store, each) or each.outputs),
                job.protocols,
                settings.batch_size,
                lambda images: desk.progress.advance_to(done + images),  # noqa: B023
            )
            done += each.shard.count
            if storing:
                storing.result()
            storing = writer.submit(computed.store_in, store)
    if storing:
        storing.result()


def _as_named_now(summary: SetSummary, images: ImageSet) -> SetSummary:
    """The same images may have been scored before, from another place."""
    return replace(
        summary,
        label=images.label,
        left_out=images.left_out,
        drawn_from=images.drawn_from,
        generator=images.generator,
    )
