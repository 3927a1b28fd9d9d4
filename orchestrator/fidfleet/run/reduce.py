"""Turns a job's stored outputs into its result."""

import pkgutil
from collections import defaultdict
from collections.abc import Sequence

import scipy

from fidfleet.metrics.registry import find_metrics
from fidfleet.results.features import MetricInputs, StoredSet
from fidfleet.results.notes import notes_on
from fidfleet.results.set_checks import check_set, resolutions
from fidfleet.results.superseding import recorded_faults
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import FidfleetError, Missing
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import Job, Round, ShardWork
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
from fidfleet_workers.networks.weights import WeightsFinder
from fidfleet_workers.runtime.cpus import blas_threads


class ShardsLost(FidfleetError):
    """Some outputs were damaged or deleted, and must be computed again."""

    def __init__(self, shards: list[str]) -> None:
        super().__init__(f"The outputs of {len(shards)} shards were damaged or deleted.")
        self.shards = shards


@blas_threads()
def reduce_job(job: Job, shards: ShardCounts, weights: WeightsFinder, device: str | None) -> Result:
    """Compute the result and store it."""
    store = weights.inputs.store
    faults_seen = recorded_faults(store, job.samples.id, job.reference.id)
    scores, provenances = [], list[Provenance]()
    try:
        for protocol in reversed(job.protocols):  # ends on the first, which the summaries describe
            evidence = MetricInputs.of(job, protocol, weights, device)
            scores.append(ProtocolScore(protocol, _measure(job, evidence)))
            for each in (evidence.reference, evidence.samples):
                provenances += [*each.provenances, *each.spatial_provenances]
        if job.exhibits:
            from fidfleet.report.images import make_report_images  # matplotlib is slow to import

            documents.write(store, keys.exhibits(job.id), make_report_images(job, evidence))
    except Missing as error:
        raise ShardsLost(_find_lost(store, job)) from error
    first, *others = reversed(scores)
    samples, reference = evidence.samples, evidence.reference
    result = Result(
        job=job.id,
        protocol=first.protocol,
        metrics=first.metrics,
        other_protocols=tuple(others),
        samples=_summarise(samples),
        reference=_summarise(reference),
        shards=shards,
        devices=tuple(sorted({each.device for each in provenances})),
        versions=_versions(provenances),
        notes=tuple(dict.fromkeys(notes_on(job, scores, samples.provenances, provenances))),
        faults_seen=tuple(faults_seen),
    )
    documents.write(store, keys.result(job.id), result)
    return result


def reduce_round(job: Job, of: Round, weights: WeightsFinder, device: str) -> None:
    """The reduce as a worker's task."""
    log = JobLog(weights.inputs.store)
    if not log.store.exists(keys.result(job.id)):
        reused = log.submission(of).reused
        try:
            reduce_job(job, ShardCounts(len(job.work()) - reused, reused), weights, device)
        except ShardsLost as lost:
            for shard in lost.shards:
                log.record(of, "damaged", "Its stored output was damaged or deleted.", shard)
            return
    log.close(of)


@blas_threads()
def check_stored(stored: StoredSet, weights: WeightsFinder) -> None:
    """Refuse a set whose shards, taken together, show a fault."""
    _ = stored.factored  # which gathers the provenances
    check_set(stored.images, stored.provenances, weights.inputs)


def _measure(job: Job, evidence: MetricInputs) -> dict[str, MetricValue]:
    check_stored(evidence.samples, evidence.weights)
    if not job.exhibits:  # a board's reference is fixed, and is no fault of an entry's
        check_stored(evidence.reference, evidence.weights)
    kinds = find_metrics(job.metrics)
    measured: dict[str, MetricValue] = {}
    for function in dict.fromkeys(kind.function for kind in kinds):
        measured |= pkgutil.resolve_name(function)(evidence)
    return {kind.name: measured[kind.name] for kind in kinds}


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


def _summarise(stored: StoredSet) -> SetSummary:
    images, provenances = stored.images, stored.provenances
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
