"""FID at infinitely many samples, read off its trend against 1/count."""

from typing import TYPE_CHECKING

import numpy as np

from fidfleet.metrics.frechet import Factored, distance
from fidfleet_storage.moments import Moments
from fidfleet_storage.records.result import MetricValue
from fidfleet_workers.generators import streams

if TYPE_CHECKING:
    from fidfleet.results.features import MetricInputs

_POINTS = 15


def measure(evidence: "MetricInputs") -> dict[str, MetricValue]:
    points = evidence.curve
    details = {f"at_{count}": value for count, value in points.items()}
    return {"fid-inf": MetricValue(float(fit(points)[1]), details=details)}


def fid_by_count(features: np.ndarray, reference: Factored) -> dict[int, float]:
    """FID on growing parts of a seeded shuffle of the samples."""
    total = len(features)
    order, points = streams.shuffle(0, total), {}
    so_far: Moments | None = None
    for count in np.linspace(min(5000, total // 10), total, _POINTS).round().astype(int):
        more = Moments.of(features[order[so_far.count if so_far else 0 : count]])
        so_far = so_far.merge(more) if so_far else more
        points[int(count)] = distance(Factored.of(so_far.gaussian()), reference).value
    return points


def fit(points: dict[int, float]) -> np.ndarray:
    """The slope and intercept of FID against 1/count."""
    return np.polyfit(1 / np.array(list(points)), list(points.values()), 1)
