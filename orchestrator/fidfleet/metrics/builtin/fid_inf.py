"""FID at infinitely many samples, extrapolated from its trend against 1/count."""

from itertools import accumulate, pairwise

import numpy as np

from fidfleet.metrics.frechet import Factored, distance
from fidfleet.metrics.metric import IN_MEMORY, Metric, MetricInputs, shared
from fidfleet_storage.moments import Moments
from fidfleet_storage.records.result import MetricValue
from fidfleet_workers.generators import streams
from fidfleet_workers.runtime.cpus import map_on_cores

_POINTS = 15
_MAX_AT_ONCE = 4  # each distance takes 200 MB


@shared
def fid_by_count(inputs: MetricInputs) -> dict[int, float]:
    """Compute FID by sample count, on growing prefixes of a seeded shuffle of the samples."""
    features, total = inputs.samples.features, inputs.samples.count
    order, reference = streams.shuffle(0, total), inputs.reference.factored
    counts = np.linspace(min(5000, total // 10), total, _POINTS).round().astype(int).tolist()
    steps = (Moments.of(features[order[start:stop]]) for start, stop in pairwise([0, *counts]))

    def fid_of(moments: Moments) -> float:
        return distance(Factored.of(moments.gaussian()), reference).value

    scores = map_on_cores(fid_of, accumulate(steps, Moments.merge), _MAX_AT_ONCE)
    return dict(zip(counts, scores, strict=True))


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
