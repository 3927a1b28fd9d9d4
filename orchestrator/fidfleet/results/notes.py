"""What the reader of a result should know about it."""

from collections.abc import Iterator, Sequence

from fidfleet.results.set_checks import far_outside
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import ProtocolScore, Provenance
from fidfleet_workers.runtime.versions import GENERATOR_PACKAGES

FEW_IMAGES = 10_000
_NOTABLE_SHARE = 0.01


def notes_on(
    job: Job,
    scores: Sequence[ProtocolScore],
    of_samples: Sequence[Provenance],
    provenances: Sequence[Provenance],
) -> Iterator[str]:
    """`of_samples` has one for each shard of the samples. `provenances` are of all outputs."""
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
    if any(score.metrics["kid"].value < 0 for score in scores if "kid" in score.metrics):
        yield (
            "KID is an unbiased estimate of a squared distance, so it is often negative when the "
            "sets are alike or small, and always when they share their images. Read it as 0."
        )
    if (clamped := sum(far_outside(job.samples, of_samples))) >= _NOTABLE_SHARE:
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
