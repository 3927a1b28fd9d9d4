"""FID at infinitely many samples, extrapolated from its trend against 1/count."""

import numpy as np

from fidfleet.metrics.frechet import Factored, distance
from fidfleet.metrics.metric import IN_MEMORY, Metric, MetricInputs, shared
from fidfleet_storage.moments import Moments
from fidfleet_storage.records.result import MetricValue
from fidfleet_workers.generators import streams

_POINTS = 15


@shared
def fid_by_count(inputs: MetricInputs) -> dict[int, float]:
    """Compute FID by sample count, on growing prefixes of a seeded shuffle of the samples."""
    features, total = inputs.samples.features, inputs.samples.count
    order, points = streams.shuffle(0, total), {}
    so_far: Moments | None = None
    for count in np.linspace(min(5000, total // 10), total, _POINTS).round().astype(int):
        more = Moments.of(features[order[so_far.count if so_far else 0 : count]])
        so_far = so_far.merge(more) if so_far else more
        samples = Factored.of(so_far.gaussian())
        points[int(count)] = distance(samples, inputs.reference.factored).value
    return points


def fit(points: dict[int, float]) -> np.ndarray:
    """Fit a line to FID against 1/count, and return its slope and intercept."""
    return np.polyfit(1 / np.array(list(points)), list(points.values()), 1)


def _compute(inputs: MetricInputs) -> MetricValue:
    points = fid_by_count(inputs)
    return MetricValue(fit(points)[1], details={f"at_{n}": fid for n, fid in points.items()})


FID_INF = Metric(
    "fid-inf",
    _compute,
    summary="FID at infinitely many samples",
    min_images=20,
    max_images=IN_MEMORY,
)
