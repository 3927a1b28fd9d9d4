"""The functions that `fidfleet` offers to Python programs."""

import inspect
from collections.abc import Callable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import numpy as np

from fidfleet.config.specs import Request
from fidfleet.config.validation import validating
from fidfleet.progress import Progress
from fidfleet.results.comparison import Comparison, compare_jobs
from fidfleet.results.finished import finished_job, outputs_required
from fidfleet.run.scoring import open_stager, score_request, submit_request
from fidfleet.run.status import JobStatus, cancel_job, find_job_id, job_status, retry_job, wait_for
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

P = ParamSpec("P")
T = TypeVar("T")
StoreLocation = str | PathLike[str] | None


def _with_fields_of(
    build: Callable[P, Request],
) -> Callable[[Callable[[Request], T]], Callable[P, T]]:
    """Give a function of a request the request's own parameters, which are written only once."""

    def decorate(function: Callable[[Request], T]) -> Callable[P, T]:
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            with validating(str):
                request = build(*args, **kwargs)
            return function(request)

        call.__name__ = call.__qualname__ = function.__name__
        call.__doc__ = function.__doc__
        call.__signature__ = inspect.signature(build)  # type: ignore[attr-defined]
        return call

    return decorate


@_with_fields_of(Request)
def score(request: Request) -> Result:
    """Score `samples`, or a `generator`, against a `reference`, and wait for the result.

    The parameters are the options of `fidfleet score`. With a `broker` the work runs on a fleet.
    """
    return score_request(request)


@_with_fields_of(Request)
def submit(request: Request) -> str:
    """Like `score`, but hand the job to a fleet and return its id at once."""
    return submit_request(request)


def status(
    job: str | Result, *, store: StoreLocation = None, broker: str | None = None
) -> JobStatus:
    """A job's state and progress, and its result once it is done."""
    return job_status(Workspace.connect({"store": store, "broker": broker}), _job_id(job))


def wait(
    job: str, *, store: StoreLocation = None, broker: str | None = None, progress: bool = True
) -> Result:
    """Wait for a submitted job. Raises `JobFailed` if it ends without a result."""
    workspace = Workspace.connect({"store": store, "broker": broker})
    return wait_for(workspace, find_job_id(workspace.store, job), Progress(progress))


def compare(a: str | Result, b: str | Result, *, store: StoreLocation = None) -> Comparison:
    """Whether one job's FID is better than another's by more than sampling noise."""
    with open_stager({"store": store}, check_broker=False) as stager:
        return compare_jobs(stager.weights, _job_id(a), _job_id(b))


def features(job: str | Result, *, store: StoreLocation = None) -> tuple[np.ndarray, np.ndarray]:
    """The stored (N, D) float32 features of a job's samples and of its reference."""
    with (
        open_stager({"store": store}, check_broker=False) as stager,
        outputs_required(_job_id(job)),
    ):
        planned, _, evidence = finished_job(stager.weights, _job_id(job))
        if not planned.reference_outputs:
            raise BadInput(f"The reference of job {planned.id} is statistics, and has no features.")
        return evidence.samples.features, evidence.reference.features


def figures(
    job: str | Result,
    *,
    features: Sequence[int] = (2, 4, 5),
    store: StoreLocation = None,
    device: str | None = None,
) -> "dict[str, Figure]":
    """The report's plots as matplotlib figures, by name: "pairs", "components" and "counts"."""
    from fidfleet.report.figures import draw_figures  # matplotlib is slow to import

    with open_stager({"store": store, "device": device}, check_broker=False) as stager:
        _, _, evidence = finished_job(
            stager.weights, _job_id(job), stager.workspace.settings.device
        )
        with outputs_required(_job_id(job)):
            return draw_figures(evidence, features)[0]


def _job_id(job: str | Result) -> str:
    return job if isinstance(job, str) else job.job


def cancel(job: str, *, store: StoreLocation = None) -> None:
    """Stop a job. Its finished shards are kept."""
    cancel_job(Workspace.connect({"store": store}), job)


def retry(job: str, *, store: StoreLocation = None) -> None:
    """Open a failed or cancelled job again, with its attempts forgotten."""
    retry_job(Workspace.connect({"store": store}), job)
