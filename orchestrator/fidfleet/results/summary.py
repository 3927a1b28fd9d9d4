"""Builds the parts of a result that accompany its scores: notes, set summaries and versions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import scipy

from fidfleet.results.features import StoredFeatures
from fidfleet.results.set_checks import far_outside, resolutions
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import ProtocolScore, Provenance, SetSummary
from fidfleet_workers.runtime.versions import GENERATOR_PACKAGES

FEW_IMAGES = 10_000
_MIN_CLAMPED_SHARE = 0.01


def notes_on(
    job: Job,
    scores: Sequence[ProtocolScore],
    of_samples: Sequence[Provenance],
    provenances: Sequence[Provenance],
) -> Iterator[str]:
    """Yield the notes for a job's result. The same note may come more than once.

    Args:
        job: The job that was reduced.
        scores: Its scores under each protocol.
        of_samples: The provenance of each shard of the samples, in order.
        provenances: The provenance of every output that was read, of both sets.
    """
    reference = job.reference
    fewest = min(job.samples.count, FEW_IMAGES if reference.statistics else reference.count)
    if fewest < FEW_IMAGES:
        yield (
            f"With only {fewest:,} images, FID is biased upward. Compare it only with scores at "
            "the same counts; published figures mostly use 50,000 samples."
        )
    if job.forecast:
        yield (
            f"fid-forecast is a prediction from {job.samples.count:,} samples. To publish a score, "
            f"measure it on {job.forecast:,}."
        )
    for protocol in job.protocols:
        if not protocol.standard_weights:
            yield (
                f"The weights ({str(protocol.weights_sha256)[:12]}) are not the standard file of "
                f"protocol {protocol.name}, so the score does not compare with published ones."
            )
    if reference.statistics:
        others = f" Other metrics use its {reference.count:,} images."
        yield (
            "Fréchet distances use the reference's stored statistics, taken to be of protocol "
            f"{reference.statistics.protocol.name}.{others if job.reference_outputs else ''}"
        )
    if any(each.noise_batch_size for each in provenances):
        yield (
            "The generator drew from a global random state, so its samples depend on the batch "
            "and shard sizes. Draw from batch.noise() to avoid that."
        )
    if any(score.metrics["kid"].value < 0 for score in scores if "kid" in score.metrics):
        yield (
            "KID is an unbiased estimate of a squared distance, so it is often negative when the "
            "sets are alike or small, and always when they share their images. Read it as 0."
        )
    if (clamped := sum(far_outside(job.samples, of_samples))) >= _MIN_CLAMPED_SHARE:
        yield f"{clamped:.0%} of the values were far outside the stated range, and were clamped."
    for package in GENERATOR_PACKAGES:
        if len(found := {each.versions.get(package) for each in of_samples} - {None}) > 1:
            yield (
                f"The samples were made with different versions of {package} "
                f"({', '.join(sorted(map(str, found)))}), which may sample differently. For one "
                "version, install it on every worker and add --recompute."
            )
    yield from (*job.samples.notes, *reference.notes)
    yield from (note for each in provenances for note in each.notes)


def summarise_set(stored: StoredFeatures) -> SetSummary:
    """Describe a set for the result. Its Gaussian must have been read, for the provenances."""
    images, provenances = stored.images, stored.provenances["features"]
    sizes = resolutions(provenances)
    common = dict(sizes.most_common(20))
    if rest := sizes.total() - sum(common.values()):
        common["other"] = rest
    batch_sizes = {each.noise_batch_size for each in provenances if each.noise_batch_size}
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
        noise_batch_sizes=tuple(sorted(batch_sizes)),
        transparent=_total([each.transparent for each in provenances]),
        several_frames=_total([each.several_frames for each in provenances]),
        mixed_sizes=images.mixed_sizes,
    )


def _total(counts: Sequence[int | None]) -> int | None:
    """Sum the shards' counts, or return None if any shard lacks one."""
    return None if None in counts else sum(filter(None, counts))


def package_versions(provenances: Sequence[Provenance]) -> dict[str, tuple[str, ...]]:
    """List each package's versions over the shards, and SciPy's here, which the reduce uses."""
    versions = defaultdict(set, scipy={scipy.__version__})
    for each in provenances:
        for package, version in each.versions.items():
            versions[package].add(version)
    return {package: tuple(sorted(found)) for package, found in sorted(versions.items())}
