"""The reduce: merges a job's stored shards, computes its metrics, and stores the result."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager

import scipy

from fidfleet.metrics.metric import Metric, MetricInputs
from fidfleet.metrics.registry import is_built_in, metrics_of
from fidfleet.results.features import StoredFeatures, metric_inputs
from fidfleet.results.notes import notes_on
from fidfleet.results.set_checks import check_set, resolutions
from fidfleet.results.superseding import recorded_faults
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, FidfleetError, Missing, describe
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import Event, Job, Round, ShardWork
from fidfleet_storage.records.result import (
    MetricValue,
    ProtocolScore,
    Provenance,
    Result,
    SetSummary,
    ShardCounts,
)
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.outputs import read_output
from fidfleet_workers.runtime.cpus import limit_blas_threads
from fidfleet_workers.sources.inputs import Inputs


def reduce_job(
    job: Job, shards: ShardCounts, inputs: Inputs, device: str | None
) -> Result | list[Event]:
    """Compute a job's result, and store it. Every executor ends with this.

    Args:
        job: One whose shards have all been stored.
        shards: How many were computed and reused, which the result records.
        inputs: Has the store, and finds the network's weights for the metrics that need them.
        device: The torch device for heavy arithmetic.

    Returns:
        The result. If outputs turn out to be damaged or deleted, a "damaged" event for each shard
        that the executor must compute again. `dispatch.policy.failure` says when to give up.
    """
    try:
        with _limit_blas_threads():
            result = _reduce(job, shards, inputs, device)
    except Missing as error:
        cause = "Its stored output was damaged or deleted."
        if lost := _find_lost(inputs.store, job):
            return [Event("damaged", time.time(), cause, shard) for shard in lost]
        # Another process has just repaired the shard, so the reduce itself is tried again.
        return [Event("damaged", time.time(), str(error), job.id)]
    documents.write(inputs.store, keys.result(job.id), result)
    return result


def reduce_round(job: Job, of: Round, inputs: Inputs, device: str) -> bool:
    """The reduce as a worker's task. Closes the round, or logs the damage and returns False."""
    log = JobLog(inputs.store)
    if not log.store.exists(keys.result(job.id)):
        reused = log.submission(of).reused
        outcome = reduce_job(job, ShardCounts(len(job.work()) - reused, reused), inputs, device)
        if not isinstance(outcome, Result):
            for event in outcome:
                log.record(of, event.kind, event.message, event.task)
            return False
    log.close(of)
    return True


def check_stored(stored: StoredFeatures) -> None:
    """Refuse a set whose shards, taken together, show a fault such as a wrong pixel range."""
    with _limit_blas_threads():
        _ = stored.factored  # which reads the provenances
    check_set(stored.images, stored.provenances["partial"], stored.inputs)


def _limit_blas_threads() -> AbstractContextManager[None]:
    import scipy.linalg  # noqa: F401  (SciPy's own BLAS can be limited only once it is loaded)

    return limit_blas_threads()


def _reduce(job: Job, shards: ShardCounts, inputs: Inputs, device: str | None) -> Result:
    faults_seen = recorded_faults(inputs.store, job.samples.id, job.reference.id)
    metrics, scores, provenances = metrics_of(job), [], list[Provenance]()
    for protocol in reversed(job.protocols):  # ends on the first, which the summaries describe
        samples = StoredFeatures(inputs, job.samples, protocol)
        reference = StoredFeatures(inputs, job.reference, protocol, is_reference=True)
        check_stored(samples)
        if not job.exhibits:  # a board's reference is fixed, and is no fault of an entry's
            check_stored(reference)
        samples.planned, reference.planned = job.sample_outputs, job.reference_outputs
        both = metric_inputs(samples, reference, device)
        scores.append(ProtocolScore(protocol, {m.name: _evaluate(m, both) for m in metrics}))
        for layer in (*reference.provenances.values(), *samples.provenances.values()):
            provenances += layer
    if job.exhibits:
        from fidfleet.report.images import make_report_images  # matplotlib is slow to import

        documents.write(inputs.store, keys.exhibits(job.id), make_report_images(job, both))
    first, *others = reversed(scores)
    return Result(
        job=job.id,
        protocol=first.protocol,
        metrics=first.metrics,
        other_protocols=tuple(others),
        samples=_summarise(samples),
        reference=_summarise(reference),
        shards=shards,
        devices=tuple(sorted({each.device for each in provenances})),
        versions=_versions(provenances),
        notes=tuple(
            dict.fromkeys(notes_on(job, scores, samples.provenances["partial"], provenances))
        ),
        faults_seen=tuple(faults_seen),
    )


def _evaluate(metric: Metric, inputs: MetricInputs) -> MetricValue:
    """An error in a plug-in is reported once, and is not retried as a worker's crash would be."""
    try:
        return metric.evaluate(inputs)
    except Exception as error:
        if isinstance(error, FidfleetError | MemoryError) or is_built_in(metric):
            raise
        raise BadInput(
            f"The metric {metric.name} failed ({describe(error)}). Fix it, or leave it out."
        ) from error


def _find_lost(store: Store, job: Job) -> list[str]:
    """Check every output, so that one round of repairs is enough."""

    def is_lost(work: ShardWork) -> bool:
        lost = False
        for output in work.outputs:
            try:
                read_output(store, work.shard.id, output).file.close()
            except Missing:
                lost = True
        return lost

    work = job.work()
    return [
        s for s, lost in zip(work, prefetch_map(is_lost, work.values(), 2), strict=True) if lost
    ]


def _summarise(stored: StoredFeatures) -> SetSummary:
    images, provenances = stored.images, stored.provenances["partial"]
    sizes = resolutions(provenances)
    common = dict(sizes.most_common(20))
    if rest := sizes.total() - sum(common.values()):
        common["other"] = rest
    return SetSummary(
        id=images.id,
        label=images.label,
        count=None if images.statistics else images.count,
        resolutions=common,
        preparation=str(images.preparation) if images.preparation else None,
        generator=images.generator,
        stored_statistics=images.statistics is not None,
        drawn_from=images.drawn_from,
        left_out=images.left_out,
        exif_rotated=sum(each.exif_rotated for each in provenances),
        noise_batch_sizes=tuple(
            sorted({p.noise_batch_size for p in provenances if p.noise_batch_size})
        ),
        transparent=_total([each.transparent for each in provenances]),
        several_frames=_total([each.several_frames for each in provenances]),
        mixed_sizes=images.mixed_sizes,
    )


def _total(counts: Sequence[int | None]) -> int | None:
    """None unless every shard has been counted."""
    return None if None in counts else sum(filter(None, counts))


def _versions(provenances: Sequence[Provenance]) -> dict[str, tuple[str, ...]]:
    versions = defaultdict(set, scipy={scipy.__version__})
    for each in provenances:
        for package, version in each.versions.items():
            versions[package].add(version)
    return {package: tuple(sorted(found)) for package, found in sorted(versions.items())}
