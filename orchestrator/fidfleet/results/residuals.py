"""Reads what a paired comparison needs of a finished job."""

import numpy as np

from fidfleet.metrics.influence import residuals
from fidfleet.metrics.metric import MetricInputs
from fidfleet.metrics.registry import FORECAST, find_metric
from fidfleet.results.finished import outputs_required
from fidfleet_storage.backends.store import Store
from fidfleet_storage.records.job import Job
from fidfleet_storage.repositories.influences import find_influence


def residuals_of(store: Store, job: Job, name: str, inputs: MetricInputs) -> np.ndarray:
    """Return the `influence.residuals` of the metric `name`, from the store or from `inputs`."""
    is_as_stored = name != FORECAST or inputs.forecast == job.forecast
    if (influence := find_influence(store, job.id, name) if is_as_stored else None) is None:
        compute = find_metric(name).influence
        assert compute
        with outputs_required(job):
            influence = compute(inputs)
    return residuals(influence, inputs.samples.classes)
