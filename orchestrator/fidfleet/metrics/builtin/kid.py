"""The Kernel Inception Distance. It is unbiased, and so can be negative."""

import numpy as np

from fidfleet.metrics.metric import IN_MEMORY, Metric, MetricInputs
from fidfleet_storage.records.result import MetricValue

_SUBSETS, _SUBSET_SIZE = 100, 1000
_SEED = 2020  # torch-fidelity's


def _compute(inputs: MetricInputs) -> MetricValue:
    sets = inputs.samples.features, inputs.reference.features
    size, random = min(_SUBSET_SIZE, *map(len, sets)), np.random.RandomState(_SEED)
    values = []
    for _ in range(1 if max(map(len, sets)) == size else _SUBSETS):
        x, y = (rows[random.choice(len(rows), size, replace=False)].astype(float) for rows in sets)
        within = sum(k.sum() - k.trace() for k in (_kernel(x, x), _kernel(y, y)))
        values.append(within / (size * (size - 1)) - 2 * _kernel(x, y).mean())
    details: dict[str, float] = {"subset_size": size}
    if len(values) > 1:  # a single subset, which is the whole set, has no standard deviation
        details["deviation"] = float(np.std(values))
    return MetricValue(float(np.mean(values)), details=details)


def _kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    linear = x @ y.T / x.shape[1] + 1
    return np.asarray(linear * linear * linear)


KID = Metric(
    "kid", _compute, summary="Kernel distance", needs_reference_images=True, max_images=IN_MEMORY
)
