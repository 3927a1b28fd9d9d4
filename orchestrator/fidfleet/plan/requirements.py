"""Refuses a job whose metrics cannot be computed, before any work is done."""

from collections.abc import Sequence

from fidfleet.metrics.builtin.fid_forecast import check_forecast
from fidfleet.metrics.metric import Metric
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet
from fidfleet_workers.networks.protocols import protocol_of


def check_reference(
    metrics: Sequence[Metric], protocols: Sequence[PinnedProtocol], reference: ImageSet
) -> None:
    """Raise `BadInput` unless the protocols and the reference have all that the metrics need."""
    stored = reference.statistics
    for protocol in protocols:
        if stored and stored.protocol.id != protocol.id:
            raise BadInput(
                f"{reference.label} holds statistics of one protocol ({stored.protocol}), "
                f"which cannot be combined with another ({protocol}). Use the same --protocol, "
                "--weights and --precision, or give the reference's images."
            )
        if stored and (stored.protocol.precision, protocol.precision) == ("tf32", "float32"):
            raise BadInput(
                f"{reference.label} holds statistics from TF32, so the score would not be exact. "
                "Export them again with --precision float32, or give the reference's images."
            )
    for metric in metrics:
        if metric.network and not all(protocol_of(each).inception for each in protocols):
            raise _refusal(metric, "needs a protocol whose network is Inception")
        if metric.needs_reference_images and not reference.shards:
            problem = f"needs the reference's images, and {reference.label} has only statistics"
            raise _refusal(metric, problem)
        if "spatial" in metric.outputs and stored and not stored.spatial:
            raise _refusal(metric, f"needs mu_s and sigma_s, which {reference.label} lacks")
    check_count([m for m in metrics if m.needs_reference_images], reference.label, reference.count)


def check_count(metrics: Sequence[Metric], label: str, count: int) -> None:
    """Raise `BadInput` unless every metric can be computed on a set of `count` images."""
    actual = f"images, and {label} has {count:,}"
    for metric in metrics:
        if count < metric.min_images:
            raise _refusal(metric, f"needs at least {metric.min_images} {actual}")
        if not metric.takes(count):
            raise _refusal(metric, f"takes at most {metric.max_images:,} {actual}")


def check_forecast_of(
    samples: ImageSet, protocols: Sequence[PinnedProtocol], target: int | None
) -> None:
    """Raise `BadInput` unless a set can forecast the FID of `target` samples, if that is given."""
    if target:
        classes = samples.generator.balanced_classes if samples.generator else None
        check_forecast(target, samples.count, widest(protocols), classes)


def widest(protocols: Sequence[PinnedProtocol]) -> int:
    """Return the largest number of features among some protocols."""
    return max(protocol_of(each).features for each in protocols)


def _refusal(metric: Metric, problem: str) -> BadInput:
    return BadInput(f"The metric {metric.name} {problem}. Change that, or leave it out.")
