"""Opens a finished job for further analysis."""

from collections.abc import Iterator
from contextlib import contextmanager

from fidfleet.results.features import MetricInputs
from fidfleet.results.stored import stored_result
from fidfleet.run.status import find_job
from fidfleet_storage.errors import BadInput, Missing
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result
from fidfleet_workers.networks.weights import WeightsFinder


def finished_job(
    weights: WeightsFinder, name: str, device: str | None = None
) -> tuple[Job, Result, MetricInputs]:
    """The evidence is that of the job's first protocol. Nothing of it is read yet."""
    job = find_job(weights.inputs.store, name)
    result = stored_result(weights.inputs.store, job.id)
    if result is None:
        raise BadInput(f"Job {job.id} has no result. To learn why: fidfleet status {job.id}")
    return job, result, MetricInputs.of(job, job.protocols[0], weights, device)


@contextmanager
def outputs_required(job: str) -> Iterator[None]:
    try:
        yield
    except Missing as error:
        raise BadInput(
            f"The features of job {job} are no longer whole in the store ({error}) "
            "Run its score command again, which computes what is missing."
        ) from error
