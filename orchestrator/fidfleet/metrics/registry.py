"""The metrics, and what each needs, so that an impossible request is refused before any work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fidfleet_storage.errors import BadInput, unknown
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet
from fidfleet_workers.networks.protocols import protocol_of


@dataclass(frozen=True)
class MetricKind:
    name: str
    module: str  # its `measure(evidence)` returns this metric, and any that come with it
    output: Literal["partial", "spatial"] = "partial"
    reference_images: bool = False  # statistics are not enough
    thumbnails: bool = False
    inception: bool = False
    fewest: int = 2
    most: int | None = None
    revision: int = 1  # raise it when the metric would give another value for the same features

    @property
    def function(self) -> str:
        return f"fidfleet.metrics.{self.module}:measure"


_IN_MEMORY = 500_000  # images in a set, for the metrics that hold all its features at once

METRICS = {
    kind.name: kind
    for kind in (
        MetricKind("fid", "fid"),
        MetricKind("fid-inf", "extrapolation", fewest=20, most=_IN_MEMORY),
        MetricKind("sfid", "spatial", output="spatial", inception=True),
        MetricKind("is", "inception_score", inception=True, fewest=10),
        MetricKind("is-adm", "inception_score", inception=True),
        MetricKind("kid", "kid", reference_images=True, most=_IN_MEMORY),
        *(
            MetricKind(name, "manifolds", reference_images=True, fewest=6, most=_IN_MEMORY)
            for name in ("precision", "recall", "density", "coverage")
        ),
        *(
            MetricKind(name, "copies", reference_images=True, thumbnails=True, most=2_000_000)
            for name in ("copies", "duplicates")
        ),
    )
}


def find_metrics(names: Sequence[str]) -> list[MetricKind]:
    """In one fixed order. FID is always among them."""
    for name in names:
        if name not in METRICS:
            raise unknown("metric", name, METRICS)
    wanted = {*names, "fid", *(["duplicates"] if "copies" in names else [])}
    return [kind for kind in METRICS.values() if kind.name in wanted]


def check_possible(
    metrics: Sequence[MetricKind],
    protocols: Sequence[PinnedProtocol],
    samples: ImageSet,
    reference: ImageSet,
) -> None:
    stored = reference.statistics
    for protocol in protocols:
        if stored and stored.protocol.id != protocol.id:
            raise BadInput(
                f"{reference.label} holds statistics of one protocol ({stored.protocol}), "
                f"which cannot be combined with another ({protocol}). Use the same --protocol, "
                "--weights and --precision, or give the reference's images."
            )
    for metric in metrics:
        if problem := _problem(metric, protocols, samples, reference):
            raise BadInput(f"The metric {metric.name} {problem}. Change that, or leave it out.")


def _problem(
    metric: MetricKind, protocols: Sequence[PinnedProtocol], samples: ImageSet, reference: ImageSet
) -> str | None:
    if metric.inception and not all(protocol_of(each).inception for each in protocols):
        return "needs a protocol whose network is Inception"
    if metric.reference_images and not reference.shards:
        return f"needs the reference's images, and {reference.label} has only statistics"
    if metric.output == "spatial" and reference.statistics and not reference.statistics.spatial:
        return f"needs mu_s and sigma_s, which {reference.label} lacks"
    for images in (samples, reference) if metric.reference_images else (samples,):
        if images.count < metric.fewest:
            return f"needs at least {metric.fewest} images, and {images.label} has {images.count}"
        if metric.most and images.count > metric.most:
            return f"takes at most {metric.most:,} images, and {images.label} has {images.count:,}"
    return None
