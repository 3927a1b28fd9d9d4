"""Reads a job's record, and opens a finished job for further analysis."""

from collections.abc import Iterator
from contextlib import contextmanager

from fidfleet.metrics.metric import MetricInputs
from fidfleet.results.features import StoredFeatures, metric_inputs
from fidfleet.results.labels import label_for, label_history, labelled
from fidfleet.results.lookup import find_job_id
from fidfleet.results.stored import stored_result
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, Missing
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result
from fidfleet_workers.sources.inputs import Inputs


def find_job(store: Store, name: str) -> Job:
    """Read the job that `name` stands for. See `find_job_id`."""
    return documents.read(store, keys.job(find_job_id(store, name)), Job)


def finished_job(
    inputs: Inputs, name: str, device: str | None = None
) -> tuple[Job, Result, MetricInputs]:
    """Return a finished job, its result, and its feature sets under its first protocol.

    `name` is as in `find_job_id`. The features are read only when they are used.
    """
    job = find_job(inputs.store, name)
    result = stored_result(inputs.store, job.id)
    if result is None:
        raise BadInput(f"Job {job.id} has no result. To learn why: fidfleet status {job.id}")
    result = labelled(result, label_for(label_history(inputs.store, job.id), name))
    samples = StoredFeatures(inputs, job.samples, job.protocols[0])
    reference = StoredFeatures(inputs, job.reference, job.protocols[0], is_reference=True)
    return job, result, metric_inputs(samples, reference, device, job.forecast)


@contextmanager
def outputs_required(job: Job) -> Iterator[None]:
    """Turn `Missing` inside the block into an error that says how to restore the features."""
    try:
        yield
    except Missing as error:
        if "live" in (job.samples.kind, job.reference.kind):
            raise BadInput(
                f"Job {job.id} scored images from memory, and its features are not in the store. "
                "Score them again with keep_features=True."
            ) from error
        raise BadInput(
            f"The features of job {job.id} are damaged or missing in the store ({error}) "
            "Run its score command again, which computes what is missing."
        ) from error
