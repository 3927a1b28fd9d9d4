"""Finds a job by its id, and opens a finished one for further analysis."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fidfleet.metrics.metric import MetricInputs
from fidfleet.results.features import StoredFeatures, metric_inputs
from fidfleet.results.stored import stored_result
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, Missing
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result
from fidfleet_workers.sources.inputs import Inputs


def find_job_id(store: Store, name: str) -> str:
    """Return the full id of the job whose id is `name`, or uniquely starts with it."""
    found = store.keys(keys.JOBS + name) if re.fullmatch("[0-9a-f]{4,}", name) else []
    ids = sorted({job for key in found if key == keys.job(job := key.split("/")[2])})
    if len(ids) != 1:
        problem = f"Several jobs start with {name}" if ids else f"There is no job {name!r}"
        raise BadInput(f"{problem} in the store {store.url}. Check the id and --store.")
    return ids[0]


def find_job(store: Store, name: str) -> Job:
    """Read the job whose id is `name`, or starts with it."""
    return documents.read(store, keys.job(find_job_id(store, name)), Job)


def finished_job(
    inputs: Inputs, name: str, device: str | None = None
) -> tuple[Job, Result, MetricInputs]:
    """Return a finished job, its result, and its feature sets under its first protocol.

    `name` is the job's id or a prefix of it. The features are read only when they are used.
    """
    job = find_job(inputs.store, name)
    result = stored_result(inputs.store, job.id)
    if result is None:
        raise BadInput(f"Job {job.id} has no result. To learn why: fidfleet status {job.id}")
    samples = StoredFeatures(inputs, job.samples, job.protocols[0])
    reference = StoredFeatures(inputs, job.reference, job.protocols[0], is_reference=True)
    return job, result, metric_inputs(samples, reference, device)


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
