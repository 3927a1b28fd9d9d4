"""Turns a job's stored outputs into its result."""

import pkgutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import scipy

from fidfleet.evidence import Evidence, StoredSet
from fidfleet.metrics.catalogue import find_metrics
from fidfleet_storage import documents, keys
from fidfleet_storage.ahead import map_ahead
from fidfleet_storage.errors import FidfleetError, Missing
from fidfleet_storage.joblog import JobLog
from fidfleet_storage.outputs import read_output
from fidfleet_storage.records.job import Job, Round, Work
from fidfleet_storage.records.result import (
    Metric,
    ProtocolScore,
    Provenance,
    Result,
    SetSummary,
    ShardCounts,
)
from fidfleet_storage.store import Store
from fidfleet_workers.value_range import check_not_too_narrow
from fidfleet_workers.weights import WeightsFinder

FEW_IMAGES = 10_000


class ShardsLost(FidfleetError):
    """Some outputs were damaged or deleted, and must be computed again."""

    def __init__(self, shards: list[str]) -> None:
        super().__init__(f"The outputs of {len(shards)} shards were damaged or deleted.")
        self.shards = shards


def reduce_job(job: Job, shards: ShardCounts, weights: WeightsFinder, device: str | None) -> Result:
    """Compute the result and store it."""
    store = weights.inputs.store
    scores = []
    try:
        for protocol in reversed(job.protocols):  # ends on the first, which the summaries describe
            evidence = Evidence.of(job, protocol, weights, device)
            scores.append(ProtocolScore(protocol, _measure(job, evidence)))
        if job.exhibits:
            from fidfleet.report.exhibits import make_exhibits  # matplotlib is slow to import

            documents.write(store, keys.exhibits(job.id), make_exhibits(job, evidence))
    except Missing as error:
        raise ShardsLost(_find_lost(store, job)) from error
    first, *others = reversed(scores)
    samples, reference = evidence.samples, evidence.reference
    provenances = [*samples.provenances, *reference.provenances]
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
        notes=tuple(dict.fromkeys(_notes(job, provenances))),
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


def _measure(job: Job, evidence: Evidence) -> dict[str, Metric]:
    _ = evidence.samples.factored  # which gathers the provenances
    generator = job.samples.generator
    ranges = [each.float_range for each in evidence.samples.provenances if each.float_range]
    if generator and ranges and not generator.value_range:
        lows, highs = zip(*ranges, strict=True)
        check_not_too_narrow(generator.name, min(lows), max(highs))
    kinds = find_metrics(job.metrics)
    measured: dict[str, Metric] = {}
    for function in dict.fromkeys(kind.function for kind in kinds):
        measured |= pkgutil.resolve_name(function)(evidence)
    return {kind.name: measured[kind.name] for kind in kinds}


def _find_lost(store: Store, job: Job) -> list[str]:
    """Check every output, so that one round of repairs is enough."""

    def is_lost(work: Work) -> bool:
        lost = False
        for output in work.outputs:
            try:
                read_output(store, work.shard.id, output).file.close()
            except Missing:
                lost = True
        return lost

    work = job.work()
    return [s for s, lost in zip(work, map_ahead(is_lost, work.values(), 2), strict=True) if lost]


def _summarise(stored: StoredSet) -> SetSummary:
    images, provenances = stored.images, stored.provenances
    resolutions: Counter[str] = Counter()
    for each in provenances:
        resolutions.update(each.resolutions)
    common = dict(resolutions.most_common(20))
    if rest := resolutions.total() - sum(common.values()):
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
    )


def _versions(provenances: Sequence[Provenance]) -> dict[str, tuple[str, ...]]:
    versions = defaultdict(set, scipy={scipy.__version__})
    for each in provenances:
        for package, version in each.versions.items():
            versions[package].add(version)
    return {package: tuple(sorted(found)) for package, found in sorted(versions.items())}


def _notes(job: Job, provenances: Sequence[Provenance]) -> Iterator[str]:
    reference = job.reference
    fewest = min(job.samples.count, FEW_IMAGES if reference.statistics else reference.count)
    if fewest < FEW_IMAGES:
        yield (
            f"With only {fewest:,} images, FID is biased upward. Compare it only with scores at "
            "the same counts; published figures mostly use 50,000 samples."
        )
    for protocol in job.protocols:
        if not protocol.standard_weights:
            yield (
                f"The weights ({str(protocol.weights_sha256)[:12]}) are not the standard file of "
                f"protocol {protocol.name}, so the score does not compare with published ones."
            )
    if reference.statistics:
        uses_images = f" Other metrics use its {reference.count:,} images." * bool(
            job.reference_outputs
        )
        yield (
            "Fréchet distances use the reference's stored statistics, taken to be of protocol "
            f"{reference.statistics.protocol.name}.{uses_images}"
        )
    if any(each.noise_batch_size for each in provenances):
        yield (
            "The generator drew from a global random state, so its samples depend on the batch "
            "and shard sizes. Draw from batch.noise() to avoid that."
        )
    yield from (note for each in provenances for note in each.notes)
