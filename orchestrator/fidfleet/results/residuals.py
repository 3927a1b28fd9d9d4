"""Reads what a paired comparison needs of a finished job."""

import numpy as np

from fidfleet.metrics.influence import residuals
from fidfleet.metrics.metric import MetricInputs
from fidfleet.metrics.registry import FORECAST, find_metric
from fidfleet.results.finished import finished_job, outputs_required
from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import keys
from fidfleet_storage.records.job import Job
from fidfleet_storage.repositories.influences import find_influence, write_influences
from fidfleet_workers.sources.inputs import Inputs


def residuals_of(store: Store, job: Job, name: str, inputs: MetricInputs) -> np.ndarray:
    """Return the `influence.residuals` of the metric `name`, from the store or from `inputs`."""
    is_as_stored = name != FORECAST or inputs.forecast == job.forecast
    if (influence := find_influence(store, job.id, name) if is_as_stored else None) is None:
        influence = _from_features(job, name, inputs)
    return residuals(influence, inputs.samples.classes)


def save_fid_influence(inputs: Inputs, job_id: str) -> None:
    """Store what a paired comparison of a job's FID reads, so that it can do without features."""
    if not inputs.store.exists(keys.influences(job_id)):
        job, _, sets = finished_job(inputs, job_id)
        write_influences(inputs.store, job_id, {"fid": _from_features(job, "fid", sets)})


def _from_features(job: Job, name: str, inputs: MetricInputs) -> np.ndarray:
    compute = find_metric(name).influence
    assert compute
    with outputs_required(job):
        return compute(inputs)
