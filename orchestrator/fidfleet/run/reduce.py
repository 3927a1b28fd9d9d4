"""The reduce step: merges a job's stored shards, computes its metrics, and stores the result."""

import time
from contextlib import AbstractContextManager
from itertools import compress

from fidfleet.metrics.metric import Metric, MetricInputs
from fidfleet.metrics.registry import is_built_in, metrics_of
from fidfleet.results.features import StoredFeatures, metric_inputs
from fidfleet.results.set_checks import check_set
from fidfleet.results.summary import notes_on, package_versions, summarise_set
from fidfleet.results.superseding import recorded_faults
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, FidfleetError, Missing, describe
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import Event, Job, Round, ShardWork
from fidfleet_storage.records.result import MetricValue, ProtocolScore, Result, ShardCounts
from fidfleet_storage.repositories.influences import write_influences
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.outputs import read_output
from fidfleet_storage.repositories.shard_lookup import SMALL_JOB, stored_times
from fidfleet_workers.runtime.cpus import limit_blas_threads
from fidfleet_workers.sources.inputs import Inputs


def reduce_job(
    job: Job, shards: ShardCounts, inputs: Inputs, device: str | None
) -> Result | list[Event]:
    """Compute a job's result from its shards, and store it. Every executor ends with this step.

    Args:
        job: A job whose shards have all been stored.
        shards: How many shards were computed and reused, which the result records.
        inputs: Provides the store, and the network's weights for the metrics that need them.
        device: The torch device for heavy arithmetic.

    Returns:
        The result. If outputs turn out to be damaged or deleted, it instead returns a "damaged"
        event for each shard that the executor must compute again. `dispatch.policy.failure` decides
        when to give up.
    """
    try:
        with _limit_blas_threads():
            result = _reduce(job, shards, inputs, device)
    except Missing as error:
        cause = "Its stored output was damaged or deleted."
        if lost := _find_lost(inputs.store, job):
            return [Event("damaged", time.time(), cause, shard) for shard in lost]
        # Nothing is missing now, so another process has just repaired it. Retry only the reduce.
        return [Event("damaged", time.time(), str(error), job.id)]
    documents.write(inputs.store, keys.result(job.id), result)
    return result


def reduce_round(job: Job, round_: Round, inputs: Inputs, device: str) -> list[Event]:
    """Run the reduce as a worker's task, for one round (submission) of the job.

    On success it closes the round and returns nothing. Otherwise it returns what `reduce_job` does.
    """
    log = JobLog(inputs.store)
    if not log.store.exists(keys.result(job.id)):
        outcome = reduce_job(job, _shard_counts(job, round_, log), inputs, device)
        if not isinstance(outcome, Result):
            return outcome
    log.close(round_)
    return []


def _shard_counts(job: Job, round_: Round, log: JobLog) -> ShardCounts:
    work, reused = job.work(), log.submission(round_).reused
    if len(work) > SMALL_JOB:  # it was submitted before its shards were looked up
        (submission,) = log.store.objects(keys.submission(round_))
        times = stored_times(log.store, work).values()
        reused = sum(each is not None and each < submission.modified for each in times)
    return ShardCounts(len(work) - reused, reused)


def merge_and_check(stored: StoredFeatures) -> None:
    """Merge the moments of a set's shards, and refuse the set if they show a fault together.

    The merged Gaussian stays in `stored.factored`, where the metrics find it. A fault that shows
    only in a whole set is, for example, a wrong pixel range or a few images of another size.
    """
    with _limit_blas_threads():
        _ = stored.factored  # reads every shard, and collects their provenances too
    check_set(stored.images, stored.provenances["features"], stored.inputs)


def _limit_blas_threads() -> AbstractContextManager[None]:
    import scipy.linalg  # noqa: F401  (SciPy's own BLAS can be limited only once it is loaded)

    return limit_blas_threads()


def _reduce(job: Job, shards: ShardCounts, inputs: Inputs, device: str | None) -> Result:
    faults_seen = recorded_faults(inputs.store, job.samples.id, job.reference.id)
    metrics, scores, provenances = metrics_of(job), list[ProtocolScore](), []
    for protocol in job.protocols:
        samples = StoredFeatures(inputs, job.samples, protocol)
        reference = StoredFeatures(inputs, job.reference, protocol, is_reference=True)
        samples.planned, reference.planned = job.sample_outputs, job.reference_outputs
        reference.keeps_rows = any(metric.needs_reference_images for metric in metrics)
        merge_and_check(samples)
        if not job.is_for_board:
            merge_and_check(reference)
        sets = metric_inputs(samples, reference, device, job.forecast)
        values = {metric.name: _evaluate(metric, sets) for metric in metrics}
        used_tf32 = samples.used_tf32 or reference.used_tf32
        scores.append(ProtocolScore(protocol.as_computed(used_tf32), values))
        for layer in (*reference.provenances.values(), *samples.provenances.values()):
            provenances += layer
        if protocol is job.protocols[0]:  # the sets are described under the main protocol
            summaries = summarise_set(samples), summarise_set(reference)
            of_samples = samples.provenances["features"]
            if job.samples.generator and (job.samples.kind == "live" or job.forecast):
                influences = {m.name: m.influence(sets) for m in metrics if m.influence}
                write_influences(inputs.store, job.id, influences)
    if job.is_for_board:  # which has only one protocol
        from fidfleet.report.images import make_report_images  # matplotlib is slow to import

        documents.write(inputs.store, keys.report_images(job.id), make_report_images(job, sets))
    notes = notes_on(job, scores, of_samples, provenances)
    first, *others = scores
    return Result(
        job=job.id,
        protocol=first.protocol,
        metrics=first.metrics,
        other_protocols=tuple(others),
        samples=summaries[0],
        reference=summaries[1],
        shards=shards,
        devices=tuple(sorted({each.device for each in provenances})),
        versions=package_versions(provenances),
        notes=tuple(dict.fromkeys(notes)),
        faults_seen=tuple(faults_seen),
    )


def _evaluate(metric: Metric, sets: MetricInputs) -> MetricValue:
    """Compute one metric.

    An exception in a plug-in becomes `BadInput`, so that it is reported once instead of being
    retried like a worker's crash.
    """
    try:
        return metric.evaluate(sets)
    except Exception as error:
        if isinstance(error, FidfleetError | MemoryError) or is_built_in(metric):
            raise
        raise BadInput(
            f"The metric {metric.name} failed ({describe(error)}). Fix it, or leave it out."
        ) from error


def _find_lost(store: Store, job: Job) -> list[str]:
    """Return the ids of the shards that have a damaged or deleted output.

    Every output is read, which discards the damaged ones, so that one round of repairs is enough.
    """

    def is_lost(work: ShardWork) -> bool:
        lost = False
        for output in work.outputs:
            try:
                read_output(store, work.shard.id, output, work.precision).file.close()
            except Missing:
                lost = True
        return lost

    work = job.work()
    return list(compress(work, prefetch_map(is_lost, work.values(), 2)))
